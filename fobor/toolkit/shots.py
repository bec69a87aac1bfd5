"""The shots, as few-shot learning calls its training photos: reading them once, and dealing them into folds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from fobor.calib.folds import assign_folds
from fobor.calib.observations import group_observations
from fobor.errors import FoborError
from fobor.head.ops import NUMPY
from fobor.head.spaces import space_input
from fobor.inputs.datasets.dataset import Dataset, Listed, no_photo
from fobor.inputs.photos.decode import extent
from fobor.inputs.photos.depth import Extent, settle
from fobor.inputs.photos.jobs import random_crop, reduced_copy
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.worker import Failure
from fobor.inputs.text_files import as_text
from fobor.runtime.feature_store import View
from fobor.system.progress import log, progress
from fobor.system.wording import counted
from fobor.toolkit.features import PLAIN
from fobor.toolkit.model import Shot, read_copy


def with_levels(preprocessing: Preprocessing, dataset: Dataset, pool: DecodePool) -> Preprocessing:
    """Choose the values that count as black and white, if some photos have more than 8 bits."""
    found = zip(dataset.photos, pool.map(extent, (photo.path for photo in dataset.photos)), strict=True)
    extents = {photo.path: each for photo, each in found if isinstance(each, Extent)}
    levels = settle(list(extents.values()))
    if levels:
        log.info("In photos of more than 8 bits, %g is black and %g is white.", *levels)
        dark = [path for path, each in extents.items() if not each.evident and 0 < each.high < levels[1] / 16]
        if dark:
            log.warning("%s is nearly black in that range (%d are). Is one camera's depth lower?", dark[0], len(dark))
    return replace(preprocessing, levels=levels)


@dataclass(frozen=True)
class ShotFiles:
    """The shots, whose reduced copies are under `folder`. `paths` has each one's original file, by its key."""

    shots: list[Shot]
    paths: dict[str, str]
    folder: Path
    preprocessing: Preprocessing
    pool: DecodePool

    def pixels(self, views: Sequence[View], smallest_crop: float) -> Iterator[np.ndarray]:
        """A plain view comes from the reduced copy, and a crop from the original."""
        for view, members in groupby(views, itemgetter(1)):
            keys = [key for key, _ in members]
            if view == PLAIN:
                yield from (read_copy(self.folder, key, self.preprocessing.margin) for key in keys)
                continue
            paths = [self.paths[key] for key in keys]
            crop = partial(random_crop, self.preprocessing, smallest_crop, view)
            for path, pixels in zip(paths, self.pool.map(crop, paths), strict=True):
                if isinstance(pixels, Failure):
                    raise FoborError(f"{path} can no longer be read ({pixels.cause}). Run the command again to go on.")
                yield pixels


def collect(dataset: Dataset, preprocessing: Preprocessing, pool: DecodePool, folder: Path) -> ShotFiles:
    """Write a reduced copy of each photo under `folder`, leaving out only unreadable files and exact copies."""
    (folder / "photos").mkdir()
    kept: dict[str, Listed] = {}
    listed, unknown, failures = dataset.photos + dataset.unknown, set(dataset.unknown), {}
    copies = pool.map(partial(reduced_copy, preprocessing), (photo.path for photo in listed))
    for photo, copy in zip(listed, progress(copies, "Reading", "photos", len(listed)), strict=True):
        if isinstance(copy, Failure):
            log.warning("Left out %s: %s", photo.path, copy.cause)
            failures[photo] = f"{photo.name}: {copy.cause}"
            continue
        key, png = copy
        if (twin := kept.setdefault(key, photo)) is photo:
            (folder / "photos" / f"{key}.png").write_bytes(png)
        elif (twin.label, twin in unknown) != (photo.label, photo in unknown):
            raise FoborError(f"{twin.path} and {photo.path} are the same photo, in two classes. Remove one.")
        else:
            # A copy's name is the original's with something added, as in "000 (copy).jpg" or "Copy of 000.jpg".
            kept[key], extra = sorted((twin, photo), key=lambda each: (each.val, len(each.name)))
            log.warning("Left out %s: it is the same photo as %s.", extra.path, kept[key].path)

    shots = []
    for key, photo in sorted(kept.items()):  # by their pixels, so that nothing learned depends on the files' names
        name = as_text(photo.name).encode(errors="backslashreplace").decode()
        shots.append(Shot(key, name, photo.label, photo.val and photo not in unknown, unknown=photo in unknown))
    trained = {shot.label for shot in shots if shot.trains}
    for photo, cause in failures.items():
        if photo not in unknown and photo.label not in trained:
            raise no_photo(dataset.root / dataset.classes[photo.label] if photo.label >= 0 else dataset.root, cause)
    counts = {
        "for training": sum(shot.trains for shot in shots),
        "for the threshold": sum(shot.val for shot in shots),
        "of unknowns": sum(shot.unknown for shot in shots),
        "left out as unreadable": len(failures),
        "left out as exact copies": len(listed) - len(shots) - len(failures),
    }
    log.info("%s: %s.", counted(len(listed), "photo"), ", ".join(f"{n:,} {use}" for use, n in counts.items() if n))
    return ShotFiles(shots, {key: photo.path for key, photo in kept.items()}, folder, preprocessing, pool)


def with_folds(shots: list[Shot], layers: np.ndarray, count: int) -> list[Shot]:
    """Each training shot with one of `count` folds. The photos of one observation share one."""
    if not count:
        return shots
    labels = np.array([shot.label for shot in shots])
    features, names = space_input(NUMPY, {"layers": layers}, "layers"), [shot.name for shot in shots]
    folds = assign_folds(labels, group_observations(features, labels, names), count)
    return [replace(shot, fold=fold) for shot, fold in zip(shots, folds.tolist(), strict=True)]
