"""Augmented views of the training photos. They stand in for the photos that a small class lacks."""

import random
from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter

from fobor.calib.support import Role, Row

CROP_SIDE = 0.8
# The widest blur as a share of the side, the range of brightness, and the logs of the largest tint and gamma.
BLUR, BRIGHTNESS, TINT, GAMMA = 0.011, (0.55, 1.2), 0.12, 0.3
SMALL_CLASS, LARGE_CLASS = 4, 32
# A large class needs no views, except a few to measure near copies by.
VIEWS_OF_A_LARGE_CLASS = 8


def with_views(photos: Sequence[Row], earlier: Counter[int] | None = None) -> list[Row]:
    """Each photo, followed by its views. `earlier` counts the photos that each class has already."""
    learned = sorted(row for row in photos if row.role in (Role.TRAINING, Role.UNKNOWN))
    sizes, seen, counts = Counter(row.label for row in learned) + (earlier or Counter()), Counter(earlier), {}
    for row in learned:
        seen[row.label] += 1
        size = sizes[row.label]
        counts[row] = 3 if size < SMALL_CLASS else int(size <= LARGE_CLASS or seen[row.label] <= VIEWS_OF_A_LARGE_CLASS)
    return [row._replace(view=view) for row in photos for view in range(1 + counts.get(row, 0))]


def augment(pixels: np.ndarray, key: str, view: int) -> np.ndarray:
    """View 0 is the photo itself. The others are crops in other light and focus, drawn by the photo's key.

    Only the second is mirrored, which most classes never get to: left and right can be what tells classes apart.
    """
    if not view:
        return pixels
    draw, side = random.Random(f"{key} {view}").uniform, len(pixels)
    x, y = (draw(0, (1 - CROP_SIDE) * side) for _ in range(2))
    box = (x, y, x + CROP_SIDE * side, y + CROP_SIDE * side)
    crop = Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC, box)
    crop = crop.filter(ImageFilter.GaussianBlur(draw(0, BLUR * side)))
    gains = draw(*BRIGHTNESS) * np.exp([draw(-TINT, TINT), 0.0, draw(-TINT, TINT)])[:, None]
    curves = 255 * gains * np.linspace(0, 1, 256) ** np.exp(draw(-GAMMA, GAMMA))
    lit = np.asarray(crop.point(curves.clip(0, 255).round().astype(int).ravel().tolist()))
    return lit[:, ::-1] if view == 2 else lit
