"""Nothing that is done to a bundle's folder reaches a detector that has loaded it, or another bundle."""

import gc
import os
import shutil
import tempfile
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

import fobor
from fobor import Detector, FoborError
from fobor.bundle.bundle import BUNDLES, Bundle
from fobor.bundle.revisions import revise
from fobor.runtime.engines import usable_engines
from tests.helpers import run_python
from tests.platforms import needs_links
from tests.stored import BUNDLE, PHOTOS, frames, with_threshold

TAUGHT = BUNDLE.parents[1] / "format-2" / "bundle"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TAUGHT, tmp_path / "bundle")


@pytest.mark.parametrize("engine", [name for name, kind in usable_engines() if kind == "cpu"])
def test_a_loaded_bundle_outlives_its_files(folder, engine):
    with Detector.load(folder, device="cpu", engine=engine) as detector:
        expected = detector.predict(PHOTOS)
        for path in folder.iterdir():
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
        assert (detector.refresh(), detector.predict(PHOTOS)) == (False, expected)
        shutil.rmtree(folder)
        assert (detector.refresh(), detector.predict(PHOTOS)) == (False, expected)
        shutil.copytree(BUNDLE, folder)
        assert (detector.refresh(), detector.predict(PHOTOS)[0].revision) == (True, Bundle.open(BUNDLE).revision)


@needs_links
def test_a_link_that_is_pointed_at_a_new_release_is_followed(folder):
    (current := folder.with_name("current")).symlink_to(BUNDLE)
    with Detector.load(current, device="cpu", engine="onnxruntime") as detector:
        current.unlink()
        current.symlink_to(folder)
        assert (detector.refresh(), detector.revision) == (True, Bundle.open(folder).revision)


def test_a_reload_that_fails_for_a_passing_reason_is_tried_again(folder, monkeypatch, caplog):
    monkeypatch.setattr("fobor.runtime.detector.RETRY_SECONDS", 0)
    with Detector.load(folder, device="cpu", engine="onnxruntime") as detector:
        with_threshold(folder, 99)
        with monkeypatch.context() as patch:
            patch.setattr(Bundle, "open", lambda _: bytes(2**62))
            assert [detector.refresh(), detector.refresh(), bool(detector.refresh_failure)] == [False, False, True]
        assert (detector.refresh(), detector.threshold, detector.refresh_failure) == (True, 99, "")
    assert caplog.text.count("the earlier bundle stays in use") == 1


def test_a_bundle_that_stays_damaged_is_tried_less_and_less_often(folder, monkeypatch):
    now, tries, opened = 0, [], Bundle.open
    with Detector.load(folder, device="cpu", engine="onnxruntime") as detector:
        (folder / "bundle.json").write_text("{")
        monkeypatch.setattr("fobor.runtime.detector.time", SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(Bundle, "open", lambda path: tries.append(now) or opened(path))
        while now < 2000:
            detector.refresh()
            now += 10
        assert tries == [0, 10, 30, 70, 150, 310, 630, 1230, 1830]
        shutil.copytree(BUNDLE, folder, dirs_exist_ok=True)
        assert detector.refresh()


def test_private_copies_do_not_pile_up(folder, tmp_path, monkeypatch):
    """Garbage collection is off, since a quiet server may not run it for days."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    gc.disable()
    try:
        with Detector.load(folder, device="cpu", engine="onnxruntime", throughput=True) as detector:
            for source in (BUNDLE, TAUGHT) * 2:
                shutil.copytree(source, folder, dirs_exist_ok=True)
                assert (detector.refresh(), detector.predict(PHOTOS[0])[0].error) == (True, None)
            assert len(list(scratch.glob("fobor-in-use-*"))) == 1
    finally:
        gc.enable()


def test_a_killed_programs_copy_is_removed_by_the_next(folder, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    code = "import os, sys; from fobor.bundle.bundle import Bundle; kept = Bundle.open(sys.argv[1]); os._exit(0)"
    run_python(code, folder, env=os.environ | {"TMPDIR": str(scratch)})
    (left,) = scratch.iterdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    first, second = Bundle.open(folder), Bundle.open(folder)
    assert (left.exists(), first.size, second.size) == (False, second.size, first.size)


def test_a_bundle_taught_to_a_new_place_shares_no_file_with_the_old(folder):
    fobor.teach(folder, {"class 0": frames(1)}, output=(new := folder.with_name("new")), device="cpu")
    revision = Bundle.open(new).revision
    for path in folder.iterdir():
        path.write_bytes(b"copied over")
    assert Bundle.open(new).revision == revision


def test_a_change_is_dropped_if_another_program_replaced_the_bundle_meanwhile(folder):
    opened = Bundle.open(folder)
    with pytest.raises(FoborError, match="another program has replaced"):
        revise(opened, replace(opened.manifest, changes=("mine",)), lambda _: with_threshold(folder, 99))
    assert Bundle.open(folder).manifest.calibration.threshold == 99


def test_a_command_waits_for_the_lock_before_it_reads_the_bundle(folder):
    """An undo that read first would fail, or would put back an older state than the one that it should."""
    waiter = threading.Thread(target=fobor.undo, args=[folder])
    with BUNDLES.locked(folder):
        waiter.start()
        waiter.join(1)
        before = Bundle.open(folder)
        revise(before, replace(before.manifest, changes=("first",)), lambda _: None)
    waiter.join()
    assert (before.revision, Bundle.open(folder).manifest) == (Bundle.open(TAUGHT).revision, before.manifest)


@pytest.mark.skipif(os.name != "posix", reason="it sets POSIX permissions")
def test_a_missing_permission_is_named():
    """Root may read anything, so the check runs as another user."""
    code = """
import os, shutil, sys, tempfile, onnx
from pathlib import Path
from fobor.bundle.bundle import Bundle
top = Path(tempfile.mkdtemp())
folder = shutil.copytree(sys.argv[1], top / "outer" / "bundle")
Bundle.open(folder)
if os.getuid() == 0:
    for path in (top, *top.rglob("*")):
        os.chown(path, 65534, 65534)
    os.setuid(65534)
for path in (folder.parent, folder, folder / "bundle.json", folder / "head.safetensors"):
    path.chmod(0)
    for attempt in (Bundle.open, Bundle.replaced_at):
        try:
            attempt(folder)
        except Exception as error:
            print(type(error).__name__, error)
    path.chmod(0o700)
shutil.rmtree(top)
"""
    lines = (ran := run_python(code, TAUGHT)).stdout.splitlines()
    assert len(lines) == 8, ran.stderr
    for line in lines:
        assert line.startswith("FoborError") and "Give this user permission to read it" in line
