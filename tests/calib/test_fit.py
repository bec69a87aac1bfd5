"""The threshold on the kinds of training folder that real sites have."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fobor.calib import support as supports
from fobor.calib.calibration import Goal
from fobor.calib.cross_validation import CrossValidation
from fobor.calib.fit import scores_of
from fobor.calib.observations import group_copies
from fobor.calib.support import GUESSED, Entry, Role, Support
from fobor.head.spec import UNKNOWN
from fobor.teaching.summary import describe
from tests.calib.worlds import World


def mean_passing(make, classes=4, **world):
    """Over several worlds, the share of new known photos that pass. `make` gives a world's support set."""
    worlds = [World(classes, seed=seed, **world) for seed in range(6)]
    return np.mean([each.passing(each.fit(make(each)), each.new_known()) for each in worlds])


def copied(world, shots, copies, distance):
    labels = np.arange(world.classes).repeat(shots)
    x = world.photos(labels).repeat(copies, 0)
    return world.support(x + distance * world.noise(len(x)), labels.repeat(copies))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda world: world.training(16), {}),
        (lambda world: world.training(16), {"classes": 1}),
        (lambda world: world.training(16), {"classes": 1, "spread": 0.06}),
        (lambda world: world.training(40), {"classes": 1, "spread": 0.06}),
        (lambda world: copied(world, 6, 3, 0.15), {}),
        (lambda world: copied(world, 5, 12, 0.02), {}),
    ],
    ids=["plain", "one class", "a fixed camera", "40 under it", "mirrored and turned copies", "five long bursts"],
)
def test_about_95_percent_of_new_known_photos_pass(make, options):
    assert 0.91 < mean_passing(make, **options) < 0.985


def test_two_fixed_cameras_are_not_two_pictures():
    world = World(1, spread=0.1)
    fitted = world.fit(world.support(world.photos(np.repeat([0, 1], 8)), 0))
    assert fitted.calibration.photos >= 14
    assert world.passing(fitted, world.photos(np.full(200, 5))) == 0


def test_one_long_burst_counts_once():
    world = World(1)
    x = world.photos(np.zeros(30, int))[[0] * 20 + list(range(1, 30))] + 0.02 * world.noise(49)
    assert np.bincount(group_copies(x, np.zeros(49))).max() == 20
    assert world.fit(world.support(x, 0)).calibration.photos == 30


