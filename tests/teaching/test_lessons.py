"""What teach makes of the lessons that sites really give it, good and bad."""

import logging
import shutil

import numpy as np
import pytest

import fobor
from fobor import Detector
from fobor.bundle.bundle import Bundle
from fobor.calib.calibration import Goal
from fobor.calib.support import Role
from fobor.teaching import class_names
from fobor.teaching.lesson_check import LessonCheck
from fobor.teaching.refit import refit
from fobor.teaching.summary import mix_ups
from tests.calib.worlds import World
from tests.helpers import CLASSES, photo, write_photos

UNRELATED = [photo(label) for label in range(60, 66)]


@pytest.fixture(autouse=True)
def _log(caplog):
    caplog.set_level(logging.INFO, "fobor")


def rates(bundle, task):
    found = fobor.evaluate(bundle, task / "known", task / "other")
    return np.array([found.accepted, found.average.false_accepts])


def still_frames(count):
    pixels, random = np.asarray(photo(0, 700)), np.random.default_rng(0)
    return [(pixels + random.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8) for _ in range(count)]


def test_the_frames_of_a_still_scene_count_as_one_photo(own_bundle):
    before = Bundle.open(own_bundle).support()
    result = fobor.teach(own_bundle, {"bolts": still_frames(100)})
    assert (result.added, result.repeated, result.dropped) == ({"bolts": 1}, 99, 0)
    assert set(before.keys) < set(result.bundle.support().keys)
    assert "Left out 99 repeats" in str(result)


def test_a_harmful_lesson_is_refused_by_name_unless_it_is_forced(own_bundle, tmp_path, cli):
    """Good photos of one class are given as unknowns."""
    write_photos(folder := tmp_path / "mistake", 0, range(400, 416))
    before = Bundle.open(own_bundle)
    refused = cli("teach", own_bundle, "--unknown", folder)
    assert (refused.exit_code, "mistake/409.png" in refused.stderr, Bundle.open(own_bundle)) == (1, True, before)
    tried = cli("teach", own_bundle, "--unknown", folder, "--dry-run")
    assert (tried.exit_code, "would do harm" in tried.stderr, Bundle.open(own_bundle)) == (0, True, before)
    assert cli("teach", own_bundle, "--unknown", folder, "--force").exit_code == 0
    assert Bundle.open(own_bundle).support().photos(Role.UNKNOWN).sum() == 16


def test_wrong_photos_in_a_class_do_not_drag_the_threshold_down(own_bundle, task):
    before = rates(own_bundle, task)
    assert fobor.teach(own_bundle, {"bolts": UNRELATED}).corrected == 6
    assert (abs(rates(own_bundle, task) - before) <= [5, 8]).all()


def test_several_photos_unlike_anything_are_harm_and_a_second_look_is_not():
    world = World(4, spread=0.2)
    support, head = world.training(16), world.fit(world.training(4)).head

    def checked(kinds):
        lesson = world.support(world.photos(np.array(kinds)), 0, lesson=1, correction=1)
        before, after = (refit(each, head, world.names, Goal()) for each in (support, support + lesson))
        return LessonCheck.of(before, after, Goal(), 1), sorted(set(lesson.names))

    unrelated, names = checked([5, 6, 7, 8, 9, 10])
    assert (unrelated.harms, sorted(unrelated.doubtful)) == (
        ["6 of its photos are like nothing else in their class"],
        names,
    )
    assert (checked([5] * 6)[0].harms, checked([5])[0].harms) == ([], [])


def test_a_dry_run_reports_both_sides_and_changes_nothing(own_bundle, task, tmp_path):
    fobor.teach(own_bundle, unknown=task / "other")
    before, more = Bundle.open(own_bundle), {"nuts": [photo(1, number) for number in range(400, 404)]}
    tried = fobor.teach(own_bundle, more, dry_run=True, output=tmp_path / "other")
    assert (Bundle.open(own_bundle), (tmp_path / "other").exists()) == (before, False)
    assert "Of the bundle's 24 earlier known photos" in str(tried)
    assert "Of the bundle's 18 earlier examples of unknowns" in str(tried)
    assert str(fobor.teach(own_bundle, more)) == str(tried)


