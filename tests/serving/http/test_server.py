"""`fobor serve`, on the loopback: as a process of its own, or in this one where a test must reach inside."""

import asyncio
import base64
import gc
import http.client
import io
import json
import os
import re
import shutil
import signal
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
from PIL import Image

import fobor
from fobor import FoborError
from fobor.bundle.bundle import Bundle
from tests.platforms import needs_signals
from tests.stored import BUNDLE, PHOTOS, serving, with_threshold

pytest.importorskip("uvicorn")
PHOTO = PHOTOS[0].read_bytes()
ENCODED = base64.b64encode(PHOTO).decode()
TAUGHT = BUNDLE.parents[1] / "format-2" / "bundle"


def ask(port, path="/predict", body=PHOTO, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("POST" if path == "/predict" else "GET", path, body if path == "/predict" else None, headers)
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if text.startswith("{") else text


@contextmanager
def half_sent(port, body=PHOTO, first=10):
    """A request whose body has only begun. Calling what it gives sends the rest, and returns the status."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.putrequest("POST", "/predict")
        connection.putheader("Content-Length", len(body))
        connection.endheaders(body[:first])
        yield lambda: connection.send(body[first:]) or connection.getresponse().status


def until(holds, seconds=30):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving_here(bundle=BUNDLE, serve=fobor.serve, **options):
    """A server on a thread of this process. Gives its detector and its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, stop = free.getsockname()[1], threading.Event()

    def answers():
        with suppress(ConnectionRefusedError):
            return running.done() or ask(port, "/health")

    with fobor.Detector.load(bundle, device="cpu", engine="onnxruntime") as detector, ThreadPoolExecutor(1) as thread:
        running = thread.submit(serve, detector, port=port, stop=stop, **options)
        try:
            until(answers)
            yield detector, port
        finally:
            stop.set()
            running.result(30)


def form(*parts):
    head = b'--x\r\nContent-Disposition: form-data; name="photos"; filename="%s"\r\n\r\n'
    body = b"".join(head % name + data + b"\r\n" for name, data in parts) + b"--x--\r\n"
    return {"body": body, "Content-Type": "multipart/form-data; boundary=x"}


def metric(port, name):
    return float(re.search(rf"^fobor_{re.escape(name)} (\S+)", ask(port, "/metrics")[1], re.MULTILINE)[1])


@pytest.fixture(scope="module")
def port():
    with serving(BUNDLE, "--max-megabytes", 0.5, "--max-queue", 3, "--decode-megabytes", 50, "--top", 2) as (_, found):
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
    assert metric(port, 'photos_total{verdict="error"}') >= 1


def test_every_answer_names_the_bundle(port):
    revision, answer = Bundle.open(BUNDLE).revision, ask(port, **form((b"a", PHOTO), (b"b", b"words")))[1]
    assert [each["revision"] for each in (answer, *answer["results"])] == [revision] * 3
    assert ask(port, "/health") == (200, {"status": "ok", "revision": revision, "stale": False})
    assert metric(port, f'bundle_info{{revision="{revision}"}}') == 1


@pytest.mark.parametrize(
    ("content", "count"),
    [
        ({"photos": [ENCODED, ENCODED]}, 2),
        ({"image": f"data:image/png;base64,{ENCODED}", "camera": 7}, 1),
        ({"instances": [{"b64": base64.encodebytes(PHOTO).decode()}]}, 1),
        ([base64.urlsafe_b64encode(PHOTO).decode().rstrip("=")], 1),
    ],
)
def test_json_with_base64_photos(port, content, count):
    expected = ask(port)[1]["results"][0]["score"]
    for body in (json.dumps(content), json.dumps(content, indent=1).encode("utf-8-sig")):
        results = ask(port, body=body, **{"Content-Type": "application/json"})[1]["results"]
        assert [result["score"] for result in results] == pytest.approx([expected] * count, abs=1e-4)


def test_a_small_file_of_too_many_pixels_is_an_error_row(port):
    Image.new("L", (4000, 4000)).save(png := io.BytesIO(), "PNG")
    large, usual = ask(port, **form((b"large", png.getvalue()), (b"usual", PHOTO)))[1]["results"]
    assert (large["verdict"], usual["verdict"]) == ("error", "known")
    assert "the limit is 50 MB" in large["error"]


def test_a_path_is_never_opened(port):
    for text in (str(PHOTOS[0]), PHOTOS[0].as_uri()):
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
        (form((b"a", PHOTO), (b"b", PHOTO)) | {"body": form((b"a", PHOTO), (b"b", PHOTO))["body"][:-500]}, 400),
        (form() | {"body": form((b"a", PHOTO))["body"].removesuffix(b"--\r\n")}, 400),
        ({"body": json.dumps({"path": str(PHOTOS[0])})}, 400),
        ({"body": json.dumps({"image": PHOTOS[0].as_uri()})}, 400),
        ({"body": json.dumps({"photos": [ENCODED, None]})}, 400),
        ({"body": json.dumps({"photos": ["AAAA"] * 65})}, 400),
        ({"body": json.dumps({"photo": ENCODED, "extra": [0] * 20_000})}, 400),
        ({"body": json.dumps({"photo": ENCODED})[:-9]}, 400),
        ({"body": "[" * 400_000}, 400),
        ({"Host": "photos.example"}, 403),
    ],
)
def test_a_refusal_says_why_and_is_in_the_description(port, request_, status):
    got, answer = ask(port, **request_)
    assert (got, answer["error"].endswith(".")) == (status, True)
    assert str(status) in ask(port, "/openapi.json")[1]["paths"]["/predict"]["post"]["responses"]
    assert metric(port, "waiting_photos") == metric(port, "upload_bytes") == 0


