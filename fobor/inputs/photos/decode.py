"""Any photo, as the upright sRGB picture that a viewer shows."""

import io
import os
import re
import stat
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import filetype
import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from fobor.errors import FoborError, check
from fobor.inputs.photos import repair
from fobor.inputs.photos.colour import to_srgb
from fobor.inputs.photos.depth import SENSOR_WHITES, SIXTEEN_BITS, Extent, Levels, eight_bits, extent_of, is_unit_float
from fobor.inputs.photos.memory import check_memory
from fobor.inputs.photos.tiff import Tiff

type Encoded = str | os.PathLike[str] | bytes
type Source = Encoded | bytearray | IO[bytes] | Image.Image | np.ndarray | Stored

MAX_PIXELS = 250_000_000
# Pillow's other formats include EPS, which it reads by running Ghostscript.
COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM")
RARER_FORMATS = ("WEBP", "AVIF", "JPEG2000")
# A JPEG is decoded at no less than this multiple of the size wanted, which leaves the resize room to antialias.
DRAFT_HEADROOM = 1.5
# What makes a picture upright, for each EXIF orientation.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
Tag = ExifTags.Base


@dataclass(frozen=True)
class Stored:
    """Pixels as a file stores them, with what the file says about them. Those of more than 8 bits are an array."""

    pixels: Image.Image | np.ndarray
    info: dict[Any, Any] = field(default_factory=dict)
    orientation: int = 1
    white: int | None = None
    inverted: bool = False

    @classmethod
    def of(cls, image: Image.Image) -> Stored:
        white, tags = _stated_white(image), getattr(image, "tag_v2", {})
        if not image.mode.startswith(("I", "F")):
            image.load()
            return cls(image, dict(image.info), orientation(image), white)
        # Pillow inverts a TIFF whose zero is white only up to 8 bits.
        inverted = tags.get(Tag.PhotometricInterpretation) == 0
        return cls(np.asarray(image), dict(image.info), orientation(image), white, inverted)

    def white_of(self, values: np.ndarray) -> int | None:
        """The first value past white, if the file states one and these values of it bear that out."""
        return self.white if self.white and values.max() < self.white else None


def decode(source: Source, side: float, levels: Levels = SIXTEEN_BITS) -> Image.Image:
    """An RGB image. A large JPEG comes out reduced, but with at least `side` pixels on its short edge."""
    stored = _stored(source, side, levels)
    image = stored.pixels if isinstance(stored.pixels, Image.Image) else _shallow(stored.pixels, stored, levels)
    if stored.orientation in UPRIGHT:
        image = image.transpose(UPRIGHT[stored.orientation])
    return to_srgb(image, stored.info)


def extent(source: Encoded) -> Extent | None:
    """The range of a photo's values. For a photo of 8 bits it is None, and only the header is read."""
    with _open(source) as image:
        if not _is_deep(image):
            return None
    stored = _stored(source, 1, None)
    values = np.asarray(stored.pixels)
    if is_unit_float(values) or not np.isfinite(values).all():
        return None
    return extent_of(values[..., :3] if values.ndim == 3 else values, bool(stored.white_of(values)))


def draft(image: Image.Image, side: float) -> int:
    """Have a JPEG decoded at the least scale that leaves headroom over `side`. Returns the reduction: 1, 2, 4 or 8."""
    width, height = image.size
    scale = DRAFT_HEADROOM * side / min(width, height)
    drafted = image.draft(None, (max(1, int(width * scale)), max(1, int(height * scale))))
    return round(width / drafted[1][2]) if drafted else 1


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, from 1 to 8. As in a viewer, metadata that can't be read is ignored."""
    try:
        value = image.orientation if isinstance(image, Tiff) else image.getexif().get(Tag.Orientation)
        return int(value) if value in UPRIGHT else 1
    except Exception:  # Pillow raises every kind of error on damaged EXIF and XMP
        return 1


def _stored(source: Source, side: float, levels: Levels) -> Stored:
    if isinstance(source, Stored):
        return source
    if isinstance(source, np.ndarray):
        return Stored(_checked(source, levels))
    if isinstance(source, Image.Image):
        return Stored.of(source)
    if not isinstance(source, str | bytes | os.PathLike):
        raise FoborError(f"a {type(source).__name__} is not a photo. Pass a path, bytes, a PIL image or an array.")
    try:
        return _read(source, side, levels)
    except OSError, ValueError, SyntaxError, TypeError, struct.error, _NotAPhotoError:
        with suppress(Exception):  # the first error is the one to report
            return _read_repaired(source, side, levels)
        raise


def _read(source: Encoded, side: float, levels: Levels, info: dict[str, Any] | None = None) -> Stored:
    with _open(source) as image:
        image.info.update(info or {})
        if image.format == "AVIF":
            image.info["nclx_profile"] = _colour_codes(source)
        full_size = image.size
        draft(image, side)
        check_memory(image, full_size, _is_deep(image))
        white = _stated_white(image)
        if not _byte_tiles(image) or (levels == SIXTEEN_BITS and not white):  # the high bytes are then the picture
            return Stored.of(image)
        values = image.deep_planes() if isinstance(image, Tiff) else None
        if values is None:
            high, low = _byte_tiles(image)
            with _open(source) as again:
                image.tile, again.tile = high, low
                values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(again)
        return Stored(values, dict(image.info), orientation(image), white)