def test_a_result_file_is_learned_as_its_verdicts_say(own_bundle, task, tmp_path):
    counts = fobor.serve_batch(own_bundle, [task / "known", task / "other"], tmp_path / "rows.csv").verdicts
    result = fobor.teach(own_bundle, tmp_path / "rows.csv")
    assert (result.added.total(), result.examples) == (counts["known"], counts["unknown"])


def test_a_classs_folder_of_cameras_holds_photos_of_that_class(own_bundle, tmp_path):
    for camera in (1, 2):
        write_photos(tmp_path / "nuts" / f"cam{camera}", 1, range(400 + 10 * camera, 403 + 10 * camera))
    result = fobor.teach(own_bundle, tmp_path / "nuts")
    assert (result.added, result.bundle.manifest.classes) == ({"nuts": 6}, CLASSES)


def test_teach_works_after_a_threshold_was_set_by_false_accepts(own_bundle, task):
    calibration = fobor.calibrate(own_bundle, unknown=task / "other", max_false_accept=0.1)
    result = fobor.teach(own_bundle, {"nuts": photo(1, 400)})
    assert (result.calibration.accept, result.calibration.max_false_accept) == (calibration.accept, None)


def test_a_class_that_is_mixed_up_with_another_is_named(own_bundle):
    twins = {"hex nuts": [photo(1, number) for number in range(400, 410)]}
    assert "is mixed up with" in str(fobor.teach(own_bundle, twins, dry_run=True))
    labels, answers = np.repeat([0, 1], 10), np.repeat([0, 1, 0], [9, 4, 7])
    assert [line.split(". ")[0] for line in mix_ups(labels, answers, ("orange", "grapefruit"))] == [
        '"grapefruit" is mixed up with "orange": 7 of its 10 photos are taken for that when scored as if new'
    ]


def test_a_photo_that_export_set_aside_stays_out_of_the_ranges_of_light(tiny_clip, task, tmp_path, caplog):
    data = shutil.copytree(task / "train", tmp_path / "data")
    photo(70).point(lambda value: value // 8).save(data / "bolts" / "dark.png")
    fobor.train(data, tmp_path / "model", backbone=tiny_clip, method="zero-shot")
    light = fobor.export_bundle(tmp_path / "model", tmp_path / "bundle", precision="fp32", target="cpu").manifest.light
    assert "bolts/dark.png. They are set aside" in caplog.text
    assert fobor.teach(tmp_path / "bundle", {"nuts": photo(1, 400)}).bundle.manifest.light[0] == light[0]


@pytest.mark.parametrize("fits", [True, False])
def test_a_taught_classs_name_is_read_where_it_describes_the_photos(own_bundle, monkeypatch, fits):
    gears, bundle = [photo(40, number) for number in range(8)], Bundle.open(own_bundle)
    pooled = fobor.teach(own_bundle, {"gears": gears}, output=own_bundle.with_name("unnamed")).bundle.support()
    direction = pooled.spaces["global"][pooled.labels == 3].mean(0) @ bundle.head().model.projection.T
    text = (1 if fits else -1) * direction / np.linalg.norm(direction)
    monkeypatch.setattr(class_names, "name_features", lambda _backbone, _names: text[None])
    result = fobor.teach(own_bundle, {"gears": gears})
    head = result.bundle.head()
    assert result.named == (("gears",) if fits else ())
    assert (head.fusion.weights[head.spec.terms.index("name"), 3] > 0) == fits
    assert head.fusion.weights[head.spec.terms.index("prompt"), 3] == 0
    # The name's values for the earlier photos are those that the graph gives, and later lessons keep to it.
    again = fobor.teach(own_bundle, {"gears": photo(40, 8)}).bundle
    assert again.support().measured["name"].shape[1] == 3 + fits
    with Detector.load(own_bundle, device="cpu") as detector:
        assert [result.label for result in detector.predict([photo(40, 9), photo(0, 400)])] == ["gears", "bolts"]
