"""What a video source gives, and how a decoded frame becomes the picture that a player shows."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from fobor.errors import check
from fobor.inputs.photos.boxes import Box, crop, side_for
from fobor.inputs.photos.colour import HLG, PQ, hlg_light, pq_light
from fobor.inputs.photos.decode import DRAFT_HEADROOM, MAX_PIXELS
from fobor.inputs.photos.worker import Failure
from fobor.inputs.video.sources import import_av

if TYPE_CHECKING:
    from av import VideoFrame
    from av.rational import AVRational

# An item is judged by a view for each of these shares, which are trimmed from every side of its box. The closer views
# hold less of the belt, whose rim around the item shifts from frame to frame.
TRIMS = (0, 0.06, 0.12)
# In HDR video, light above this share of paper white is compressed.
KNEE = 0.75
BT2020_LUMINANCE = np.array([[0.2627], [0.678], [0.0593]], "f4")
BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], "f4")


class Frame(NamedTuple):
    """A decoded frame. `number` and `seconds` count from its source's start. `time` is a camera frame's, in UTC.

    `enlarged` gives the picture again for another side.
    """

    path: str
    number: int
    seconds: float
    pixels: np.ndarray
    time: str | None
    enlarged: Callable[[float], np.ndarray]

    @classmethod
    def of(
        cls,
        path: str,
        number: int,
        seconds: float,
        time: str | None,
        raw: VideoFrame,
        aspect: AVRational | None,
        side: float,
    ) -> Frame:
        return cls(path, number, round(seconds, 3), picture(raw, aspect, side), time, partial(picture, raw, aspect))

    def crops(self, boxes: Sequence[Box], side: float) -> list[np.ndarray | Failure]:
        image = Image.fromarray(self.enlarged(side_for(boxes, side)))
        return [crop(image, box, side) for box in boxes]


class Item(NamedTuple):
    """A thing that has passed the camera, with its `number` from 1, and crops of it as `views`, the best first.

    `frame`, `seconds`, `time` and `box` are the best view's. It was in view from `first_seen` until it was decided, at
    `last_seen`.
    """

    path: str
    number: int
    frame: int
    seconds: float
    time: str | None
    first_seen: float
    last_seen: float
    box: Box
    views: list[np.ndarray]


class Gap(NamedTuple):
    """Frames are missing or damaged from `seconds` on, and `message` says why."""

    path: str
    seconds: float
    message: str
    time: str | None = None


def starts_period(seconds: float, before: float, every: float | None) -> bool:
    """Whether a frame is the first in its period of `every` seconds. The first of all frames has a negative `before`.

    Times are allowed the millisecond that containers round them by.
    """
    return not every or before < 0 or math.floor((seconds + 1e-3) / every) > math.floor((before + 1e-3) / every)


def picture(frame: VideoFrame, aspect: AVRational | None, side: float) -> np.ndarray:
    """Upright RGB, from pixels of this `aspect`. Like a large JPEG, it is reduced to a little over `side`."""
    check(frame.width * frame.height <= MAX_PIXELS, f"its frames are over {MAX_PIXELS // 10**6} megapixels")
    width, height = frame.width * float(aspect or 1), frame.height
    scale = min(1, DRAFT_HEADROOM * side / min(width, height))
    size, is_hdr = (max(1, round(width * scale)), max(1, round(height * scale))), frame.color_trc in (PQ, HLG)
    pixels = frame.reformat(*size, "rgb48le" if is_hdr else "rgb24", interpolation="AREA", threads=1).to_ndarray()
    return _upright(_tone_mapped(pixels / np.float32(65535), frame.color_trc) if is_hdr else pixels, frame)


def _upright(pixels: np.ndarray, frame: VideoFrame) -> np.ndarray:
    """Turn or mirror as the display matrix says. It sends the point (x, y) to (ax + cy, bx + dy)."""
    # frame.side_data would tie the frame into a reference cycle, which keeps it in memory until the next collection.
    matrix = import_av().sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _tone_mapped(signal: np.ndarray, curve: int) -> np.ndarray:
    """HDR values from 0 to 1 as ordinary 8-bit ones."""
    light = pq_light(signal) if curve == PQ else hlg_light(signal, BT2020_LUMINANCE)
    light = np.maximum(light @ BT2020_TO_BT709.T, 0)
    light = np.where(light < KNEE, light, KNEE + (1 - KNEE) * np.tanh((light - KNEE) / (1 - KNEE)))
    return np.asarray(255 * light ** (1 / 2.4) + 0.5, np.uint8)


def cause_in(error: Exception) -> str:
    """FFmpeg's words alone. Its errors also hold the address, and so the password."""
    return str(getattr(error, "strerror", None) or (type(error).__name__ if hasattr(error, "filename") else error))
