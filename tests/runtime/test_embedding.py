"""A detector inside other programs: their kinds of photo, their loops and their processes. It needs no torch."""

import io
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from fobor import Detector
from fobor.bundle.bundle import BUNDLES
from fobor.inputs.photos.pool import DecodePool
from tests.helpers import run_python
from tests.inputs.photos.files import saved
from tests.platforms import WINDOWS, needs_fork
from tests.stored import BUNDLE, PHOTOS, frames, with_threshold

FRAMES = frames(30)


@pytest.fixture(scope="module")
def detector():
    with Detector.load(BUNDLE, device="cpu") as loaded:
        yield loaded


def scores(detector, photos):
    return pytest.approx([result.score for result in detector.predict(photos)], abs=1e-3)


def one_array(folder):
    buffer = np.array(FRAMES[0])
    for frame in FRAMES:
        buffer[:] = frame
        yield buffer


def one_image(folder):
    FRAMES[0].save(folder / "film.tif", save_all=True, append_images=FRAMES[1:])
    with Image.open(folder / "film.tif") as film:
        yield from ImageSequence.Iterator(film)


def closed_images(folder):
    for frame in FRAMES:
        with Image.open(io.BytesIO(saved(frame, "PNG"))) as image:
            yield image
        image.close()


def one_stream(folder):
    stream = io.BytesIO()
    for frame in FRAMES:
        stream.seek(0)
        frame.save(stream, "BMP")
        yield stream


def one_file(folder):
    for frame in FRAMES:
        frame.save(folder / "frame.png")
        yield folder / "frame.png"
    (folder / "frame.png").unlink()


@pytest.mark.parametrize("loop", [one_array, one_image, closed_images, one_stream, one_file])
def test_a_loop_that_reuses_its_buffer_gets_each_frames_own_result(detector, loop, tmp_path):
    assert [result.score for result in detector.stream(loop(tmp_path))] == scores(detector, FRAMES)


def test_one_photo_of_any_kind_gets_one_result(detector):
    data, expected = PHOTOS[0].read_bytes(), scores(detector, PHOTOS[0])
    with PHOTOS[0].open("rb") as file, tempfile.SpooledTemporaryFile() as upload:
        upload.write(data)
        for photo in (io.BytesIO(data), file, upload, bytearray(data), memoryview(data), np.frombuffer(data, np.uint8)):
            for photos in (photo, [photo], iter([photo])):
                assert [result.score for result in detector.predict(photos)] == expected
    with PHOTOS[0].open() as text:
        for other in (None, 7, {"a": 1, "b": 2}, text, b"", np.zeros((3, 8, 8), np.uint8)):
            assert [result.verdict for result in detector.predict(other)] == ["error"]


def test_arrays_of_paths_and_of_frames_are_many(detector):
    for paths in (np.array(PHOTOS), np.array([str(path) for path in PHOTOS])):
        assert [(result.path, result.error) for result in detector.predict(paths)] == [(str(p), None) for p in PHOTOS]
    assert [result.score for result in detector.predict(np.stack(FRAMES[:5]))] == scores(detector, FRAMES[:5])


def test_tensors(detector):
    torch = pytest.importorskip("torch")
    batch = torch.from_numpy(np.stack(FRAMES[:2])).permute(0, 3, 1, 2)
    for photos, count in ((batch, 2), (batch / 255, 2), (batch[0], 1), (batch[0].permute(1, 2, 0), 1)):
        assert [result.score for result in detector.predict(photos)] == scores(detector, FRAMES[:count])
    assert "before it is normalised" in detector.predict(batch[0] / 128 - 1)[0].error


START = """
import os, signal, sys
from fobor import Detector, FoborError, serve_batch
bundle, photo, extra = sys.argv[1:]
"""


