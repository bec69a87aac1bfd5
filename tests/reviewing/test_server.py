"""The review's server: whom it answers, what it serves, and what it keeps."""

import shutil
import subprocess

import pytest

import fobor
from fobor import Detector, FoborError
from fobor.bundle.bundle import Bundle
from fobor.runtime.engines.pool import EnginePool
from tests.helpers import FOBOR, ROOT, photo, write_photos
from tests.reviewing.servers import ADDRESS, Client, reviewing

pytest.importorskip("uvicorn")


def answer_truly(client, count=16):
    """As a person would who sees what the folders' names say."""
    for group in client("groups")["groups"][:count]:
        kinds = [each["name"].split("/")[0] for each in group["photos"]]
        kind = max(kinds, key=kinds.count)
        keys = [each["key"] for each, own in zip(group["photos"], kinds, strict=True) if own == kind]
        state = client("answer", {"keys": keys, "label": "unknown" if kind.startswith("other") else kind})
    return state


def apply(client, state, **more):
    return client("apply", {"revision": state["revision"], "answers": [a["id"] for a in state["answers"]], **more})


def test_other_sites_other_names_and_other_files_are_refused(own_bundle, site, task):
    with reviewing(own_bundle, site / "bolts") as client:
        client.settled()
        key = client("groups")["groups"][0]["photos"][0]["key"]
        answer, picture = {"keys": [key], "label": "bolts"}, f"/photos/small/{key}"
        assert client.send(picture).getheader("content-type") == "image/jpeg"
        for headers in (
            {"origin": "http://example.test"},
            {"origin": "null"},
            {"sec_fetch_site": "cross-site"},
            {"sec_fetch_site": "same-site"},
            {"host": f"example.test:{client.port}"},
            {"host": "["},
        ):
            assert [client.send(*each, **headers).status for each in (["/api/answer", answer], [picture])] == [403] * 2
        assert client.send("/api/answer", answer, content_type="text/plain").status == 415
        assert client.send("/api/answer", answer | {"label": "x" * 2**18}).status == 413
        assert client.send("/api/answer", {"keys": 3}).status == 400
        for bad in ({"keys": ["0" * 32]}, {"keys": []}, {"label": " "}, {"label": "a\0b"}, {"label": None}):
            assert client.send("/api/answer", answer | bad).status == 409
        assert client("state")["answers"] == []
        for path in ("/photos/small/" + "0" * 32, "/photos/small/..%2Fbundle.json", "/../app.py", f"/photos/raw/{key}"):
            assert client.send(path).status == 404
        assert "default-src 'self'" in client.send("/").getheader("content-security-policy")


def test_a_token_is_needed_off_the_loopback_and_guards_all_but_the_pages_own_files(own_bundle, site, monkeypatch):
    monkeypatch.delenv("FOBOR_TOKEN", raising=False)
    with pytest.raises(FoborError, match="needs a token"):
        fobor.review(own_bundle, site, host="0.0.0.0")
    with reviewing(own_bundle, site / "bolts", token="long enough") as client:
        paths = ["/", "/api/state", "/api/groups", "/sheet", "/photos/small/0"]
        assert [client.send(path).status for path in paths] == [200, 401, 401, 401, 401]
        assert client.send("/api/login", {"token": "wrong"}).status == 403
        cookie = client.send("/api/login", {"token": "long enough"}).getheader("set-cookie")
        assert ("HttpOnly" in cookie, "SameSite=strict" in cookie, "long enough" in cookie) == (True, True, False)
        assert client.send("/api/state", cookie=cookie.partition(";")[0]).status == 200


