"""Boxes within a photo. Each is cut out, and is then a photo like any other."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from fobor.errors import FoborError, check
from fobor.inputs.photos.decode import DRAFT_HEADROOM, MAX_PIXELS, Source, decode
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing, resized
from fobor.inputs.photos.worker import Failure

# Left, top, right and bottom, in the upright photo. They are shares of it, or else pixels.
Box = tuple[float, float, float, float]

# A detector's box in shares may overshoot the photo's edge, and no box in pixels is this small.
LARGEST_SHARE = 1.5


def as_box(values: Any) -> Box:
    """From four numbers, or from text that has commas between them."""
    try:
        left, top, right, bottom = map(float, values.split(",") if isinstance(values, str) else values)
    except TypeError, ValueError, OverflowError:
        raise FoborError(f"{str(values)[:80]} is no box. Give LEFT,TOP,RIGHT,BOTTOM, such as 0.25,0,0.75,1.") from None
    check(
        -math.inf < left < right < math.inf and -math.inf < top < bottom < math.inf,
        f"the box {left:g},{top:g},{right:g},{bottom:g} is empty. Give LEFT,TOP,RIGHT,BOTTOM, and not its size.",
    )
    return left, top, right, bottom


def in_shares(box: Box) -> bool:
    return max(box) <= LARGEST_SHARE


def side_for(boxes: Iterable[Box], side: float) -> float:
    """The pixels that a photo needs on its short edge for each box to have `side`. A box in pixels needs them all."""
    shares = [min(box[2] - box[0], box[3] - box[1]) if in_shares(box) else 0 for box in boxes]
    return side / max(min(shares, default=1), side / MAX_PIXELS)


def crop(image: Image.Image, box: Box, side: float) -> np.ndarray | Failure:
    """The part of the box that is in the picture. Like a large JPEG, it is reduced to a little over `side`."""
    size = np.tile(image.size, 2)
    left, top, right, bottom = np.clip(np.multiply(box, size if in_shares(box) else 1), 0, size).round().tolist()
    if left >= right or top >= bottom:
        return Failure("the box holds no pixel of the photo")
    part = image.crop((left, top, right, bottom))
    if (scale := DRAFT_HEADROOM * side / min(part.size)) < 1:
        part = resized(part, (round(scale * part.width), round(scale * part.height)), Image.Resampling.BICUBIC)
    return np.asarray(part)


def cut_out(
    photo: Source, boxes: Sequence[Box], preprocessing: Preprocessing, pool: DecodePool
) -> list[np.ndarray | Failure]:
    """A crop for each box. The photo is decoded once for them all."""
    parts = next(pool.map(partial(_crops, preprocessing, boxes), [photo]))
    return [parts] * len(boxes) if isinstance(parts, Failure) else parts


def _crops(preprocessing: Preprocessing, boxes: Sequence[Box], source: Source) -> list[np.ndarray | Failure]:
    side = preprocessing.least_side()
    image = decode(source, side_for(boxes, side), preprocessing.levels)
    return [crop(image, box, side) for box in boxes]
