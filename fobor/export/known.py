"""The known photos that a head is fitted on: each shot as it is, and in a few mild views."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fobor.toolkit.model import Shot

MILD_SIDE = 0.8


def view_counts(shots: Sequence[Shot]) -> list[int]:
    """How many mild views each shot gets. They stand in for the photos that a small class lacks."""
    sizes = np.bincount([shot.label for shot in shots if not shot.val])
    return [0 if shot.val or sizes[shot.label] > 32 else 1 if sizes[shot.label] >= 4 else 3 for shot in shots]


def mild_view(pixels: np.ndarray, key: str, number: int) -> np.ndarray:
    """View 0 is the photo itself. The others are crops, placed by the photo's key, and mirrored if odd."""
    if not number:
        return pixels
    draw, side = random.Random(f"{key} {number}"), len(pixels)
    x, y = (draw.uniform(0, (1 - MILD_SIDE) * side) for _ in range(2))
    box = (x, y, x + MILD_SIDE * side, y + MILD_SIDE * side)
    view = np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC, box))
    return view[:, ::-1] if number % 2 else view


@dataclass(frozen=True)
class Rows:
    """For each row of a recording that takes part: where it is, and which shot and view it shows."""

    places: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    folds: np.ndarray
    val: np.ndarray
    views: np.ndarray

    @classmethod
    def of(cls, shown: Sequence[tuple[Shot, int]], places: Sequence[int] | None = None) -> "Rows":
        labels, groups, folds, val, views = np.array([(s.label, s.group, s.fold, s.val, view) for s, view in shown]).T
        return cls(np.arange(len(shown)) if places is None else np.array(places), labels, groups, folds, val > 0, views)
