from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fobor import Detector, calibrate
from tests.helpers import photo, run_python, write_classes
from tests.platforms import needs_quiet_start


def test_every_kind_of_source_gives_one_answer(detector, tmp_path):
    photo(1, 77).save(path := tmp_path / "a.png")
    results = detector.predict(
        [path, str(path), path.read_bytes(), photo(1, 77), np.asarray(photo(1, 77)), "absent.jpg"]
    )
    assert [result.path for result in results] == [str(path), str(path), None, None, None, "absent.jpg"]
    assert [result.score for result in results[:5]] == pytest.approx([results[0].score] * 5, abs=1e-3)
    assert [(result.label, result.error) for result in results[4:]] == [("nuts", None), (None, "no such file")]
    assert detector.predict([]) == []


def test_a_score_depends_on_neither_neighbours_nor_threads(detector):
    photos = [photo(number % 5, number) for number in range(23)]
    together = [result.score for result in detector.predict(photos)]
    with ThreadPoolExecutor(4) as threads:
        alone = [results[0].score for results in threads.map(detector.predict, photos)]
    np.testing.assert_allclose(alone, together, atol=0.01 * np.std(detector.bundle.manifest.calibration.scores))


def test_the_percentile_is_the_share_of_known_photos_that_score_lower(detector):
    known = np.array(detector.bundle.manifest.calibration.scores)
    for result in detector.predict([photo(label, 60) for label in range(6)]):
        assert result.percentile == pytest.approx(100 * np.mean(known < result.score), abs=0.05)
        assert (result.verdict == "known") == (result.score >= detector.threshold)


def test_top_and_review(own_bundle, tmp_path):
    calibrate(own_bundle, write_classes(tmp_path / "site", numbers=range(600, 650)))
    bundle, detector = own_bundle, Detector.load(own_bundle, device="cpu")
    photos = [photo(number % 3, 400 + number) for number in range(150)]
    plain, results = detector.predict(photos), Detector.load(bundle, top=9, review=0.3, device="cpu").predict(photos)
    assert results[0].top[0][0] == results[0].label
    assert [share for _, share in results[0].top] == sorted((share for _, share in results[0].top), reverse=True)
    assert sum(share for _, share in results[0].top) == pytest.approx(1, abs=1e-4)
    assert np.mean([result.verdict == "review" for result in results]) == pytest.approx(0.3, abs=0.1)
    assert min(results, key=lambda result: abs(result.score - detector.threshold)).verdict == "review"
    assert all(result.verdict in ("review", before.verdict) for result, before in zip(results, plain, strict=True))


@needs_quiet_start
def test_a_script_with_no_main_guard_runs_once_and_ends(bundle, tmp_path):
    photo(2, 5).save(tmp_path / "a.png")
    code = (
        "import sys; from fobor import Detector, calibrate; print(Detector.load(sys.argv[1]).predict('a.png')[0].label)"
    )
    ran = run_python(code, bundle, cwd=tmp_path, timeout=120)
    assert (ran.stdout, ran.stderr) == ("washers\n", "")
