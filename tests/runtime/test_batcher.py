import threading
import time

import numpy as np
import pytest

from fobor import Detector
from tests.stored import BUNDLE, frames


@pytest.fixture
def loaded():
    """A detector, and the sizes of the batches that its engine has run."""
    with Detector.load(BUNDLE, device="cpu", engine="onnxruntime", batch_size=4) as detector:
        (engine,), sizes = detector.engines, []
        execute = engine.execute

        def slowly(photos):
            sizes.append(len(photos))
            time.sleep(0.02)
            return execute(photos)

        engine.execute = slowly
        yield detector, sizes


@pytest.mark.parametrize("burst", [1, 3])
def test_frames_are_answered_before_the_next_ones_come(loaded, burst):
    answered, pictures = threading.Semaphore(0), frames(6)

    def camera():
        for start in range(0, 6, burst):
            yield from pictures[start : start + burst]
            assert all(answered.acquire(timeout=20) for _ in range(burst))

    labels = []
    for result in loaded[0].stream(camera()):
        labels.append(result.label)
        answered.release()
    assert labels == [result.label for result in loaded[0].predict(pictures)]


def test_a_backlog_fills_batches_and_a_lists_batches_are_always_the_same(loaded):
    detector, sizes = loaded
    expected = detector.predict(frames(42))
    assert sorted(sizes) == [2] + [4] * 10
    sizes.clear()
    np.testing.assert_allclose(
        [r.score for r in detector.stream(iter(frames(42)))], [r.score for r in expected], atol=1e-4
    )
    assert np.mean(sizes) > 3


def test_callers_share_batches_and_each_gets_its_own(loaded):
    detector, sizes = loaded
    photos = [*frames(15), b"not a photo"]
    results = [detector.results(future.result())[0] for future in [detector.submit([photo])[0] for photo in photos]]
    assert len(sizes) <= 7
    assert [(r.verdict, r.label) for r in results] == [(r.verdict, r.label) for r in detector.predict(photos)]


def test_a_generators_error_comes_after_its_results_and_leaving_stops_the_reading(loaded):
    def failing():
        yield from frames(2)
        raise OSError("the camera is gone")

    stream = loaded[0].stream(failing())
    assert [next(stream).label, next(stream).label] == ["class 0", "class 1"]
    with pytest.raises(OSError, match="the camera is gone"):
        next(stream)
    source = iter(frames(1) * 1000)
    next(loaded[0].stream(source))
    time.sleep(0.2)
    assert len(list(source)) > 950


def test_opencvs_frames(loaded):
    rgb = [np.asarray(frame) for frame in frames(3)]
    bgr, expected = [np.ascontiguousarray(frame[..., ::-1]) for frame in rgb], loaded[0].predict(rgb)
    assert loaded[0].predict(bgr, bgr=True) == expected != loaded[0].predict(bgr)
    with Detector.load(BUNDLE, device="cpu", engine="onnxruntime", bgr=True) as detector:
        assert [r.score for r in detector.stream(iter(bgr))] == pytest.approx([r.score for r in expected], abs=1e-4)
        assert detector.predict(frames(3)) == expected, "only arrays are OpenCV's"
