"""Drawn scenes in which things pass a fixed camera. Places and sizes are shares of the frame's height."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from tests.helpers import photo

av, cv2 = pytest.importorskip("av"), pytest.importorskip("cv2")
BELT = (70, 75, 80)


class Thing(NamedTuple):
    """It goes from `x` at `speed` a second. `look` is a colour or a picture, or a gain for a soft shadow."""

    x: float
    y: float = 0.5
    speed: float = 1.0
    size: tuple[float, float] = (0.3, 0.3)
    look: object = (200, 160, 60)
    is_round: bool = False


def parts(labels, numbers):
    """Generated photos of those classes, one behind the other."""
    pairs = enumerate(zip(labels, numbers, strict=True))
    return [Thing(-0.3 - 0.6 * at, speed=2, size=(0.45, 0.45), look=photo(*pair)) for at, pair in pairs]


def film(things, seconds, rate=15, height=144, width=256, clock=float, light=lambda _: 1, noise=2, after=None):
    """The frames. `clock` gives the time that the belt has run for, and `after` may change each frame at its time."""
    rng = np.random.default_rng(0)
    marks = cv2.resize(rng.normal(0, 4, (height // 4, width // 4)).astype("f4"), (2 * width, height))
    grains = rng.normal(0, noise, (7, height, width, 3)).astype("f4")
    for number in range(round(seconds * rate)):
        run = clock(now := number / rate)
        frame = np.roll(marks, round(run * height), 1)[:, :width, None] + np.float32(BELT)
        for thing in things:
            _draw(frame, thing, thing.x + thing.speed * run)
        frame = after(frame, now) if after else frame
        yield (frame * np.float32(light(now)) + grains[number % 7]).clip(0, 255).astype(np.uint8)


def _draw(frame, thing, x):
    height, width = frame.shape[:2]
    across, down = (round(side * height) for side in thing.size)
    left, top = round(x * height - across / 2), round(thing.y * height - down / 2)
    if not -across < left < width:
        return
    radius = np.hypot(*np.meshgrid(np.linspace(-1, 1, across), np.linspace(-1, 1, down)))[..., None]
    seen = np.s_[:, max(0, -left) : width - left]
    place = frame[top : top + down, max(0, left) : left + across]
    if isinstance(thing.look, float):
        place *= 1 - (1 - thing.look) * (1 - radius[seen]).clip(0)
        return
    look = thing.look.resize((across, down)) if isinstance(thing.look, Image.Image) else thing.look
    look = np.broadcast_to(np.asarray(look), (down, across, 3))
    place[:] = np.where(radius[seen] <= (1.02 if thing.is_round else 2), look[seen], place)


def write_film(path, things, seconds, rate=15, height=144, width=256, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "libx264", Fraction(rate), {"crf": "12", "preset": "ultrafast"}, width=width, height=height
        )
        for pixels in film(things, seconds, rate, height, width, **options):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path
