"""The light that a photo was taken in. The score is made to ignore it, so it is watched apart, as a sign of drift."""

import numpy as np

SAMPLES_A_SIDE = 28
HIGHLIGHT = 0.98
# Keeps the log steady near black.
FLOOR = 16.0
# A class's range is widened by this much in logs, and by the second over its number of photos.
SLACK, FEW_PHOTOS_SLACK = 0.08, 0.4


def light_of(pixels: np.ndarray) -> np.ndarray:
    """The log of each channel's highlights, which follow the lamp more than the subject (Land, 1977). [3]."""
    step = max(1, len(pixels) // SAMPLES_A_SIDE)
    sample = pixels[::step, ::step].reshape(-1, 3)
    return np.log(np.sort(sample, 0, kind="stable")[int(HIGHLIGHT * len(sample))] + np.float32(FLOOR))


def light_ranges(lights: np.ndarray, labels: np.ndarray, classes: int) -> tuple[tuple[float, ...], ...]:
    """For each class, the three lowest and then the three highest values that count as its usual light."""
    low, high = np.full((classes, 3), np.inf), np.full((classes, 3), -np.inf)
    np.minimum.at(low, labels, lights)
    np.maximum.at(high, labels, lights)
    slack = SLACK + FEW_PHOTOS_SLACK / np.bincount(labels, minlength=classes)[:, None]
    return tuple(map(tuple, np.hstack([low - slack, high + slack]).round(3).tolist()))
