"""Finding the things that pass a camera, with no encoder."""

import numpy as np
import pytest

from fobor.inputs.video.files import item_finder, read_items
from fobor.inputs.video.frames import Frame
from tests.helpers import shared
from tests.inputs.video.scenes import Thing, film, write_film

THREE = [Thing(-0.3), Thing(-0.75, 0.3), Thing(-1.5, 0.7, look=(30, 30, 130))]


def found(things, seconds, rate=15, **options):
    finder, items = item_finder(32), []
    for number, pixels in enumerate(film(things, seconds, rate, **options)):
        items += finder.see(Frame("", number, number / rate, pixels, None, lambda _, pixels=pixels: pixels))
    return items + finder.end()


def pole(frame, _):
    frame[:, 150:160] = 160
    return frame


def flicker(frame, now):
    frame[5:25, 100 + round(3 * np.sin(9 * now)) : 130] = 130 + 100 * np.sin(23 * now)
    return frame


def bumped(frame, now):
    """The camera looks at a striped floor, and is knocked aside."""
    stripes = np.roll(np.arange(256) // 16 % 2 * 40, 6 * (now > 1.5))[:, None]
    return np.where(frame[..., :1] < 120, frame + stripes, frame)


SCENES = {
    "three in a row": (3, THREE, 4, {}),
    "nothing": (0, [], 3, {}),
    "five frames a second": (3, THREE, 4, {"rate": 5}),
    "sixty frames a second": (3, THREE, 4, {"rate": 60}),
    "a fast belt": (3, [thing._replace(speed=4) for thing in THREE], 1.5, {}),
    "a slow belt": (1, [Thing(-0.2, speed=0.04)], 45, {"rate": 5}),
    "an upright frame": (3, THREE, 4, {"width": 82}),
    "heavy noise": (3, THREE, 4, {"noise": 8}),
    "drifting exposure": (3, THREE, 4, {"light": lambda now: 1 + 0.3 * np.sin(2 * now)}),
    "a light that is switched": (3, THREE, 4, {"light": lambda now: 0.6 if now > 1.3 else 1}),
    "a film that fades in": (3, THREE, 5, {"light": lambda now: min(now, 1), "clock": lambda now: now - 1}),
    "a night with the lights off": (2, [Thing(-0.3), Thing(-4.5)], 7, {"light": lambda now: 0 if 2.5 < now < 4 else 1}),
    "many small things": (
        48,
        [Thing(-0.1 - n // 6 * 0.2, 0.1 + n % 6 * 0.16, 0.5, (0.08, 0.08)) for n in range(48)],
        7,
        {},
    ),
    "a long stop": (3, THREE, 44, {"rate": 5, "clock": lambda now: min(now, 1.5) + max(0, now - 41.5)}),
    "a belt that backs up": (
        1,
        THREE[:1],
        5,
        {"clock": lambda now: np.interp(now, [0, 1.5, 2.3, 5], [0, 1.5, 0.7, 3])},
    ),
    "one in the first frame": (2, [Thing(0.5), Thing(-0.6)], 3, {}),
    "one that waits in the first frame": (2, [Thing(0.5), Thing(-0.6)], 6, {"clock": lambda now: max(0, now - 3)}),
    "one still in view at the end": (1, THREE[:1], 1, {}),
    "side by side": (2, [Thing(-0.3, 0.3), Thing(-0.3, 0.66)], 3, {}),
    "touching all the way": (3, [Thing(-0.3 - 0.29 * at, is_round=True) for at in range(3)], 3.5, {}),
    "one catches up": (2, [Thing(-0.2, speed=0.5), Thing(-1.4, 0.55, 1.2, look=(40, 160, 40))], 5, {}),
    "two cross": (2, [Thing(-0.2, size=(0.12, 0.4)), Thing(2, 0.55, -1, (0.12, 0.4), (20, 20, 20))], 3, {}),
    "nearly the belt's colour": (2, [Thing(-0.3, look=(90, 95, 100)), Thing(-0.9, look=(82, 72, 68))], 3.5, {}),
    "in two pieces": (1, [Thing(-0.3), Thing(-0.3, 0.7, size=(0.1, 0.05))], 3, {}),
    "larger than the view": (1, [Thing(-1.2, speed=1.5, size=(2.2, 0.6))], 3.5, {}),
    "small and far": (1, [Thing(-0.1, speed=0.4, size=(0.05, 0.12))], 5, {}),
    "a passing shadow": (1, [Thing(-0.5, size=(1, 0.9), look=0.5), Thing(-1.5)], 4, {}),
    "two in one shadow": (2, [Thing(-0.6, size=(1.2, 0.9), look=0.5), Thing(-0.3), Thing(-0.9)], 3.5, {}),
    "a seam": (0, [Thing(-0.1, size=(0.012, 1), look=(180, 180, 180))], 2.5, {}),
    "behind a pole": (3, THREE, 4, {"after": pole}),
    "beside a flickering screen": (1, THREE[:1], 5, {"after": flicker}),
    "after the camera is knocked": (2, [Thing(-8), Thing(-9)], 11, {"after": bumped}),
}


@pytest.mark.parametrize("name", SCENES)
def test_each_thing_is_one_item(name):
    count, things, seconds, options = SCENES[name]
    assert [item.number for item in found(things, seconds, **options)] == list(range(1, count + 1))


def test_an_item_is_decided_while_in_view_from_tight_crops_of_the_whole_of_it():
    (item,) = found(THREE[:1], 3)
    enters, middle, leaves = 0.15, 0.3 + 8 / 9, 0.45 + 16 / 9
    assert (item.first_seen, item.seconds) == pytest.approx((enters, middle), abs=0.1)
    assert item.last_seen < (middle + leaves) / 2
    assert item.box == pytest.approx((0.416, 0.35, 0.584, 0.65), abs=0.03)
    assert [np.allclose(view.mean((0, 1)), THREE[0].look, atol=12) for view in item.views] == [True] * 3


def test_an_item_that_stops_in_view_is_decided_without_waiting_for_the_belt():
    (item,) = found(THREE[:1], 6, clock=lambda now: min(now, 0.8))
    assert item.last_seen < 2.1


def test_crops_come_from_the_full_frame_and_not_the_small_one(tmp_path):
    (item,) = read_items(str(write_film(tmp_path / "a.mp4", THREE[:1], 1.6, height=576, width=1024)), 224)
    assert item.views[0].shape[:2] == pytest.approx((173, 173), abs=10)
    assert [len(view) / len(item.views[0]) for view in item.views] == pytest.approx([1, 0.88, 0.76], abs=0.04)


@pytest.mark.parametrize(("name", "count"), [("fruit", 4), ("bolt", 1)])
def test_real_clips(name, count):
    assert len(list(read_items(str(shared("data", "videos", f"{name}.mp4")), 224))) == count
