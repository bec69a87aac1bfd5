import logging
import shutil
from pathlib import Path

import pytest

import fobor
from fobor import FoborError
from fobor.bundle.bundle import Bundle
from tests.helpers import ROOT, write_classes

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"


@pytest.fixture(autouse=True)
def _log(caplog):
    caplog.set_level(logging.INFO, "fobor")


def test_it_resets_only_the_threshold_shows_both_sides_and_can_be_undone(own_bundle, task, cli):
    before = Bundle.open(own_bundle)
    (own_bundle / "notes.txt").write_text("mine")
    said = cli("calibrate", own_bundle, task / "known", "--accept", "0.7", "--unknown", task / "other").stderr
    after, evaluation = Bundle.open(own_bundle), fobor.evaluate(own_bundle, task / "known", task / "other")
    assert after.graph_id == before.graph_id
    assert evaluation.accepted == pytest.approx(70, abs=8)
    calibration = after.manifest.calibration
    # The tiny encoder takes a few photos for near copies of training ones, and calibrate names those.
    counted = [result for result in evaluation.known if "/".join(Path(result.path).parts[-2:]) not in said]
    assert calibration.photos == len(counted)
    assert calibration.known_passed == sum(result.verdict == "known" for result in counted)
    assert f"{calibration.known_passed} of {calibration.photos} known photos would pass" in said
    assert f"{evaluation.average.passed} of 18 unknown photos would pass" in said
    assert f"The old threshold, {before.manifest.calibration.threshold:.6g}, passed" in said
    assert cli("undo", own_bundle).exit_code == 0
    assert Bundle.open(own_bundle).manifest == before.manifest
    assert fobor.undo(own_bundle).manifest == after.manifest
    assert (own_bundle / "notes.txt").read_text() == "mine"


def test_training_photos_and_photos_of_something_else_are_refused(own_bundle, task):
    before = Bundle.open(own_bundle).files
    with pytest.raises(FoborError, match="24 of those 24 photos are training photos"):
        fobor.calibrate(own_bundle, task / "train")
    with pytest.raises(FoborError, match="they may be of something else"):
        fobor.calibrate(own_bundle, task / "other")
    with pytest.raises(FoborError, match="nothing to change"):
        fobor.calibrate(own_bundle, unknown=task / "other")
    with pytest.raises(FoborError, match="nothing to undo"):
        fobor.undo(own_bundle)
    assert Bundle.open(own_bundle).files == before
    assert fobor.calibrate(own_bundle, [task / "train", task / "known"]) == fobor.calibrate(own_bundle, task / "known")


def test_a_sites_calibration_and_class_thresholds_last_through_calibrate_and_export(own_bundle, model, task, caplog):
    first = fobor.calibrate(own_bundle, task / "known", accept=0.8, per_class=True)
    second = fobor.calibrate(own_bundle, accept=0.85)
    assert (second.source, len(second.class_thresholds), second.threshold < first.threshold) == ("site", 3, True)
    third = fobor.export_bundle(model, own_bundle, precision="fp32", target="cpu").manifest.calibration
    assert (third.source, third.accept, third.class_thresholds) == (
        "site",
        0.85,
        pytest.approx(second.class_thresholds, abs=1e-3),
    )
    assert not fobor.calibrate(own_bundle, per_class=False).class_thresholds
    other = fobor.export_bundle(model, own_bundle, precision="fp32", target="cpu", react=95).manifest.calibration
    assert other.source == "cross-fitted"
    assert "does not carry over" in caplog.text


def test_a_threshold_by_false_accepts(own_bundle, task):
    with pytest.raises(FoborError, match="Pass --unknown DIR"):
        fobor.calibrate(own_bundle, max_false_accept=0.3)
    assert fobor.calibrate(own_bundle, unknown=task / "other", max_false_accept=0.3).max_false_accept == 0.3
    assert fobor.evaluate(own_bundle, task / "known", task / "other").average.false_accepts == pytest.approx(30, abs=12)


def test_a_format_1_bundle_can_be_calibrated_too(tmp_path):
    bundle = shutil.copytree(FORMAT_1 / "bundle", tmp_path / "bundle")
    before = Bundle.open(bundle).manifest
    known = write_classes(tmp_path / "known", before.classes, range(100, 108))
    assert fobor.calibrate(bundle, known, accept=0.6, force=True).photos == 16
    assert fobor.evaluate(bundle, known).accepted == pytest.approx(60, abs=13)
    assert fobor.undo(bundle).manifest == before
    assert fobor.calibrate(bundle, accept=0.5).threshold > before.calibration.threshold