def test_a_full_queue_gets_503_until_there_is_room():
    with serving_here(max_queue=3) as (detector, port), ThreadPoolExecutor(3) as clients:
        (engine,), go_on = detector.engines, threading.Event()
        engine.execute = lambda photos, execute=engine.execute: go_on.wait(30) and execute(photos)
        held = clients.map(ask, [port] * 3)
        until(lambda: metric(port, "waiting_photos") == 3)
        assert [ask(port)[0], ask(port, "/health")[0]] == [503, 200]
        go_on.set()
        assert [status for status, _ in (*held, ask(port))] == [200] * 4


def test_idle_and_stalled_clients_do_not_crowd_out_the_rest():
    """There are more of them than the server may have open files."""
    pytest.importorskip("resource")
    code = "import resource, fobor.cli; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); fobor.cli.main()"
    with serving(BUNDLE, "--max-queue", 3, program=("-c", code)) as (process, port):
        with ExitStack() as clients:
            for _ in range(200):
                clients.enter_context(half_sent(port))
            finish = clients.enter_context(half_sent(port, PHOTO + bytes(10**6), 10**6))
            for _ in range(400):
                clients.enter_context(socket.create_connection(("127.0.0.1", port)))
            assert [ask(port)[0], finish(), ask(port, "/health")[0]] == [200] * 3
        process.terminate()
        assert (process.wait(20), process.stderr.read()) == (0, "")


def test_slow_clients_time_out_but_a_slow_engine_does_not(monkeypatch):
    monkeypatch.setattr("fobor.serving.http.connections.IDLE_SECONDS", 0.5)
    monkeypatch.setattr("fobor.serving.http.uploads.UPLOAD_SECONDS", 1)
    with serving_here() as (detector, port), ExitStack() as stack:
        starts = (b"", b"POST /predict HTTP/1.1\r\nHo", b"POST /predict HTTP/1.1\r\nHost: localhost\r\n")
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 20)) for _ in starts]
        for client, start in zip(clients, starts, strict=True):
            client.sendall(start)
        clients[2].sendall(b"Content-Length: 9\r\n\r\nhalf")
        (engine,) = detector.engines
        engine.execute = lambda photos, execute=engine.execute: time.sleep(1.5) or execute(photos)
        assert ask(port)[0] == 200
        assert [client.recv(12) for client in clients] == [b"", b"", b"HTTP/1.1 408"]


def test_when_uploads_fill_their_memory_the_slowest_is_refused(monkeypatch):
    monkeypatch.setattr("fobor.serving.http.uploads.ROOM_BYTES", 0)
    body = PHOTO.ljust(10**5, b"\0")
    with serving_here(max_megabytes=0.1) as (_, port), half_sent(port, body, 90_000) as finish_first:
        time.sleep(0.5)
        with half_sent(port, body, 90_000) as finish_second:
            until(lambda: metric(port, "upload_bytes") == 180_000)
            assert [ask(port, body=body)[0], finish_first(), finish_second()] == [200, 503, 200]
        assert metric(port, "upload_bytes") == 0


def test_it_serves_inside_a_running_event_loop():
    async def cell(*arguments, **options):
        fobor.serve(*arguments, **options)

    with serving_here(serve=lambda *arguments, **options: asyncio.run(cell(*arguments, **options))) as (_, port):
        assert ask(port)[0] == 200


