"""Generated photos, for checks and timings that need no data."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from fobor.errors import check
from fobor.inputs.photos.walk import Walk
from fobor.system.files import PathLike


def synthetic_photo(seed: int, width: int = 500, height: int = 375) -> Image.Image:
    """Blobs at several scales, which cost a JPEG decoder about what a real photo does."""
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (width, height), "grey")
    for cell, share in ((128, 0.9), (24, 0.3), (6, 0.15), (2, 0.08)):
        noise = random.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        image = Image.blend(image, Image.fromarray(noise).resize(image.size, Image.Resampling.BILINEAR), share)
    return image


def class_photo(label: int, number: int, width: int = 500, height: int = 375) -> Image.Image:
    """Photos of one label share most of their pattern."""
    return Image.blend(
        synthetic_photo(label, width, height), synthetic_photo(10_000 + 997 * label + number, width, height), 0.3
    )


def sample_photos(photos: Iterable[PathLike], most: int, folder: Path) -> list[str]:
    """The first photos under `photos`, or if none are named, JPEGs that are generated in `folder`."""
    walk = Walk(photos)
    paths = list(islice(walk, most))
    check(bool(paths) or not walk.paths, "there are no photos in those folders. Check the path, or leave it out.")
    for seed in range(0 if paths else 16):
        synthetic_photo(seed).save(path := str(folder / f"{seed}.jpg"), quality=90)
        paths.append(path)
    return paths
