"""Where the scout's bar is set, on made-up features. The scout sees the large encoder's features through noise."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from fobor.calib.fit import scores_of
from fobor.calib.support import Role
from fobor.head.spec import UNKNOWN
from fobor.head.tensors import EarlyExit
from fobor.inputs.datasets.crops import item_of
from tests.calib.worlds import World


class ScoutedWorld(World):
    def __init__(self, classes, blur, **options):
        super().__init__(classes, **options)
        self.blur = blur

    def support(self, *arguments, **options):
        rows = super().support(*arguments, **options)
        noise = self.blur * self.noise(len(rows))[rows.originals].astype(np.float32)
        return replace(rows, spaces=rows.spaces | {"scout_global": rows.spaces["global"] + noise})

    def both_scores(self, fitted, x):
        """With the early exit and without it."""
        rows = self.support(x, 0, Role.SITE)
        return (scores_of(head, rows) for head in (fitted.head, replace(fitted.head, exit=EarlyExit())))

    def leaving(self, fitted, x):
        served, whole = self.both_scores(fitted, x)
        return np.mean(served.values != whole.values)


@pytest.mark.parametrize("seed", range(3))
def test_most_known_photos_leave_and_the_promise_holds(seed):
    world = ScoutedWorld(8, blur=0.2, seed=seed)
    fitted = world.fit(world.training(16))
    assert 0.6 < world.leaving(fitted, world.new_known()) < 0.97
    assert world.passing(fitted, world.new_known()) > 0.9
    assert world.leaving(fitted, world.photos(8 + np.arange(400) % 8)) == 0


def test_an_items_views_each_leave_or_stay_by_themselves():
    world, labels = ScoutedWorld(8, blur=0.2), np.arange(8).repeat(16)
    fitted = world.fit(world.items(world.photos(labels), labels))
    views_that_left = Counter(map(item_of, fitted.support.names[fitted.known & fitted.left]))
    assert {2, 3} <= set(views_that_left.values())


def test_a_scout_too_weak_to_save_time_is_left_out():
    world = ScoutedWorld(8, blur=2.5)
    fitted = world.fit(world.training(16))
    assert (fitted.head.exits_early, fitted.head.scout_terms, "scout_global" in fitted.head.spaces) == (
        False,
        (),
        False,
    )
    assert world.passing(fitted, world.new_known()) > 0.9


def test_a_photo_that_leaves_scores_about_as_the_whole_head_would():
    world = ScoutedWorld(8, blur=0.2)
    served, whole = world.both_scores(world.fit(world.training(16)), world.new_known())
    differences = (served.values - whole.values)[served.values != whole.values] / whole.values.std()
    assert abs(differences.mean()) < 0.15
    assert differences.std() < 0.6


def test_unknowns_that_the_scout_takes_for_a_class_raise_its_bar():
    """They differ from the first class only in what the large encoder sees."""
    world = ScoutedWorld(8, blur=0.2)
    training, lookalikes = world.training(16), world.support(world.photos([8] * 24), UNKNOWN, Role.UNKNOWN)
    lookalikes.spaces["scout_global"] += (world.centres[0] - world.centres[8]).astype(np.float32)
    before, after = world.fit(training), world.fit(training + lookalikes)
    assert np.mean(scores_of(before.head, lookalikes).values > before.calibration.threshold) > 0.5
    assert after.calibration.unknown_passed == 0


@pytest.mark.parametrize(("classes", "shots"), [(1, 32), (4, 4), (24, 1)])
def test_nothing_leaves_with_too_little_to_set_the_bar_by(classes, shots):
    world = ScoutedWorld(classes, blur=0.2)
    assert not world.fit(world.training(shots)).head.exits_early