@pytest.mark.parametrize("engine", ["auto", "onnxruntime", "openvino"])
@needs_fork
def test_forked_workers_answer_and_exit(detector, engine):
    if engine != "auto" and not find_spec(engine):
        pytest.skip(f"{engine} is not installed")
    code = f"""{START}
detector = Detector.load(bundle, device="cpu", engine=extra, threads=2)
detector.predict(photo)
for work in (True, False):
    if not os.fork():
        signal.alarm(30)
        if work:
            inherited = detector.pool
            print(detector.predict(photo)[0].label, flush=True)
            assert detector.pool is not inherited
        sys.exit()
    assert os.wait()[1] == 0
print(detector.predict(photo)[0].label)
"""
    ran = run_python(code, BUNDLE, PHOTOS[0], engine)
    assert (ran.returncode, ran.stdout) == (0, f"{detector.predict(PHOTOS[0])[0].label}\n" * 2), ran.stderr


@needs_fork
def test_an_engine_that_can_not_survive_a_fork_says_so():
    pytest.importorskip("torch")
    code = f"""{START}
detector = Detector.load(bundle, device="cpu", engine=extra)
if not os.fork():
    signal.alarm(30)
    detector.predict(photo)
os.wait()
"""
    assert "Call Detector.load in each worker" in run_python(code, BUNDLE, PHOTOS[0], "pytorch").stderr


def test_a_windowed_program_with_no_standard_streams(tmp_path):
    code = f"""{START}
import logging
logging.getLogger("fobor").setLevel(logging.INFO)
sys.stdin = sys.stdout = sys.stderr = None
for number in range(0 if {WINDOWS} else 3):
    os.close(number)
assert serve_batch(bundle, photo, extra, device="cpu").verdicts["known"] == 1
"""
    # Windows ends a program that uses a closed descriptor. There, pythonw starts with no streams.
    python = Path(sys.executable).with_stem("pythonw") if WINDOWS else sys.executable
    flags = subprocess.DETACHED_PROCESS if WINDOWS else 0
    subprocess.run([python, "-c", code, BUNDLE, PHOTOS[0], tmp_path / "rows.csv"], check=True, creationflags=flags)


@pytest.mark.parametrize("program", [{"frozen": True}, {"executable": "/usr/bin/uwsgi"}, {"executable": None}])
def test_a_frozen_app_never_starts_itself(detector, program, monkeypatch):
    expected = scores(detector, PHOTOS)
    for name, value in program.items():
        monkeypatch.setattr(sys, name, value, raising=False)
    monkeypatch.setattr("fobor.inputs.photos.pool._Worker.start", lambda _: pytest.fail("a worker was started"))
    assert [result.score for result in Detector.load(BUNDLE, device="cpu").predict(PHOTOS)] == expected


def test_windows_workers_get_a_process_group_of_their_own(monkeypatch):
    asked = []
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
        windows.setattr(subprocess, "CREATE_NO_WINDOW", 0x8000000, raising=False)
        windows.setattr(subprocess, "Popen", lambda _, **options: asked.append(options))
        DecodePool(1).start(1)
    assert asked[0]["creationflags"] == 0x8000200


def test_refresh_switches_between_calls_and_survives_a_bad_bundle(tmp_path, caplog):
    detector = Detector.load(folder := shutil.copytree(BUNDLE, tmp_path / "bundle"), device="cpu")
    under_way, engines = detector.stream([PHOTOS[0]] * 99), detector.engines
    assert (next(under_way).verdict, detector.refresh()) == ("known", False)
    with_threshold(folder, 99)
    assert (detector.refresh(), detector.refresh(), detector.engines is engines) == (True, False, True)
    assert ({result.verdict for result in under_way}, detector.predict(PHOTOS[0])[0].verdict) == ({"known"}, "unknown")
    manifest = detector.bundle.manifest
    BUNDLES.seal(folder, replace(manifest, preprocessing=replace(manifest.preprocessing, frame="whole")))
    assert (detector.refresh(), detector.loader.preprocessing.frame) == (True, "whole")
    (folder / "bundle.json").write_text("{")
    assert (detector.refresh(), detector.refresh(), detector.predict(PHOTOS[0])[0].error) == (False, False, None)
    assert caplog.text.count("the earlier bundle stays in use") == 1
