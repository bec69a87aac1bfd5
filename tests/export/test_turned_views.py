import numpy as np
import pytest

from fobor.calib.support import TURNS, Entry, Support
from fobor.export.turned_views import useful_turns
from tests.calib.worlds import World


@pytest.mark.parametrize(
    ("shots", "harmless", "expected"),
    [(12, TURNS, TURNS), (12, TURNS[:2], TURNS[:2]), (12, TURNS[2:], ()), (1, TURNS, ()), (120, TURNS, ())],
    ids=["cells", "left and right matter", "upright things", "one photo a class", "no room"],
)
def test_a_turn_is_used_if_it_leaves_photos_like_their_class(shots, harmless, expected):
    world = World(2)
    support = world.training(shots)
    plain = support[support.views == 0]
    sample = [Entry(key, key, label) for key, label in zip(plain.keys, plain.labels, strict=True)]

    def encode(entries):
        """A harmless turn takes a photo to the other side of its class's centre, and any other turn further off."""
        view, x = entries[0].view, plain.spaces["global"]
        if view:
            x = 2 * world.centres[plain.labels] - x + (view not in harmless) * 0.5 * world.noise(1)
        return Support.of(entries, {"global": x.astype(np.float32)}, {})

    assert useful_turns(support, sample, encode) == expected


def test_the_other_views_of_an_item_are_not_its_neighbours():
    world = World(2)
    support = world.items(world.photos(labels := np.arange(2).repeat(8)), labels)
    plain = support[support.views == 0]

    def encode(entries):
        x = plain.spaces["global"]
        return Support.of(entries, {"global": 2 * world.centres[plain.labels] - x if entries[0].view else x}, {})

    assert useful_turns(support, [*map(Entry, plain.keys, plain.names, plain.labels, strict=True)], encode) == TURNS
