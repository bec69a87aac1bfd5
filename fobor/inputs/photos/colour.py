"""A picture's colours as sRGB, from an ICC profile or from the codes of ITU-T H.273 that HEIC and AVIF call nclx."""

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageFilter

SRGB = ImageCms.createProfile("sRGB")
D65 = (0.3127, 0.3290)
# Each code's red, green, blue and white, as CIE x and y.
PRIMARIES = {
    1: ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06), D65),  # BT.709, which are sRGB's
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), D65),  # BT.2020
    11: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), D65),  # DCI-P3, shown with the display's white
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), D65),  # Display P3
}
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
# The codes of the two transfer curves for high dynamic range (HDR).
PQ, HLG = 16, 18
TABLE_SIDE = 52


def _from_srgb(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def pq_light(signal: np.ndarray) -> np.ndarray:
    """The light that a signal on ITU-R BT.2100's perceptual quantiser (PQ) stands for, where paper white is 1."""
    root = signal ** (1 / 78.84375)
    nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    return nits / REFERENCE_WHITE_NITS


def hlg_light(signal: np.ndarray, luminance_weights: np.ndarray | None = None) -> np.ndarray:
    """Likewise for hybrid log-gamma (HLG), on a display of 1000 cd/m². With no weights, each channel stands alone."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    luminance = scene if luminance_weights is None else scene @ luminance_weights
    return 1000 * scene * luminance**0.2 / REFERENCE_WHITE_NITS


# From a signal to light, where white is 1. Viewers show the other codes, which are television's, with sRGB's curve.
TRANSFERS: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    PQ: pq_light,
    HLG: hlg_light,
}


def to_srgb(image: Image.Image, info: dict[Any, Any]) -> Image.Image:
    """The image in sRGB, with transparent parts laid over white. `info` is that of the image as it was opened."""
    profile, codes = info.get("icc_profile"), info.get("nclx_profile")
    alpha = None
    if image.has_transparency_data:
        mode = "LA" if image.mode in ("L", "LA", "La") else "RGBA"
        image = image if image.mode == mode else image.convert(mode)
        alpha = image.getchannel("A")
        image = image.convert(image.mode[:-1])
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile and isinstance(profile, bytes):
        if transform := _transform(profile, image.mode):
            image = transform.apply(image)
    elif codes and (table := _table(codes["color_primaries"], codes["transfer_characteristics"])):
        image = image.convert("RGB").filter(table)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=alpha)
    return white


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


@lru_cache(maxsize=4)
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT | None:
    """None for codes that are shown as sRGB already. What lies outside sRGB, or above its white, is clipped."""
    primaries = primaries if primaries in PRIMARIES else 1
    if primaries == 1 and transfer not in TRANSFERS:
        return None
    signal = np.indices((TABLE_SIDE,) * 3).reshape(3, -1)[::-1] / (TABLE_SIDE - 1)  # red changes fastest
    light = np.linalg.solve(_to_xyz(1), _to_xyz(primaries) @ TRANSFERS.get(transfer, _from_srgb)(signal))
    curve = np.linspace(0, 1.5, 4096)  # past white, so that the clipping follows the interpolation
    return ImageFilter.Color3DLUT(TABLE_SIDE, np.interp(light, _from_srgb(curve), curve).T.astype(np.float32).ravel())


def _to_xyz(primaries: int) -> np.ndarray:
    points = np.array([(x / y, 1, (1 - x - y) / y) for x, y in PRIMARIES[primaries]]).T
    return points[:, :3] * np.linalg.solve(points[:, :3], points[:, 3])
