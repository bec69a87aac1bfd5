"""`fobor serve`, as a process of its own on the loopback."""

import http.client
import json
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

import fobor
from fobor import FoborError
from tests.stored import BUNDLE, PHOTOS, serving, with_threshold

pytest.importorskip("uvicorn")
PHOTO = PHOTOS[0].read_bytes()


def ask(port, path="/predict", body=PHOTO, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("POST" if path == "/predict" else "GET", path, body if path == "/predict" else None, headers)
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if text.startswith("{") else text


@contextmanager
def half_sent(port):
    """A request whose body has only begun. Calling what it gives sends the rest, and returns the status."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.putrequest("POST", "/predict")
        connection.putheader("Content-Length", len(PHOTO))
        connection.endheaders(PHOTO[:10])
        yield lambda: connection.send(PHOTO[10:]) or connection.getresponse().status


def form(*parts):
    head = b'--x\r\nContent-Disposition: form-data; name="photos"; filename="%s"\r\n\r\n'
    body = b"".join(head % name + data + b"\r\n" for name, data in parts) + b"--x--\r\n"
    return {"body": body, "Content-Type": "multipart/form-data; boundary=x"}


def metric(port, name):
    return float(re.search(rf"^fobor_{re.escape(name)} (\S+)", ask(port, "/metrics")[1], re.MULTILINE)[1])


@pytest.fixture(scope="module")
def port():
    with serving(BUNDLE, "--max-megabytes", 0.5, "--max-queue", 3, "--top", 2) as (_, found):
        yield found


def test_it_gives_the_detectors_results(port):
    expected = fobor.Detector.load(BUNDLE).predict(PHOTOS * 2)
    (alone,) = ask(port)[1]["results"]
    assert (alone["label"], alone["score"]) == (expected[0].label, pytest.approx(expected[0].score, abs=1e-4))
    parts = [(path.name.encode(), path.read_bytes()) for path in PHOTOS * 2]
    *results, broken = ask(port, **form(*parts, (b"notes.txt", b"words")))[1]["results"]
    assert [(r["path"], r["verdict"], r["label"]) for r in results] == [
        (os.path.basename(r.path), r.verdict, r.label) for r in expected
    ]
    assert (broken["verdict"], len(alone["top"])) == ("error", 2)
    assert (ask(port, "/health")[1], metric(port, 'photos_total{verdict="error"}') >= 1) == ({"status": "ok"}, True)


def test_a_path_is_never_opened(port):
    for text in (str(PHOTOS[0]), PHOTOS[0].as_uri(), json.dumps({"path": str(PHOTOS[0])})):
        assert ask(port, body=text)[1]["results"][0]["verdict"] == "error"
    assert ask(port, **form((os.fsencode(PHOTOS[0]), b"")))[1]["results"][0]["verdict"] == "error"


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"body": b""}, 400),
        (form(), 400),
        (form() | {"body": b"no form"}, 400),
        ({"Content-Type": "multipart/form-data"}, 400),
        ({"body": None, "Content-Length": str(10**10)}, 413),
        ({"body": iter([bytes(500_001)])}, 413),
        (form(*[(b"a", b"a")] * 65), 400),
        ({"Host": "photos.example"}, 403),
    ],
)
def test_a_refusal_says_why_and_is_in_the_description(port, request_, status):
    got, answer = ask(port, **request_)
    assert (got, answer["error"].endswith(".")) == (status, True)
    assert str(status) in ask(port, "/openapi.json")[1]["paths"]["/predict"]["post"]["responses"]
    assert metric(port, "waiting_photos") == 0


def test_a_full_queue_gets_503_until_there_is_room(port):
    with half_sent(port) as finish, half_sent(port), half_sent(port):
        while metric(port, "waiting_photos") < 3:
            time.sleep(0.01)
        assert [ask(port)[0], ask(port, "/health")[0], finish(), ask(port)[0]] == [503, 200, 200, 200]


def test_other_addresses_need_a_token_and_a_port_in_use_is_named(port, monkeypatch):
    monkeypatch.delenv("FOBOR_TOKEN", raising=False)
    with pytest.raises(FoborError, match="needs a token"):
        fobor.serve(BUNDLE, "0.0.0.0")
    with pytest.raises(FoborError, match="Change --host or --port"):
        fobor.serve(BUNDLE, port=port)
    monkeypatch.setenv("FOBOR_TOKEN", "a-long-secret")
    with serving(BUNDLE) as (_, guarded):
        tries = [{}, {"Authorization": "Bearer wrong-é"}, {"Authorization": "Bearer a-long-secret", "Host": "shop"}]
        assert [ask(guarded, **headers)[0] for headers in tries] == [401, 401, 200]
        assert [ask(guarded, path)[0] for path in ("/metrics", "/health")] == [401, 200]


def test_it_takes_up_a_changed_bundle_and_drains_without_failing_a_request(tmp_path):
    bundle = shutil.copytree(BUNDLE, tmp_path / "bundle")
    with serving(bundle) as (process, port), ThreadPoolExecutor(4) as clients:
        assert ask(port)[1]["results"][0]["verdict"] == "known"
        with_threshold(bundle, 1e6)
        while metric(port, "bundle_changes_total") == 0:
            assert {status for status, _ in clients.map(ask, [port] * 8)} == {200}
        assert ask(port)[1]["results"][0]["verdict"] == "unknown"
        with half_sent(port) as finish:
            while metric(port, "waiting_photos") < 1:
                time.sleep(0.01)
            process.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            assert finish() == 200
        assert process.wait(20) == 0
