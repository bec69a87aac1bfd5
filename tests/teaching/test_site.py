"""What a bundle makes of a site's unlabelled photos: the groups that it suggests, and its own guesses."""

import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageEnhance

import fobor
from fobor import FoborError
from fobor.bundle.bundle import Bundle
from fobor.teaching import site_photos
from tests.helpers import CLASSES, photo, write_photos


def guessed(bundle):
    support = Bundle.open(bundle).support()
    return sorted(support.names[support.guessed])


def test_suggest_gives_distinct_groups_of_look_alikes_with_a_guess(bundle, site, task):
    groups = fobor.suggest(bundle, [site, task / "train", site / "nuts" / "200.png"], count=12)
    paths = [Path(path) for group in groups for path in group.photos]
    assert (len(groups), len(set(paths)), max(len(group.photos) for group in groups) <= 8) == (12, len(paths), True)
    assert all(path.is_relative_to(site) for path in paths)
    kinds = [{Path(path).parent.name for path in group.photos} for group in groups]
    assert len(paths) > 3 * len(groups)
    assert all(len(each) == 1 for each in kinds)
    assert all(group.label in ("unknown", *each) for group, each in zip(groups, kinds, strict=True))
    assert {"other-10", "other-11"} <= set.union(*kinds)
    with pytest.raises(FoborError, match="count is 0"):
        fobor.suggest(bundle, site, 0)


def test_too_many_photos_are_sampled_evenly(bundle, site, monkeypatch):
    monkeypatch.setattr(site_photos, "MOST_PHOTOS", 10)
    paths = site_photos.site_photos(site, Bundle.open(bundle).manifest.preprocessing)
    assert [Path(path).parent.name for path in paths] == sorted([path.name for path in site.iterdir()] * 2)


def test_a_clip_and_its_result_file_give_frames_and_a_still_scene_counts_once(bundle, tmp_path):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "belt.mkv", "w") as clip:
        stream = clip.add_stream("ffv1", 2, width=96, height=72)
        for number in (0, 0, 0, 1, 2, 3):
            clip.mux(stream.encode(av.VideoFrame.from_image(photo(10, number))))
        clip.mux(stream.encode())
    fobor.serve_batch(bundle, tmp_path / "belt.mkv", tmp_path / "rows.jsonl")
    for given in ("belt.mkv", "rows.jsonl"):
        frames = [Path(path) for group in fobor.suggest(bundle, tmp_path / given) for path in group.photos]
        assert sorted(int(path.stem[-6:]) for path in frames if path.is_file()) == [0, 3, 4, 5]


def test_unlabelled_learns_only_unknowns_and_only_once(own_bundle, site, cli):
    ran = cli("teach", own_bundle, "--unlabelled", *site.iterdir())
    first, names = Bundle.open(own_bundle), guessed(own_bundle)
    assert (ran.exit_code, len(names) >= 30, {name.split("-")[0] for name in names}) == (0, True, {"other"})
    assert first.manifest.calibration.unknown_photos == 0
    assert "stays as it is" in cli("teach", own_bundle, "--unlabelled", site).stderr
    assert Bundle.open(own_bundle) == first
    assert [cli("teach", own_bundle, *words).exit_code for words in (["--unlabelled"], [site, site])] == [2, 2]


def test_unlabelled_learns_nothing_from_known_photos_in_any_light(own_bundle, site, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fobor")
    before, known = Bundle.open(own_bundle), [site / name for name in CLASSES]
    (dim := tmp_path / "dim").mkdir()
    for number in range(45):
        ImageEnhance.Brightness(photo(number % 3, 300 + number)).enhance(0.4).save(dim / f"{number}.png")
    assert (
        np.mean(
            [result.verdict == "unknown" for result in fobor.Detector.load(own_bundle).predict(sorted(dim.iterdir()))]
        )
        > 0.5
    )
    for photos in (known, dim, [*known, dim]):
        assert (fobor.teach(own_bundle, unlabelled=photos).guessed, Bundle.open(own_bundle)) == (0, before)
    assert "the light or the camera may have changed" in caplog.text


def test_what_a_person_teaches_overrules_the_guesses(own_bundle, site, tmp_path):
    fobor.teach(own_bundle, unlabelled=site)
    earlier = guessed(own_bundle)
    result = fobor.teach(
        own_bundle, {"gears": write_photos(tmp_path / "gears", 10, range(16))}, unknown=site / earlier[-1]
    )
    left = [name.split("/")[0] for name in guessed(own_bundle)]
    assert (result.examples, result.withdrawn >= 15, left.count("other-10") <= 3, "other-11" in left) == (
        1,
        True,
        True,
        True,
    )