def test_photos_of_one_shoot_are_all_counted_but_held_out_together():
    """The two photos of a shoot lie 0.68 as far from each other as from the rest."""
    shoots, own = np.eye(24)[np.arange(16) // 2], np.eye(24)[8:]
    x = (np.sqrt(1 - 0.68**2) * shoots + 0.68 * own).astype(np.float32)
    validation = CrossValidation(Support.of([Entry(f"{n:02}", f"{n:02}", 0) for n in range(16)], {"global": x}, {}))
    assert validation.weights.tolist() == [1] * 16
    assert validation.folds.tolist() == np.arange(8).repeat(2).tolist()


def test_separate_photos_are_all_counted():
    worlds = [World(4, seed=seed) for seed in range(5)]
    assert [world.fit(world.training(16)).calibration.photos for world in worlds] == [64] * 5


def test_a_classs_second_look_is_learned():
    passing = []
    for seed in range(6):
        world = World(1, spread=0.15, seed=seed)
        fitted = world.fit(world.support(world.photos(np.repeat([0, 1], [12, 4])), 0))
        assert (fitted.calibration.photos, fitted.set_aside.any()) == (16, False)
        assert world.passing(fitted, world.photos(np.full(100, 5))) == 0
        passing.append(world.passing(fitted, world.photos(np.arange(400) % 4 // 3)))
    assert np.mean(passing) > 0.9


def test_the_frames_of_a_clip_are_one_observation_and_the_promise_says_so():
    world = World(1)
    frames = np.linspace(*world.photos(np.zeros(2, int)), 24) + 0.04 * world.noise(24)
    assert len(set(group_copies(frames, np.zeros(24)))) == 1
    said = " ".join(describe(world.fit(world.support(frames, 0)).calibration))
    assert "rough guess" in said
    assert "frames of one clip" in said


@given(st.integers(0, 1000), st.integers(2, 6))
def test_groups_of_copies_ignore_the_order_of_the_rows(seed, copies):
    world = World(1, seed=seed)
    x = world.photos(np.zeros(12, int)).repeat(copies, 0) + 0.02 * world.noise(12 * copies)
    order = world.random.permutation(len(x))
    groups, pictures = group_copies(x[order], np.zeros(len(x))), order // copies
    np.testing.assert_array_equal(groups[:, None] == groups, pictures[:, None] == pictures)


def test_a_held_out_score_owes_nothing_to_its_photos_views_or_copies():
    world = World(3)
    support = copied(world, 5, 2, 0.1).ordered()
    validation, head = CrossValidation(support), world.fit(support).head
    everything = np.ones(len(support))
    rows, before = validation.held_out_terms(head, everything)
    assert sorted(rows) == np.flatnonzero(support.views == 0).tolist()
    # Rows 0 to 3 are one photo, its copy and their views. All but the first are replaced by nonsense.
    assert len(set(validation.groups[:4])) == 1
    for x in support.spaces.values():
        x[1:4] = world.noise(3)
    _, after = validation.held_out_terms(head, everything)
    np.testing.assert_array_equal(after[0], before[0])
    assert not np.allclose(after[2:], before[2:])


def outliers_of(fitted):
    return sorted(set(fitted.support.names[fitted.outliers]))


@pytest.mark.parametrize(("classes", "shots", "count"), [(1, 16, 2), (5, 8, 2), (4, 16, 6)])
def test_bad_photos_are_named_and_do_not_move_the_threshold(classes, shots, count):
    world = World(classes)
    clean, bad = world.training(shots), world.support(world.photos(classes + np.arange(count)), 0)
    before, after = world.fit(clean), world.fit(clean + bad)
    assert (outliers_of(before), outliers_of(after)) == ([], sorted(set(bad.names)))
    new = world.new_known()
    assert world.passing(after, new) == pytest.approx(world.passing(before, new), abs=0.03)
    assert world.passing(world.fit(clean + bad, keep_outliers=True), new) > world.passing(after, new)


def test_honest_photos_are_seldom_outliers():
    worlds = [World(4, seed=seed) for seed in range(10)]
    assert sum(len(outliers_of(world.fit(world.training(12)))) for world in worlds) <= 0.01 * 10 * 48


def test_teaching_only_the_photos_that_were_turned_away_does_not_lower_the_threshold():
    world = World(4)
    clean, site, new = world.training(16), world.new_known(400), world.new_known()
    before = world.fit(clean)
    hardest = np.argsort(scores_of(before.head, world.support(site, 0, Role.SITE)).values)[:12]
    taught = world.support(site[hardest], hardest % 4, lesson=1, correction=1)
    after, as_a_fair_sample = (
        world.fit(clean + taught),
        world.fit(clean + replace(taught, corrections=0 * taught.views)),
    )
    assert world.passing(after, site[hardest]) == 1
    assert world.passing(after, new) == pytest.approx(world.passing(before, new), abs=0.02)
    assert world.passing(as_a_fair_sample, new) > 0.99


def test_synthetic_pictures_never_pass_whatever_the_goal():
    world = World(2)
    known, blank = world.training(16), world.centres[:1] + 0.75 * world.noise(1)
    assert world.passing(world.fit(known, Goal(0.9999)), blank) == 1
    fitted = world.fit(known + world.support(blank, UNKNOWN, Role.SYNTHETIC_TEST), Goal(0.9999))
    assert (world.passing(fitted, blank), fitted.raised) == (0, True)


def test_a_class_for_the_empty_belt_is_learned_though_it_looks_like_a_blank_frame():
    world = World(2)
    empty_belt = world.support(world.centres[:1], UNKNOWN, Role.SYNTHETIC)
    noise = world.support(world.centres[5:7], UNKNOWN, Role.SYNTHETIC)
    fitted = world.fit(world.training(16) + empty_belt + noise)
    assert sorted(fitted.support.names[fitted.support.roles == Role.SYNTHETIC]) == sorted(noise.names)
    assert (world.passing(fitted, world.centres[:1]), outliers_of(fitted)) == (1, [])
    assert world.passing(fitted, world.new_known()) > 0.88


def test_the_held_out_scores_of_small_classes_are_not_biased_low():
    assert mean_passing(lambda world: world.training(4), classes=8) == pytest.approx(0.95, abs=0.025)


def test_validation_photos_set_the_threshold_unless_they_repeat_training_ones():
    world = World(1, spread=0.06)
    known = world.training(40)
    copies = known.spaces["texture"][:6:2] + 0.005 * world.noise(3)
    val = world.support(np.r_[copies, world.new_known(30)], 0, Role.VALIDATION)
    fitted = world.fit(known + val)
    assert (fitted.calibration.source, fitted.calibration.photos) == ("val", 30)
    assert fitted.support.names[fitted.repeats].tolist() == val.names[:3].tolist()


def test_a_support_set_is_stored_whole_and_stays_within_its_limits(tmp_path, monkeypatch):
    world = World(2)
    support = world.training(12) + world.support(world.photos(np.zeros(30, int)), 0, lesson=1)
    (tmp_path / "support").write_bytes(replace(support, names=np.array(["é\n,"] * len(support), object)).to_bytes())
    loaded = Support.load(tmp_path / "support")
    np.testing.assert_allclose(loaded.spaces["texture"], support.spaces["texture"], atol=1e-3)
    assert (loaded.names[0], loaded.lessons.tolist()) == ("é\n,", support.lessons.tolist())

    monkeypatch.setattr(supports, "MAX_PHOTOS_A_CLASS", 16)
    kept = support.bounded()
    photos = kept[kept.views == 0]
    assert (np.bincount(photos.labels).tolist(), photos.lessons.sum(), len(kept)) == ([16, 12], 8, 56)
    monkeypatch.setattr(supports, "MAX_BYTES", 13_000)
    kept = support.bounded()
    assert (len(kept.to_bytes()) <= 13_000, kept.views.any(), np.bincount(kept.labels).tolist()) == (
        True,
        False,
        [10, 10],
    )


def test_guessed_examples_are_learned_but_are_not_counted_as_a_measure():
    world = World(4, spread=1.2)
    training, others = world.training(16), world.photos(np.full(220, 5))
    guessed = world.support(others[:20], UNKNOWN, Role.UNKNOWN, lesson=1, correction=GUESSED)
    plain, taught = world.fit(training), world.fit(training + guessed)
    assert world.passing(taught, others[20:]) < world.passing(plain, others[20:])
    assert (taught.calibration.unknown_photos, taught.examples.sum()) == (0, 0)


@pytest.mark.parametrize("passes", [1, 3])
def test_parts_that_are_sent_down_the_belt_again_count_once(passes):
    def filmed(world):
        labels = np.arange(world.classes).repeat(12)
        x = np.tile(world.photos(labels), (passes, 1))
        return world.items(x + 0.1 * world.noise(len(x)), np.tile(labels, passes))

    assert (world := World(4)).fit(filmed(world)).calibration.photos == 48
    assert mean_passing(filmed) > 0.92
