import logging
import shutil
import subprocess
import threading
import time

import numpy as np
import onnxruntime
import pytest

import fobor
from fobor import Detector, FoborError
from fobor.bundle.bundle import Bundle
from fobor.calib import support as supports
from fobor.calib.support import Role
from fobor.runtime.engines.base import Graph
from fobor.teaching import encoding
from tests.helpers import CLASSES, FOBOR, ROOT, photo, read_csv, write_photos
from tests.platforms import needs_links

NEW = [photo(40, number) for number in range(100, 110)]


@pytest.fixture(autouse=True)
def _log(caplog):
    caplog.set_level(logging.INFO, "fobor")


@pytest.fixture
def gears(tmp_path):
    """A folder with one new class."""
    write_photos(tmp_path / "new" / "gears", 40, range(8))
    return tmp_path / "new"


def answers(bundle, photos):
    with Detector.load(bundle, device="cpu") as detector:
        return [result.label if result.verdict == "known" else None for result in detector.predict(photos)]


def sizes(bundle):
    support = Bundle.open(bundle).support()
    return np.bincount(support.labels[support.photos(Role.TRAINING, Role.UNKNOWN)] + 1).tolist()


def test_a_new_class_works_from_its_photos_in_every_engine_and_can_be_undone(own_bundle, gears, task, cli):
    before = Bundle.open(own_bundle)
    assert "New classes: gears" in cli("teach", own_bundle, gears).stderr
    after = Bundle.open(own_bundle)
    assert after.manifest.classes == (*CLASSES, "gears")
    assert answers(own_bundle, NEW).count("gears") >= 8
    assert fobor.evaluate(own_bundle, task / "known").accuracy >= 95
    assert all(check.outcome != "failed" for check in fobor.info(own_bundle, check=True)["checks"])
    pixels = after.manifest.preprocessing.load(NEW[0])[None]
    assert (
        onnxruntime.InferenceSession(own_bundle / "graph.onnx").run(["probabilities"], {"pixels": pixels})[0].argmax()
        == 3
    )
    assert Graph.of(after).parts[0].id == Graph.of(before).parts[0].id, "TensorRT keeps the encoder's engine"
    assert fobor.undo(own_bundle).manifest == before.manifest
    assert "gears" not in answers(own_bundle, NEW)


def test_an_example_of_an_unknown_stops_its_kind_passing(own_bundle, task):
    def lookalike(number):
        return np.uint8(0.6 * np.asarray(photo(0, 500 + number)) + 0.4 * np.asarray(photo(50)))

    fobor.calibrate(own_bundle, accept=0.97)
    others = [lookalike(number) for number in range(20, 40)]
    before = answers(own_bundle, others).count("bolts")
    lesson = fobor.teach(own_bundle, unknown=(lookalike(number) for number in range(12)))
    assert (lesson.examples, lesson.calibration.unknown_photos, lesson.calibration.accept) == (12, 12, 0.97)
    assert answers(own_bundle, others).count("bolts") < before / 2
    assert fobor.evaluate(own_bundle, task / "known").accepted >= 85
    nearest = fobor.explain(own_bundle, lookalike(3)).nearest
    assert [each.label for each in nearest] == ["bolts"] * 3 + [None] * 3
    assert (nearest[3].name, nearest[3].likeness) == ("unknown/photo 4", pytest.approx(1, abs=1e-2))
    assert fobor.teach(own_bundle, unknown=others[:1], max_false_accept=0.2).calibration.max_false_accept == 0.2


def test_a_photo_counts_once_moves_with_its_label_and_is_encoded_once(own_bundle, task, monkeypatch):
    fobor.teach(own_bundle, {"NUTS": [photo(1, 50), photo(1, 50), photo(2, 51)]})
    assert sizes(own_bundle) == [0, 8, 10, 8]
    taught = Bundle.open(own_bundle)
    with monkeypatch.context() as patch:
        patch.setattr(encoding, "support_of", None)
        assert fobor.teach(own_bundle, task / "train").repeated == 24
    assert Bundle.open(own_bundle) == taught
    lesson = fobor.teach(own_bundle, {"washers": photo(2, 51)}, unknown=task / "train" / "bolts" / "000.png")
    assert (lesson.moved, sizes(own_bundle)) == (2, [1, 7, 9, 9])
    with pytest.raises(FoborError, match="the same photo, with two labels"):
        fobor.teach(own_bundle, {"bolts": NEW[0], "nuts": NEW[0]})


def test_forgetting_and_renaming(own_bundle, task, tmp_path):
    with pytest.raises(FoborError, match='add --forget "nuts"'):
        fobor.teach(own_bundle, {"hex nuts": task / "train" / "nuts"})
    before = Bundle.open(own_bundle)
    fobor.teach(own_bundle, {"hex nuts": task / "train" / "nuts"}, forget=["nuts", "bolts"], output=tmp_path / "other")
    assert Bundle.open(own_bundle) == before
    known = sorted((task / "known").rglob("*.png"))
    got = answers(tmp_path / "other", known)
    assert min(got[10:20].count("hex nuts"), got[20:].count("washers")) >= 8
    assert "bolts" not in got
    for names, message in ((CLASSES, "with no class"), (["screws"], 'no class "screws"'), ([], "nothing to teach")):
        with pytest.raises(FoborError, match=message):
            fobor.teach(own_bundle, forget=names)