def test_answers_outlast_a_kill_and_a_review_of_other_photos(own_bundle, site):
    command = [*FOBOR, "review", own_bundle, site, "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = Client(int(next(found[1] for line in process.stderr if (found := ADDRESS.search(line)))))
            client.settled()
            given, groups = answer_truly(client, 2)["answers"], client("groups")
            with pytest.raises(FoborError, match="another review"):
                fobor.review(own_bundle, site, port=0)
        finally:
            process.kill()
    photo(30).save(other := own_bundle.with_name("other.png"))
    with reviewing(own_bundle, other) as client:
        assert (client.settled()["answers"], client("state")["elsewhere"]) == ([], 2)
    with reviewing(own_bundle, site) as client:
        assert (client.settled()["answers"], client("groups")) == (given, groups)


def test_a_result_files_photos_are_encoded_once_and_the_lesson_is_an_ordinary_one(
    own_bundle, site, tmp_path, monkeypatch
):
    monkeypatch.setenv("FOBOR_CACHE", str(tmp_path / "cache"))
    fobor.serve_batch(own_bundle, shutil.copytree(site, tmp_path / "site"), tmp_path / "rows.csv")
    before, encoded, run = Bundle.open(own_bundle), [], EnginePool.run
    with Detector.load(own_bundle, device="cpu") as serving:
        with monkeypatch.context() as patch:
            patch.setattr(EnginePool, "run", lambda self, photos: encoded.extend(photos) or run(self, photos))
            with reviewing(own_bundle, tmp_path / "rows.csv") as client:
                client.settled()
                state = answer_truly(client, 4)
                keys = {key for answer in state["answers"] for key in answer["keys"]}
                changes = client("changes")
                assert (changes["others"][2], Bundle.open(own_bundle)) == (100 - len(keys), before)
                assert "have changed" in apply(client, state | {"answers": state["answers"][1:]})["error"]
                apply(client, state)
                assert client.settled()["answers"] == []
                shutil.rmtree(tmp_path / "site")
                assert client.send(f"/photos/small/{min(keys)}").status == 200
        assert len(encoded) == 100
        assert serving.refresh()
        support = Bundle.open(own_bundle).support()
        assert set(support.keys[support.lessons == 1]) == keys
        taught = set(support.names[support.lessons == 1])
        others = [path for path in site.rglob("*.png") if f"{path.parent.name}/{path.name}" not in taught]
        assert sum(result.verdict == "known" for result in serving.predict(others)) == changes["others"][1]
    assert fobor.undo(own_bundle).manifest == before.manifest


def test_a_lesson_is_not_written_over_a_change_by_another_program(own_bundle, site):
    with reviewing(own_bundle, site) as client:
        client.settled()
        state = answer_truly(client, 1)
        client("changes")
        fobor.teach(own_bundle, {"gears": [photo(40, number) for number in range(8)]})
        assert "error" in apply(client, state)
        assert ("gears" in client.settled()["classes"], "changed meanwhile" in apply(client, state)["error"]) == (
            True,
            True,
        )
        assert "error" not in apply(client, client("state"))
    assert Bundle.open(own_bundle).manifest.changes == ("teach", "teach")


def test_a_stored_bundle_of_format_2_is_reviewed_with_no_torch(tmp_path):
    stored = ROOT / "tests" / "fixtures" / "format-2"
    with reviewing(bundle := shutil.copytree(stored / "bundle", tmp_path / "bundle"), stored / "photos") as client:
        client.settled()
        assert b"keydown" in client.send("/main.js").data
        group = client("groups")["groups"][0]
        state = client("answer", {"keys": [group["photos"][0]["key"]], "label": group["guess"]})
        assert "error" not in apply(client, state, force=True)
        assert client.settled()["revision"].encode() in client.send("/sheet").data
    assert Bundle.open(bundle).manifest.changes[-1] == "teach"


def test_an_inspection_has_a_heat_map_and_learns_a_defect(tiny_siglip, tmp_path):
    good = write_photos(tmp_path / "train" / "good", 0, range(12))
    fobor.train(tmp_path / "train", tmp_path / "model", backbone=tiny_siglip[0])
    fobor.export_bundle(tmp_path / "model", tmp_path / "bundle", inspect=True, precision="fp32", target="cpu")
    with reviewing(tmp_path / "bundle", [*write_photos(tmp_path / "other", 10, range(6)), *good]) as client:
        assert client.settled()["heat"] == "unfamiliar"
        state = answer_truly(client)
        pictures = [client.send(f"/photos/{view}/{state['answers'][0]['keys'][0]}") for view in ("large", "heat")]
        assert (pictures[1].status, pictures[0].data != pictures[1].data) == (200, True)
        apply(client, state)
        client.settled()
        assert [(each["name"], len(each["photos"])) for each in client("knowledge")["classes"]] == [
            ("good", 12),
            ("unknown", 6),
        ]


def test_bad_input_is_named(own_bundle, site, cli, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "there are no photos" in cli("review", own_bundle, tmp_path / "empty", "--port", 0).stderr
    assert "Use 1 to 65535" in cli("review", own_bundle, site, "--port", 70000).stderr
    (tmp_path / "own.bundle.review").mkdir()
    (tmp_path / "own.bundle.review" / "answers.json").write_text("{")
    assert "answers.json is damaged" in cli("review", own_bundle, site, "--port", 0).stderr
