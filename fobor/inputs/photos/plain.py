"""Which photos a GPU may decode, and how it must cut each to give the pixels that the workers would."""

import io
import os
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile, get_sampling

from fobor.inputs.photos.decode import Source, draft, orientation
from fobor.inputs.photos.preprocessing import Preprocessing

# These two bound the memory of one photo. They leave room for a 61-megapixel camera.
MAX_BYTES = 64 * 2**20
MAX_PIXELS = 64 * 10**6
# A JPEG of up to this size travels with its description. Reading it again would cost the main process more, since
# each system call makes its thread wait for the interpreter's lock.
CARRIED_BYTES = 2**17
MID_GREY = 128
MOST_REDUCTION = 8
START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"


class Geometry(NamedTuple):
    """The steps from the stored picture to the square, in order. The fields are those of `Plan` in resize.cu."""

    width: int
    height: int
    reduction: int  # squares of this side are averaged, as libjpeg does for a large photo
    orientation: int  # EXIF's, from 1 to 8
    left: int  # the region, within the reduced and upright picture
    top: int
    across: int
    down: int
    scaled_across: int  # the region's size once resized
    scaled_down: int
    start_x: int  # where the square starts within that
    start_y: int


class PlainJpeg(NamedTuple):
    """A JPEG that a GPU may decode, whose first picture ends after `length` bytes.

    Thousands may be waiting, so a large file is read again when its turn comes. `stamp` tells whether it is the same.
    """

    source: str | bytes
    length: int
    stamp: tuple[int, int] | None
    geometry: Geometry
    profile: bytes | None

    def read(self) -> bytes | None:
        """None if the file has changed or gone."""
        with suppress(OSError):
            data, stamp = _read(self.source, self.length)
            if stamp == self.stamp:
                return data
        return None


def load_unless_plain(preprocessing: Preprocessing, find_gaps: bool, source: Source) -> np.ndarray | PlainJpeg:
    """A worker's job: the description of a plain JPEG, and the pixels of any other photo.

    With `find_gaps`, a JPEG whose data ends before its picture does is not plain. That costs a pass over the data.
    """
    with suppress(Exception):  # `load` meets the same fault, and words it
        if isinstance(source, bytes) or (isinstance(source, str) and os.path.isfile(source)):
            jpeg = describe(preprocessing, source, find_gaps)
            if jpeg:
                return jpeg
    return preprocessing.load(source)


def describe(preprocessing: Preprocessing, source: str | bytes, find_gaps: bool) -> PlainJpeg | None:
    if _read(source, 2)[0] != START_OF_IMAGE:
        return None
    data, stamp = _read(source, MAX_BYTES)
    with JpegImageFile(file := io.BytesIO(data)) as image:
        # Pillow has read up to the pixels. Phones put previews, gain maps and video after those.
        end, profile = data.find(END_OF_IMAGE, file.tell()), image.info.get("icc_profile")
        if end < 0 or image.width * image.height > MAX_PIXELS or not _has_usual_colours(image):
            return None
        geometry = _geometry(preprocessing, image)
    # Enlarging would magnify the decoders' differences, and so small a photo costs the workers little.
    if 2 * min(geometry.across, geometry.down) < preprocessing.size:
        return None
    # At the greatest reduction, looking for a gap is nearly all of a worker's decoding, so a GPU saves nothing.
    if find_gaps and (geometry.reduction == MOST_REDUCTION or _has_gap(data)):
        return None
    if len(data) <= CARRIED_BYTES:
        source, stamp = data, None
    return PlainJpeg(source, end + len(END_OF_IMAGE), stamp, geometry, profile or None)


def _read(source: str | bytes, length: int) -> tuple[bytes, tuple[int, int] | None]:
    if isinstance(source, bytes):
        return source[:length], None
    with open(source, "rb") as file:
        data = file.read(min(length, os.fstat(file.fileno()).st_size))
        status = os.fstat(file.fileno())
    return data, (status.st_size, status.st_mtime_ns)


def _has_usual_colours(image: JpegImageFile) -> bool:
    """Grey, or YCbCr that every decoder takes for that. A camera's file has no JFIF marker to say so."""
    if image.mode == "L":
        return not image.info.get("icc_profile")
    return (
        [layer[0] for layer in image.layer] == [1, 2, 3]
        and image.info.get("adobe_transform", 1) == 1
        and get_sampling(image) >= 0
    )


def _geometry(preprocessing: Preprocessing, image: JpegImageFile) -> Geometry:
    width, height = image.size
    reduction, turn = draft(image, preprocessing.least_side()), orientation(image)
    left, top, right, bottom = preprocessing.region_box((image.height, image.width) if turn > 4 else image.size)
    scaled, starts = preprocessing.placement((right - left, bottom - top))
    return Geometry(width, height, reduction, turn, left, top, right - left, bottom - top, *scaled, *starts)


def _has_gap(data: bytes) -> bool:
    """Where the data ends early libjpeg gives mid grey, but an H100's decoder left the pixels of an earlier photo."""
    with JpegImageFile(io.BytesIO(data)) as image:
        image.draft("L", (1, 1))
        return image.getpixel((image.width - 1, image.height - 1)) == MID_GREY