def _read_repaired(source: Encoded, side: float, levels: Levels) -> Stored:
    # The kind is checked before the file is read, since it could be a video of any size.
    check(filetype.guess_extension(source) in ("jpg", "png", "apng"), "only JPEG and PNG files can be repaired")
    bare, info = repair.without_metadata(source if isinstance(source, bytes) else Path(source).read_bytes())
    try:
        return _read(bare, side, levels, info)
    except OSError:
        return _read(repair.with_end_mark(bare), side, levels, info)


class _NotAPhotoError(FoborError):
    """No decoder takes the file's header."""


def _open(source: Encoded) -> ImageFile.ImageFile:
    if not isinstance(source, bytes):
        status = os.stat(source)
        check(stat.S_ISREG(status.st_mode), "not a regular file")
        check(status.st_size > 0, "the file is empty")
    image = _identify(io.BytesIO(source) if isinstance(source, bytes) else source)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise FoborError(f"{image.width}x{image.height} is over the limit of {limit}. Shrink the photo.")
    return image


def _identify(file: Any) -> ImageFile.ImageFile:
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=COMMON_FORMATS)
    with suppress(SyntaxError):
        return Tiff(file)
    formats = _rarer_formats()
    try:
        return Image.open(file, formats=formats)
    except UnidentifiedImageError:
        hint = "" if "HEIF" in formats else ". HEIC needs: pip install pillow-heif"
        raise _NotAPhotoError(
            f"not a JPEG, PNG, WebP, AVIF, HEIC, BMP, GIF or TIFF photo, or its header is damaged{hint}"
        ) from None


@cache
def _rarer_formats() -> tuple[str, ...]:
    for package in ("pillow_heif", "pi_heif"):  # the second is the same decoder, without the GPL encoder
        with suppress(ImportError):
            import_module(package).register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
            return (*RARER_FORMATS, "HEIF")
    return RARER_FORMATS


def _colour_codes(avif: Encoded) -> dict[str, int] | None:
    """Pillow does not pass on an AVIF's nclx box, which lies near the start of the file."""
    with io.BytesIO(avif) if isinstance(avif, bytes) else open(avif, "rb") as file:
        box = re.search(rb"colrnclx\0(.)\0(.)", file.read(4096), re.DOTALL)
    return {"color_primaries": box[1][0], "transfer_characteristics": box[2][0]} if box else None


def _stated_white(image: Image.Image) -> int | None:
    """The first value past white, where a file of deep pixels says what that is."""
    if any(tile.codec_name == "ppm" and tile.args[-1] < 2**16 - 1 for tile in getattr(image, "tile", ())):
        return 2**16  # its header gave a lower top value, which Pillow scales up
    tags = getattr(image, "tag_v2", {})
    with suppress(TypeError):
        whites = [2 ** max(tags.get(Tag.BitsPerSample, (16,))), max(tags.get(Tag.MaxSampleValue, (0,))) + 1]
        return next((white for white in whites if white in SENSOR_WHITES[1:-1]), None)
    return None


def _is_deep(image: ImageFile.ImageFile) -> bool:
    return image.mode.startswith(("I", "F")) or bool(_byte_tiles(image))


def _byte_tiles(image: ImageFile.ImageFile) -> tuple[list[Any], ...]:
    """For 16-bit colour, Pillow's instructions that read the high bytes and the low bytes. Otherwise it is empty.

    Pillow keeps only the high bytes. Reading the file in the other byte order gives the low ones.
    """
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    tiles = [
        tile._replace(codec_name="raw", args="RGB;16B") if (tile[0], tile[3]) == ("ppm", ("RGB", 2**16 - 1)) else tile
        for tile in image.tile
    ]
    swapped = []
    for tile in tiles:
        mode, *rest = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
        if not (isinstance(mode, str) and re.fullmatch("(RGB[AX]?|[RGBA]);16[BLN]", mode)):
            return ()
        mode = mode[:-1] + other[mode[-1]]
        swapped.append(tile._replace(args=(mode, *rest) if rest else mode))
    return (tiles, swapped) if tiles else ()


def _checked(array: np.ndarray, levels: Levels) -> Image.Image | np.ndarray:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    shaped = array.size > 0 and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))
    # Signed and floating values have a meaning only where training has met such frames.
    kinds = "u" if levels in (None, SIXTEEN_BITS) else "uif"
    check(
        shaped and array.dtype.kind in kinds,
        f"an array of {array.dtype} with shape {array.shape} is not a photo. "
        "Pass uint8 or uint16, as [height, width], [height, width, RGB] or [height, width, RGBA].",
    )
    return Image.fromarray(array) if array.dtype == np.uint8 else array


def _shallow(values: np.ndarray, stored: Stored, levels: Levels) -> Image.Image:
    """Deep pixels in 8 bits. Pillow's `convert` would clip them to white."""
    colours = values[..., :3] if values.ndim == 3 else values
    pixels = eight_bits(colours, levels, stored.white_of(values))
    if stored.inverted:
        pixels = 255 - pixels
    if "transparency" in stored.info:
        hidden = colours == np.asarray(stored.info["transparency"])
        pixels[hidden.all(-1) if hidden.ndim == 3 else hidden] = 255
    if colours.shape != values.shape:
        # Cameras that fill 12 bits of the colours fill 12 or 16 of the alpha.
        alpha = values[..., 3]
        opaque_at_less = alpha.min() == alpha.max() and alpha.max() + 1.0 in SENSOR_WHITES
        pixels = pixels if opaque_at_less else np.dstack([pixels, eight_bits(alpha, SIXTEEN_BITS)])
    return Image.fromarray(pixels)