@pytest.mark.parametrize("mode", ["copy", pytest.param("link", marks=needs_links)])
def test_a_sorted_folder_is_taken_as_a_person_left_it(own_bundle, gears, task, tmp_path, mode):
    (gears / "broken.png").write_text("not a photo")
    piles = tmp_path / "sorted"
    fobor.serve_batch(own_bundle, [gears, task / "other" / "10"], tmp_path / "a.csv", sort_into=piles, sort_mode=mode)
    (piles / "known" / "gears").mkdir(parents=True)
    (piles / "unknown").mkdir(exist_ok=True)
    originals = {path.read_bytes() for path in (gears / "gears").iterdir()}
    for number, path in enumerate(sorted({*piles.rglob("*.png")} - {piles / "errors" / "broken.png"})):
        path.rename(piles / ("known/gears" if path.read_bytes() in originals else "unknown") / f"moved {number}.png")
    lesson = fobor.teach(own_bundle, piles)
    assert (lesson.added, lesson.examples, lesson.new_classes) == ({"gears": 8}, 3, ("gears",))


def test_a_detector_and_a_watch_take_it_up(own_bundle, gears, tmp_path):
    drop, rows, stop = tmp_path / "drop", tmp_path / "rows.csv", threading.Event()
    drop.mkdir()
    with Detector.load(own_bundle) as detector, Detector.load(own_bundle) as watching:
        watch = threading.Thread(
            target=fobor.serve_batch, args=(watching, drop, rows), kwargs={"watch": True, "stop": stop}
        )
        watch.start()
        try:
            assert detector.teach(gears).new_classes == ("gears",)
            assert detector.predict(NEW[0])[0].label == "gears"
            NEW[0].save(drop / "new.png")
            deadline = time.monotonic() + 30
            while not (rows.exists() and read_csv(rows)) and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            stop.set()
            watch.join()
    assert read_csv(rows)[0]["label"] == "gears"


def test_two_teaches_at_once_both_count_and_a_kill_loses_nothing(own_bundle, gears, tmp_path):
    write_photos(tmp_path / "more" / "springs", 41, range(8))
    runs = [subprocess.Popen([*FOBOR, "-q", "teach", own_bundle, folder]) for folder in (gears, tmp_path / "more")]
    assert [run.wait() for run in runs] == [0, 0]
    classes = Bundle.open(own_bundle).manifest.classes
    assert set(classes) == {*CLASSES, "gears", "springs"}
    for wait in (0, 0.003, 0.01):
        run = subprocess.Popen([*FOBOR, "-q", "teach", own_bundle, "--forget", "gears"])
        while run.poll() is None and not any(tmp_path.glob(".own.bundle.partial*")):
            time.sleep(0.001)
        time.sleep(wait)
        run.kill()
        run.wait()
        if Bundle.open(own_bundle).manifest.classes != classes:
            assert "gears" not in answers(own_bundle, NEW[:1])
            fobor.undo(own_bundle)
        fobor.calibrate(own_bundle, accept=0.95)  # which also clears away what the kill left
        # Ten photos are too few to measure a rate of about 90% by.
        assert answers(own_bundle, [photo(40, number) for number in range(100, 150)]).count("gears") >= 40


def test_the_support_set_stays_bounded_and_keeps_corrections(own_bundle, monkeypatch):
    monkeypatch.setattr(supports, "MAX_PHOTOS_A_CLASS", 12)
    assert fobor.teach(own_bundle, {"bolts": NEW[0]}).corrected == 1
    lesson = fobor.teach(own_bundle, {"bolts": [photo(0, number) for number in range(300, 340)]})
    support = Bundle.open(own_bundle).support()
    assert (sizes(own_bundle), lesson.dropped) == ([0, 12, 8, 8], 37)
    assert support.corrections[support.lessons == 1].all()
    assert support.photos(Role.TRAINING)[support.lessons == 1].sum() == 1


def test_export_keeps_what_was_taught_or_refuses(own_bundle, model, gears):
    fobor.teach(own_bundle, gears)
    options = {"precision": "fp32", "target": "cpu"}
    assert "gears" in fobor.export_bundle(model, own_bundle, **options).manifest.classes
    assert answers(own_bundle, NEW).count("gears") >= 8
    with pytest.raises(FoborError, match="pass --fresh"):
        fobor.export_bundle(model, own_bundle, react=95, **options)
    assert fobor.export_bundle(model, own_bundle, fresh=True, **options).manifest.classes == CLASSES


def test_a_format_1_bundle_says_that_it_needs_exporting_again(gears, tmp_path):
    bundle = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1" / "bundle", tmp_path / "bundle")
    with pytest.raises(FoborError, match="needs exporting again"):
        fobor.teach(bundle, gears)
