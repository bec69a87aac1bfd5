"""The threshold on the kinds of training folder that real sites have."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster import hierarchy

from fobor.calib import support as supports
from fobor.calib.calibration import Goal
from fobor.calib.copies import _cluster, find_copies, pairwise_distances
from fobor.calib.cross_fitting import Splitter
from fobor.calib.support import Role, Support
from fobor.head.spec import UNKNOWN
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
        (lambda world: copied(world, 3, 8, 0.02), {}),
    ],
    ids=["plain", "one class", "a fixed camera", "40 under it", "mirrored and turned copies", "three long bursts"],
)
def test_about_95_percent_of_new_known_photos_pass(make, options):
    assert 0.91 < mean_passing(make, **options) < 0.995


def test_two_fixed_cameras_are_not_two_pictures():
    world = World(1, spread=0.1)
    fitted = world.fit(world.support(world.photos(np.repeat([0, 1], 8)), 0))
    assert fitted.calibration.photos >= 14
    assert world.passing(fitted, world.photos(np.full(200, 5))) == 0


def test_one_long_burst_counts_once():
    world = World(1)
    x = world.photos(np.zeros(6, int))[[0] * 20 + [1, 2, 3, 4, 5]] + 0.02 * world.noise(25)
    assert np.bincount(find_copies(x, np.zeros(25), 0.3)).max() == 20
    assert len(world.fit(world.support(x, 0)).calibration.scores) == 3 + 5


@given(st.integers(0, 1000), st.integers(2, 30))
def test_clusters_are_average_linkage_and_ignore_the_order_of_the_rows(seed, count):
    random = np.random.default_rng(seed)
    x, order = random.normal(size=(count, 3)), random.permutation(count)

    def together(groups):
        return groups[:, None] == groups

    expected = hierarchy.fcluster(hierarchy.linkage(x, "average"), 1.5, "distance")
    np.testing.assert_array_equal(together(_cluster(pairwise_distances(x), 1.5)), together(expected))
    labels = np.zeros(count)
    np.testing.assert_array_equal(together(find_copies(x, labels)[order]), together(find_copies(x[order], labels)))


def test_a_held_out_score_owes_nothing_to_its_photos_views_or_copies():
    world = World(3)
    support = copied(world, 5, 2, 0.1).ordered()
    splitter, head = Splitter(support), world.fit(support).head
    everything = np.ones(len(support), bool)
    rows, before = splitter.held_out_terms(head, everything)
    assert sorted(rows) == np.flatnonzero(support.views == 0).tolist()
    # Rows 0 to 3 are one photo, its copy and their views. All but the first are replaced by nonsense.
    assert len(set(splitter.groups[:4])) == 1
    for x in support.spaces.values():
        x[1:4] = world.noise(3)
    _, after = splitter.held_out_terms(head, everything)
    np.testing.assert_array_equal(after[0], before[0])
    assert not np.allclose(after[2:], before[2:])


@pytest.mark.parametrize("classes", [1, 5])
def test_two_bad_photos_are_named_and_do_not_move_the_threshold(classes):
    world = World(classes)
    clean = world.training(16 if classes == 1 else 8)
    bad = world.support(world.photos(np.array([classes, classes + 1])), [0, classes - 1])
    before, after = world.fit(clean), world.fit(clean + bad)
    assert (before.suspects, after.suspects) == ([], sorted(set(bad.names)))
    new = world.new_known()
    assert world.passing(after, new) == pytest.approx(world.passing(before, new), abs=0.03)
    assert world.passing(world.fit(clean + bad, keep_suspects=True), new) > world.passing(after, new)


def test_honest_photos_are_seldom_suspects():
    worlds = [World(4, seed=seed) for seed in range(10)]
    assert sum(len(world.fit(world.training(12)).suspects) for world in worlds) <= 0.01 * 10 * 48


def test_synthetic_pictures_never_pass_unless_a_class_looks_like_them():
    world = World(2)
    known, blank = world.training(16), world.centres[:1] + 0.75 * world.noise(1)
    tried = world.support(blank, UNKNOWN, Role.SYNTHETIC_TEST)
    assert world.passing(world.fit(known, Goal(0.9999)), blank) == 1
    fitted = world.fit(known + tried, Goal(0.9999))
    assert (world.passing(fitted, blank), fitted.passing) == (0, [])

    empty_belt = world.support(world.centres[:1], UNKNOWN, Role.SYNTHETIC)
    fitted = world.fit(known + empty_belt)
    assert (world.passing(fitted, world.centres[:1]), fitted.passing) == (1, [])
    assert world.passing(fitted, world.new_known()) > 0.88


def test_validation_photos_set_the_threshold_unless_they_repeat_training_ones():
    world = World(1, spread=0.06)
    known = world.training(40)
    copies = known.spaces["layers"][:6:2] + 0.005 * world.noise(3)
    val = world.support(np.r_[copies, world.new_known(30)], 0, Role.VALIDATION)
    fitted = world.fit(known + val)
    assert (fitted.calibration.source, fitted.calibration.photos) == ("val", 30)
    assert fitted.repeats == val.names[:3].tolist()


def test_a_support_set_is_stored_whole_and_stays_within_its_limits(tmp_path, monkeypatch):
    world = World(2)
    support = world.training(12) + world.support(world.photos(np.zeros(30, int)), 0, lesson=1)
    (tmp_path / "support").write_bytes(replace(support, names=np.array(["é\n,"] * len(support), object)).to_bytes())
    loaded = Support.load(tmp_path / "support")
    np.testing.assert_allclose(loaded.spaces["layers"], support.spaces["layers"], atol=1e-3)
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
