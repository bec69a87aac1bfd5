"""Any photo, as the upright sRGB picture that a viewer shows."""

import io
import os
import re
import stat
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import IO, Any

import filetype
import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from fobor.errors import FoborError, check
from fobor.inputs.photos import repair
from fobor.inputs.photos.colour import to_srgb
from fobor.inputs.photos.depth import SENSOR_WHITES, SIXTEEN_BITS, Extent, Levels, eight_bits, extent_of, is_unit_float

type Encoded = "str | os.PathLike[str] | bytes"
type Source = "Encoded | bytearray | IO[bytes] | Image.Image | np.ndarray | Stored"

MAX_PIXELS = 250_000_000
# Pillow's other formats include EPS, which it reads by running Ghostscript.
COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM")
RARER_FORMATS = ("WEBP", "TIFF", "AVIF", "JPEG2000")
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
    """Pixels as a file stores them, with what it says of them. Those of more than 8 bits are an array."""

    pixels: Image.Image | np.ndarray
    info: dict[Any, Any] = field(default_factory=dict)
    orientation: int = 1
    white: int | None = None
    inverted: bool = False

    @classmethod
    def of(cls, image: Image.Image) -> Stored:
        if not image.mode.startswith(("I", "F")):
            image.load()
            return cls(image, dict(image.info), orientation(image))
        white, tags = _stated_white(image), getattr(image, "tag_v2", {})
        values = np.asarray(image)
        # Pillow inverts a TIFF whose zero is white only up to 8 bits.
        inverted = tags.get(Tag.PhotometricInterpretation) == 0
        return cls(
            values, dict(image.info), orientation(image), white if white and values.max() < white else None, inverted
        )


def decode(source: Source, side: float, levels: Levels = SIXTEEN_BITS) -> Image.Image:
    """An RGB image. A large JPEG comes out reduced, but with at least `side` pixels on its short edge."""
    stored = _stored(source, side, levels)
    image = stored.pixels if isinstance(stored.pixels, Image.Image) else _shallow(stored.pixels, stored, levels)
    if stored.orientation in UPRIGHT:
        image = image.transpose(UPRIGHT[stored.orientation])
    return to_srgb(image, stored.info)


def extent(source: Encoded) -> Extent | None:
    """Of a photo's deep pixels. None, from the header alone, for a photo of 8 bits."""
    with _open(source) as image:
        if not (image.mode.startswith(("I", "F")) or _low_byte_tiles(image)):
            return None
    stored = _stored(source, 1, None)
    values = np.asarray(stored.pixels)
    if is_unit_float(values) or not np.isfinite(values).all():
        return None
    return extent_of(values[..., :3] if values.ndim == 3 else values, bool(stored.white))


def draft(image: Image.Image, side: float) -> int:
    """Have a JPEG decoded at the least scale that leaves headroom over `side`. Returns the reduction: 1, 2, 4 or 8."""
    width, height = image.size
    scale = DRAFT_HEADROOM * side / min(width, height)
    drafted = image.draft(None, (max(1, int(width * scale)), max(1, int(height * scale))))
    return round(width / drafted[1][2]) if drafted else 1


def orientation(image: Image.Image) -> int:
    """EXIF's 1 to 8. Viewers ignore metadata that they can't read."""
    try:
        value = image.getexif().get(Tag.Orientation)
        return int(value) if value in UPRIGHT else 1
    except Exception:  # Pillow raises every kind of error on damaged EXIF and XMP
        return 1


def looks_like_photo(path: str) -> bool:
    """Whether the file starts as a photo does."""
    return os.path.isfile(path) and os.access(path, os.R_OK) and filetype.is_image(path)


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
            return _read_repaired(source if isinstance(source, bytes) else _start_checked(source), side, levels)
        raise


def _read(source: Encoded, side: float, levels: Levels, info: dict[str, Any] | None = None) -> Stored:
    with _open(source) as image:
        image.info.update(info or {})
        if image.format == "TIFF":
            _keep_only_orientation(image)
        elif image.format == "AVIF":
            image.info["nclx_profile"] = _colour_codes(source)
        draft(image, side)
        low_tiles = levels != SIXTEEN_BITS and _low_byte_tiles(image)
        white = _stated_white(image) if low_tiles else None
        stored = Stored.of(image)
    if not low_tiles:
        return stored
    with _open(source) as image:
        if image.format == "TIFF":
            _keep_only_orientation(image)
        image.tile = low_tiles
        values = np.asarray(stored.pixels).astype(np.uint16) << 8 | np.asarray(image)
    return replace(stored, pixels=values, white=white if white and values.max() < white else None)


