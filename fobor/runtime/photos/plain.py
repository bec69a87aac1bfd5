"""Which photos a GPU may decode: those for which the loader would do no more than decode and resize."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from fobor.runtime.photos.decode import DRAFT_HEADROOM, Source
from fobor.runtime.photos.preprocessing import WHOLE_FRAME, Preprocessing

# These two bound the memory of a batch.
MAX_BYTES = 2**20
MAX_ASPECT = 3
MID_GREY = 128
END_OF_IMAGE = b"\xff\xd9"


class PlainJpeg(NamedTuple):
    data: bytes
    width: int
    height: int


def load_unless_plain(preprocessing: Preprocessing, source: Source) -> np.ndarray | PlainJpeg:
    """A worker's job: a plain JPEG as it is, and the framed pixels of any other photo."""
    with suppress(Exception):  # `load` meets the same fault, and words it
        if isinstance(source, str) and os.path.isfile(source) and os.path.getsize(source) <= MAX_BYTES:
            data = Path(source).read_bytes()
            with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
                jpeg = PlainJpeg(data, *image.size)
                if data.endswith(END_OF_IMAGE) and _is_plain(image, preprocessing) and _fills_its_frame(image):
                    return jpeg
    return preprocessing.load(source)


def _fills_its_frame(image: Image.Image) -> bool:
    """Where the data ends early, libjpeg gives mid grey, but the hardware leaves the pixels of an earlier photo."""
    image.draft("L", (1, 1))
    return image.getpixel((image.width - 1, image.height - 1)) != MID_GREY


def _is_plain(image: Image.Image, preprocessing: Preprocessing) -> bool:
    short, long = sorted(image.size)
    return (
        preprocessing.region == WHOLE_FRAME
        and (image.format, image.mode) == ("JPEG", "RGB")
        and "jfif" in image.info  # which settles that its colours are YCbCr
        and not {"progressive", "icc_profile", "adobe"} & set(image.info)
        and JpegImagePlugin.get_sampling(image) >= 0
        and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        and preprocessing.size / 2
        <= short
        < 2 * (DRAFT_HEADROOM * preprocessing.resize - 1)  # a larger one is decoded reduced
        and long <= MAX_ASPECT * short
    )
