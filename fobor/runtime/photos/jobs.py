"""What decode workers make of a photo for training and for reports."""

import hashlib
import io
import math
import random
import zlib
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fobor.runtime.photos.decode import Source
from fobor.runtime.photos.preprocessing import FILTERS, Preprocessing

THUMBNAIL_SIDE = 24
PREVIEW_SIDE = 128
ASPECT_LIMIT = 4 / 3


@dataclass(frozen=True)
class ReducedCopy:
    """The framed pixels without loss, a name for them, and a grey thumbnail to find near copies by."""

    key: str
    png: bytes
    thumbnail: np.ndarray


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).convert("L").resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX))


def reduced_copy(preprocessing: Preprocessing, source: Source) -> ReducedCopy:
    pixels, png = preprocessing.load(source), io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG", compress_level=1)
    return ReducedCopy(hashlib.sha256(pixels.tobytes()).hexdigest()[:32], png.getvalue(), thumbnail(pixels))


def random_crop(preprocessing: Preprocessing, smallest: float, seed: str, source: Source) -> np.ndarray:
    """CoOp's augmentation: a crop of at least the share `smallest` of the photo, flipped half the time.

    The draw depends on the seed and the picture alone, so a view can be cached whatever else is in the folder.
    """
    image = preprocessing.picture(source, zoom=smallest**-0.5)
    draw = random.Random(f"{seed} {zlib.crc32(image.resize((8, 8), Image.Resampling.NEAREST).tobytes())}")
    width = height = float(min(image.size))
    for _ in range(10):
        area, aspect = image.width * image.height * draw.uniform(smallest, 1), ASPECT_LIMIT ** draw.uniform(-1, 1)
        if math.sqrt(area * aspect) <= image.width and math.sqrt(area / aspect) <= image.height:
            width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
            break
    x, y = draw.uniform(0, image.width - width), draw.uniform(0, image.height - height)
    box = (x, y, min(x + width, image.width), min(y + height, image.height))
    pixels = np.asarray(
        image.resize((preprocessing.size, preprocessing.size), FILTERS[preprocessing.interpolation], box)
    )
    return pixels[:, ::-1].copy() if draw.random() < 0.5 else pixels


def preview(preprocessing: Preprocessing, source: Source) -> bytes:
    """A small JPEG of what the detector sees."""
    jpeg = io.BytesIO()
    Image.fromarray(preprocessing.load(source)).resize((PREVIEW_SIDE,) * 2, Image.Resampling.LANCZOS).save(
        jpeg, "JPEG", quality=80
    )
    return jpeg.getvalue()
