"""Pixels of more than 8 bits: which values are black and white.

Cameras write 10, 12 or 14 bits into 16-bit files that do not say so, and thermal frames fill a narrow band. One frame
can't tell a dark scene from a shallow sensor, so the range is settled on all the training photos together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fobor.errors import FoborError, check

# Black, and the first value past white. None takes only photos that state their depth or plainly fill 16 bits.
type Levels = tuple[float, float] | None

SIXTEEN_BITS = (0.0, 65536.0)
SENSOR_WHITES = tuple(2**bits for bits in (8, 10, 12, 14, 16))
# The share of pixels at each end that does not count towards a frame's extent, since sensors have dead and hot ones.
OUTLYING = 0.0005
SAMPLE_SIDE = 256
# The share of a frame that may be clipped. A sensor can't pass its depth, but a hot scene can leave a thermal band.
CLIPPED_BY_SENSOR, CLIPPED_BY_BAND = 0.01, 0.9


class Extent(NamedTuple):
    """A frame's darkest and brightest values, and whether it shows its own depth."""

    low: float
    high: float
    evident: bool


def is_unit_float(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool(values.min() >= 0 and values.max() <= 1)


def extent_of(values: np.ndarray, stated: bool = False) -> Extent:
    sample = _sample(values)
    low = float(np.quantile(sample, OUTLYING, method="lower"))
    high = float(np.quantile(sample, 1 - OUTLYING, method="higher"))
    # Fewer bits that were scaled or shifted up to 16 leave a pattern in the low ones, however dark the photo is.
    fills = _fits_16_bits(values) and (
        (high >= 2**14 and high - low >= 2**12) or not (sample % 257).any() or not (sample % 16).any()
    )
    return Extent(low, high, stated or fills)


def settle(extents: Sequence[Extent]) -> Levels:
    """The levels for photos like these: the shallowest sensor that holds them, or their own band if that is narrow."""
    varied = [extent for extent in extents if extent.high > extent.low]
    if not varied:
        return None
    # A few frames of another kind, such as a saturated one, must not flatten the rest. They are left out later.
    middle = np.median([(extent.low + extent.high) / 2 for extent in varied])
    varied.sort(key=lambda extent: max(extent.high - middle, middle - extent.low))
    usual = varied[: len(varied) - (len(varied) + 12) // 20]
    if _span(varied) > 8 * _span(usual):
        varied = usual
    low, high = min(extent.low for extent in varied), max(extent.high for extent in varied)
    white = next((white for white in SENSOR_WHITES if low >= 0 and high < white), None)
    if white is None or high - low < max(white / 8, 128):
        return low, high + (1 if low.is_integer() and high.is_integer() else 0)
    return None if white == SENSOR_WHITES[-1] and all(extent.evident for extent in varied) else (0.0, float(white))


def eight_bits(values: np.ndarray, levels: Levels, stated_white: int | None = None) -> np.ndarray:
    """Scale deep pixels to uint8. `stated_white` is the first value past white, where the file gives its depth."""
    if is_unit_float(values):
        return (values * 255).round().astype(np.uint8)
    check(values.dtype.kind != "f" or bool(np.isfinite(values).all()), "some of its pixel values are not numbers")
    is_band = levels is not None and not (levels[0] == 0 and levels[1] in SENSOR_WHITES)
    if levels and levels != SIXTEEN_BITS and (is_band or not stated_white):
        sample = _sample(values)
        if np.mean((sample < levels[0]) | (sample > levels[1])) <= (CLIPPED_BY_BAND if is_band else CLIPPED_BY_SENSOR):
            return _scaled(values, *levels)
    if stated_white and not is_band:
        return _scaled(values, 0, stated_white)
    if not is_band and _fits_16_bits(values) and (levels == SIXTEEN_BITS or extent_of(values).evident):
        return (values >> 8).astype(np.uint8)
    low, high, _ = extent_of(values)
    trained = f"the training photos' run from {levels[0]:g} to {levels[1]:g}" if levels else "it states no bit depth"
    raise FoborError(
        f"its pixel values run from {low:g} to {high:g} and {trained}, so black and white are in doubt. "
        "Train on photos from this camera, or save it with 8 bits."
    )


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    return ((values - np.float32(black)) * np.float32(256 / (white - black))).clip(0, 255).astype(np.uint8)


def _fits_16_bits(values: np.ndarray) -> bool:
    return values.dtype.kind in "iu" and bool(values.min() >= 0 and values.max() < 2**16)


def _sample(values: np.ndarray) -> np.ndarray:
    down, across = (max(1, edge // SAMPLE_SIDE) for edge in values.shape[:2])
    return values[::down, ::across]


def _span(extents: Sequence[Extent]) -> float:
    return max(extent.high for extent in extents) - min(extent.low for extent in extents)
