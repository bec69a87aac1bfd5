"""What decode workers make of a photo for training and for reports."""

import hashlib
import io
import math
import random
import zlib

import numpy as np
from PIL import Image

from fobor.inputs.photos.decode import Source
from fobor.inputs.photos.preprocessing import FILTERS, Preprocessing, resized

ASPECT_LIMIT = 4 / 3


def keyed_pixels(preprocessing: Preprocessing, source: Source) -> tuple[str, np.ndarray]:
    """A name for the framed pixels, and those pixels."""
    pixels = preprocessing.load(source)
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:32], pixels


def reduced_copy(preprocessing: Preprocessing, source: Source) -> tuple[str, bytes]:
    """That name, and the pixels as a PNG file."""
    (key, pixels), png = keyed_pixels(preprocessing, source), io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG", compress_level=1)
    return key, png.getvalue()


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
        resized(image, (preprocessing.size, preprocessing.size), FILTERS[preprocessing.interpolation], box)
    )
    return pixels[:, ::-1].copy() if draw.random() < 0.5 else pixels