def _start_checked(path: str | os.PathLike[str]) -> bytes:
    """A file's bytes, if it is a JPEG or a PNG. Another kind could be a video of any size."""
    check(os.path.isfile(path) and filetype.guess_extension(path) in ("jpg", "png", "apng"), "no repair is known")
    return Path(path).read_bytes()


def _read_repaired(data: bytes, side: float, levels: Levels) -> Stored:
    bare, info = repair.without_metadata(data)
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
    formats = _rarer_formats()
    try:
        return Image.open(file, formats=formats)
    except UnidentifiedImageError:
        with suppress(SyntaxError):
            return _tiff_despite_its_metadata(file)
        hint = "" if "HEIF" in formats else ". HEIC needs: pip install pillow-heif"
        raise _NotAPhotoError(
            f"not a JPEG, PNG, WebP, AVIF, HEIC, BMP, GIF or TIFF photo, or its header is damaged{hint}"
        ) from None


def _tiff_despite_its_metadata(file: Any) -> ImageFile.ImageFile:
    """From version 13, Pillow reads a TIFF's EXIF and XMP as it opens the file, and gives up if they are damaged."""
    from PIL.TiffImagePlugin import TiffImageFile

    class Lenient(TiffImageFile):
        def getexif(self) -> Image.Exif:
            exif = Image.Exif()
            exif[Tag.Orientation] = self.tag_v2.get(Tag.Orientation, 1)
            return exif

    if isinstance(file, io.BytesIO):
        file.seek(0)
    return Lenient(file)


@cache
def _rarer_formats() -> tuple[str, ...]:
    from PIL.TiffImagePlugin import MM, OPEN_INFO

    # Pillow lists these deep greys only in little-endian order.
    OPEN_INFO.setdefault((MM, 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))
    OPEN_INFO.setdefault((MM, 1, (1,), 1, (12,), ()), ("I;16", "I;12"))
    heif: Any = None
    with suppress(ImportError):
        import pi_heif  # the same decoder, without the GPL encoder

        heif = pi_heif
    with suppress(ImportError):
        import pillow_heif

        heif = pillow_heif
    if not heif:
        return RARER_FORMATS
    heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return (*RARER_FORMATS, "HEIF")


def _keep_only_orientation(tiff: Any) -> None:
    """Pillow turns a TIFF upright as it loads it, and would fail then on any damaged EXIF or XMP."""
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation(tiff)
    tiff.info.pop("xmp", None)
    tiff.tag_v2.pop(Tag.XMLPacket, None)
    tiff.getexif = lambda: exif


def _colour_codes(avif: Encoded) -> dict[str, int] | None:
    """Pillow does not pass on an AVIF's nclx box, which lies near the start of the file."""
    with io.BytesIO(avif) if isinstance(avif, bytes) else open(avif, "rb") as file:
        box = re.search(rb"colrnclx\0(.)\0(.)", file.read(4096), re.DOTALL)
    return {"color_primaries": box[1][0], "transfer_characteristics": box[2][0]} if box else None


def _stated_white(image: Image.Image) -> int | None:
    """The first value past white, where a file of deep pixels says what that is."""
    if image.format == "PPM" and any(tile[0] == "ppm" for tile in getattr(image, "tile", ())):
        return 2**16  # its header gave a lower top value, which Pillow scales up
    tags = getattr(image, "tag_v2", {})
    with suppress(TypeError):
        whites = [2 ** max(tags.get(Tag.BitsPerSample, (16,))), max(tags.get(Tag.MaxSampleValue, (0,))) + 1]
        return next((white for white in whites if white in SENSOR_WHITES[1:-1]), None)
    return None


def _low_byte_tiles(image: ImageFile.ImageFile) -> list[Any]:
    """Of 16-bit colour, Pillow keeps the high bytes. Reading it in the other byte order gives the low ones."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    tiles = []
    for tile in image.tile:
        mode, *rest = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
        if not (isinstance(mode, str) and re.fullmatch("RGB[AX]?;16[BLN]", mode)):
            return []
        swapped = mode[:-1] + other[mode[-1]]
        tiles.append(tile._replace(args=(swapped, *rest) if rest else swapped))
    return tiles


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
    pixels = eight_bits(colours, levels, stored.white)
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
