"""Augmented views of the training photos. They stand in for the photos that a small class lacks."""

import random
from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter

from fobor.calib.support import CROPS, TURNS, Entry, Role

CROP_SIDE = 0.8
# The widest blur as a share of the side, the range of brightness, and the logs of the largest tint and gamma.
BLUR, BRIGHTNESS, TINT, GAMMA = 0.011, (0.55, 1.2), 0.12, 0.3
SMALL_CLASS, LARGE_CLASS = 4, 32
# A large class needs no crops, except a few to set a threshold by if its photos turn out to be frames of one clip.
CROPS_OF_A_LARGE_CLASS = 8


def with_views(
    photos: Sequence[Entry], turns: tuple[int, ...] = (), earlier: Counter[int] | None = None
) -> list[Entry]:
    """Each photo, followed by its crops and its `turns`. `earlier` counts the photos that each class has already."""
    learned = sorted(photo for photo in photos if photo.role in (Role.TRAINING, Role.UNKNOWN))
    sizes, seen, views = Counter(photo.label for photo in learned) + Counter(earlier), Counter(earlier), {}
    for photo in learned:
        seen[photo.label] += 1
        has_crop = sizes[photo.label] <= LARGE_CLASS or seen[photo.label] <= CROPS_OF_A_LARGE_CLASS
        views[photo] = (CROPS if sizes[photo.label] < SMALL_CLASS else CROPS[:has_crop]) + turns
    return [photo._replace(view=view) for photo in photos for view in (0, *views.get(photo, ()))]


def augment(pixels: np.ndarray, key: str, view: int) -> np.ndarray:
    """View 0 is the photo itself. `TURNS` are a quarter turn, a half turn and the mirror image.

    `CROPS` are in other light and focus, drawn by the photo's key. Only the second is mirrored, which most classes
    never get to: left and right can be what tells classes apart.
    """
    if view not in CROPS:
        return (pixels, np.rot90(pixels), np.rot90(pixels, 2), pixels[:, ::-1])[(0, *TURNS).index(view)]
    draw, side = random.Random(f"{key} {view}").uniform, len(pixels)
    x, y = (draw(0, (1 - CROP_SIDE) * side) for _ in range(2))
    box = (x, y, x + CROP_SIDE * side, y + CROP_SIDE * side)
    crop = Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC, box)
    crop = crop.filter(ImageFilter.GaussianBlur(draw(0, BLUR * side)))
    gains = draw(*BRIGHTNESS) * np.exp([draw(-TINT, TINT), 0.0, draw(-TINT, TINT)])[:, None]
    curves = 255 * gains * np.linspace(0, 1, 256) ** np.exp(draw(-GAMMA, GAMMA))
    lit = np.asarray(crop.point(curves.clip(0, 255).round().astype(int).ravel().tolist()))
    return lit[:, ::-1] if view == 2 else lit
