"""Any photo, as the upright sRGB picture that a viewer shows."""

import io
import os
import stat
from contextlib import suppress
from functools import cache, lru_cache
from typing import TypeAlias

import filetype
import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from fobor.errors import FoborError, check

Source: TypeAlias = "str | os.PathLike[str] | bytes | Image.Image | np.ndarray"

MAX_PIXELS = 250_000_000
# Pillow's other formats include EPS, which it reads by running Ghostscript.
COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM")
RARER_FORMATS = ("WEBP", "TIFF", "AVIF", "JPEG2000", "HEIF")
# A JPEG is decoded at no less than this multiple of the size wanted, which leaves the resize room to antialias.
DRAFT_HEADROOM = 1.5
SRGB = ImageCms.createProfile("sRGB")


def decode(source: Source, side: float) -> Image.Image:
    """An RGB image. A large JPEG comes out reduced, but with at least `side` pixels on its short edge."""
    if isinstance(source, np.ndarray):
        return _to_srgb(_from_array(source))
    if isinstance(source, Image.Image):
        return _to_srgb(ImageOps.exif_transpose(source))
    check(
        isinstance(source, str | bytes | os.PathLike),
        f"a {type(source).__name__} is not a photo. Pass a path, bytes, a PIL image or an array.",
    )
    with _open(source) as image:
        width, height = image.size
        check(
            width * height <= MAX_PIXELS,
            f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels. Shrink the photo.",
        )
        scale = DRAFT_HEADROOM * side / min(width, height)
        image.draft(None, (max(1, int(width * scale)), max(1, int(height * scale))))
        ImageOps.exif_transpose(image, in_place=True)
        return _to_srgb(image)


def looks_like_photo(path: str) -> bool:
    """Whether the file starts as a photo does."""
    return os.path.isfile(path) and os.access(path, os.R_OK) and filetype.is_image(path)


def _open(source: "str | os.PathLike[str] | bytes") -> Image.Image:
    if not isinstance(source, bytes):
        status = os.stat(source)
        check(stat.S_ISREG(status.st_mode), "not a regular file")
        check(status.st_size > 0, "the file is empty")
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=COMMON_FORMATS)
    _register_heif()
    try:
        return Image.open(file, formats=RARER_FORMATS)
    except UnidentifiedImageError:
        raise FoborError(
            "not a JPEG, PNG, WebP, AVIF, HEIC, BMP, GIF or TIFF photo, or its header is damaged"
        ) from None


@cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    shaped = array.size > 0 and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))
    check(
        shaped and array.dtype in (np.uint8, np.uint16),
        f"an array of {array.dtype} with shape {array.shape} is not a photo. "
        "Pass uint8 or uint16, as [height, width], [height, width, RGB] or [height, width, RGBA].",
    )
    return Image.fromarray(array if array.dtype == np.uint8 else _eight_bits(array))


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """The high byte of 16-bit values, which is what Pillow keeps of 16-bit colour."""
    return (values >> 8).astype(np.uint8)


def _deep_grey(image: Image.Image) -> Image.Image:
    """16-bit, 32-bit and float grey in 8 bits. Pillow's `convert` would clip them to white."""
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 65535
    check(
        bool(values.min() >= 0 and values.max() <= top),
        f"its pixel values lie outside 0 to {top}, so it has no one picture. Save it with 8 or 16 bits.",
    )
    grey = (values * 255).round().astype(np.uint8) if image.mode == "F" else _eight_bits(values)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _deep_grey(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode[:-1])
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _transform(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB already, and for one that is damaged or misfits: viewers ignore those."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), SRGB, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode != "RGB":
        return transform
    colours = np.mgrid[0:256:15, 0:256:15, 0:256:15].reshape(3, 1, -1).T.astype(np.uint8)
    moved = np.asarray(transform.apply(Image.fromarray(colours))).astype(int) - colours
    return transform if np.abs(moved).mean() > 0.25 else None