def test_a_failed_engine_is_started_again_and_health_tells_the_truth(monkeypatch):
    def crash(*_):
        raise SystemError("a passing fault")

    monkeypatch.setattr("fobor.serving.http.app.RETRY_SECONDS", 0)
    with serving_here() as (detector, port), ThreadPoolExecutor(1) as client:
        expected, kind, go_on = ask(port), type(detector.engines[0]), threading.Event()
        with monkeypatch.context() as patch:
            start = kind.__init__
            patch.setattr(kind, "__init__", lambda *arguments: start(*arguments) if go_on.wait(30) else None)
            detector.engines[0].execute = crash
            held = client.submit(ask, port)
            until(lambda: ask(port, "/health")[0] == 503)  # and so it answers while the engine starts
            go_on.set()
            assert (held.result(), ask(port, "/health")[0]) == (expected, 200)
        with monkeypatch.context() as patch:
            patch.setattr(kind, "execute", crash)
            assert ask(port)[0] == 500
            until(lambda: ask(port, "/health")[1]["status"] == "down")
        until(lambda: metric(port, "engine_up"))  # with no request to prompt it
        assert (ask(port), ask(port, "/health")[0]) == (expected, 200)


@pytest.mark.parametrize("manifest_first", [True, False])
def test_the_old_bundle_answers_until_a_copy_over_it_is_whole(tmp_path, monkeypatch, manifest_first):
    """Each file is overwritten in place, in two halves, as `cp -r` or `rsync --inplace` would."""
    monkeypatch.setattr("fobor.serving.http.app.REFRESH_SECONDS", 0.01)
    with serving_here(TAUGHT) as (_, port):
        new = ask(port)
    folder = shutil.copytree(BUNDLE, tmp_path / "bundle")
    with serving_here(folder) as (_, port):
        old = ask(port)
        for source in sorted(TAUGHT.iterdir(), key=lambda path: (path.name == "bundle.json") != manifest_first):
            data = source.read_bytes()
            with (folder / source.name).open("wb", buffering=0) as file:
                file.write(data[: len(data) // 2])
                if manifest_first:
                    until(lambda: ask(port, "/health")[1]["stale"])
                assert ask(port) == old != new
                file.write(data[len(data) // 2 :])
        until(lambda: ask(port) != old)
        assert (ask(port), ask(port, "/health")[1]["stale"]) == (new, False)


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


@needs_signals
def test_it_takes_up_a_changed_bundle_and_drains_without_failing_a_request(tmp_path):
    bundle = shutil.copytree(BUNDLE, tmp_path / "bundle")
    with serving(bundle) as (process, port), ThreadPoolExecutor(4) as clients:
        assert ask(port)[1]["results"][0]["verdict"] == "known"
        with_threshold(bundle, 1e6)
        while metric(port, "bundle_changes_total") == 0:
            assert {status for status, _ in clients.map(ask, [port] * 8)} == {200}
        assert ask(port)[1]["results"][0]["verdict"] == "unknown"
        with half_sent(port) as finish:
            until(lambda: metric(port, "upload_bytes"))
            process.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            assert finish() == 200
        assert process.wait(20) == 0


@pytest.mark.parametrize(
    "request_",
    [
        {"body": bytes(10**6)},
        {"body": bytes(4 * 10**6)},
        {"body": iter([bytes(10**6)] * 4)},
        form((b"a", bytes(10**6))),
        form() | {"body": form((b"a", bytes(10**6)))["body"][:-20]},
        form() | {"body": form((b"a", bytes(10**6)))["body"][:-4] + b"\r\nno header"},
        {"body": json.dumps({"photo": "A" * 10**6})},
        {"body": json.dumps({"photos": ["A" * 10**6, 7]})},
    ],
    ids=["bytes", "too large", "too many chunks", "form", "short form", "bad form", "JSON", "bad JSON"],
)
def test_a_body_is_freed_with_its_answer(request_):
    """The bound on memory counts a body only until then, so it must not wait for the garbage collector."""
    with serving_here(max_megabytes=2) as (_, port):
        ask(port, **form((b"a", PHOTO)))
        gc.disable()
        tracemalloc.start()
        try:
            ask(port, **request_)
            until(lambda: tracemalloc.get_traced_memory()[0] < 500_000, seconds=3)
        finally:
            tracemalloc.stop()
            gc.enable()


def test_a_refused_client_that_sends_slowly_gets_its_answer(monkeypatch):
    monkeypatch.setattr("fobor.serving.http.connections.IDLE_SECONDS", 0.5)
    slowly = (time.sleep(0.05) or bytes(50_000) for _ in range(30))
    with serving_here(max_megabytes=0.1) as (_, port):
        assert ask(port, body=slowly)[0] == 413
