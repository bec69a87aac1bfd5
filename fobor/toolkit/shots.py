"""The training photos themselves: read once, freed of copies, and grouped into bursts and folds."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fobor.calib.folds import assign_folds, find_bursts
from fobor.errors import FoborError
from fobor.progress import log, progress
from fobor.runtime.photos.decode import extent
from fobor.runtime.photos.depth import Extent, settle
from fobor.runtime.photos.jobs import reduced_copy
from fobor.runtime.photos.pool import DecodePool
from fobor.runtime.photos.preprocessing import Preprocessing
from fobor.runtime.photos.worker import Failure
from fobor.toolkit.dataset import Dataset, Listed, no_photo
from fobor.toolkit.model import Shot


def with_levels(preprocessing: Preprocessing, dataset: Dataset, pool: DecodePool) -> Preprocessing:
    """With black and white settled for photos of more than 8 bits."""
    found = zip(dataset.photos, pool.map(extent, (photo.path for photo in dataset.photos)), strict=True)
    extents = {photo.path: each for photo, each in found if isinstance(each, Extent)}
    levels = settle(list(extents.values()))
    if levels:
        log.info("In photos of more than 8 bits, %g is black and %g is white.", *levels)
        dark = [path for path, each in extents.items() if not each.evident and 0 < each.high < levels[1] / 16]
        if dark:
            log.warning(
                "%d photos, such as %s, are nearly black in that range. Is one camera's depth lower?",
                len(dark),
                dark[0],
            )
    return replace(preprocessing, levels=levels)


def collect(
    dataset: Dataset, preprocessing: Preprocessing, pool: DecodePool, folder: Path
) -> tuple[list[Shot], list[str]]:
    """Write a reduced copy of each readable photo under `folder`. Returns the shots and their original files."""
    (folder / "photos").mkdir()
    first: dict[str, Listed] = {}
    thumbnails, failures = [], {}
    copies = pool.map(partial(reduced_copy, preprocessing), (photo.path for photo in dataset.photos))
    for photo, copy in zip(dataset.photos, progress(copies, "Reading", "photos", len(dataset.photos)), strict=True):
        if isinstance(copy, Failure):
            log.warning("Left out %s: %s", photo.path, copy.cause)
            failures[photo.label] = f"{photo.name}: {copy.cause}"
        elif (twin := first.setdefault(copy.key, photo)) is photo:
            (folder / "photos" / f"{copy.key}.png").write_bytes(copy.png)
            thumbnails.append(copy.thumbnail)
        elif twin.label != photo.label:
            raise FoborError(f"{twin.path} and {photo.path} are the same photo, in two classes. Remove one.")
        else:
            # A copy's name is the original's with something added, as in "000 (copy).jpg" or "Copy of 000.jpg".
            original, extra = sorted((twin, photo), key=lambda each: (each.val, len(each.name)))
            first[copy.key] = original
            log.warning("Left out %s: it is the same photo as %s.", extra.path, original.path)

    photos = list(first.values())
    for label in set(failures) - {photo.label for photo in photos if not photo.val}:
        raise no_photo(dataset.root / dataset.classes[label] if label >= 0 else dataset.root, failures[label])
    groups = find_bursts(np.stack(thumbnails), np.array([photo.label for photo in photos]))
    trained = {group for photo, group in zip(photos, groups, strict=True) if not photo.val}
    shots = []
    for key, photo, group in zip(first, photos, groups.tolist(), strict=True):
        if photo.val and group in trained:
            log.warning("%s is nearly the same as a training photo, so it trains and does not validate.", photo.path)
        name = photo.name.encode(errors="backslashreplace").decode()
        shots.append(Shot(key, name, photo.label, group, photo.val and group not in trained))
    return with_folds(shots), [photo.path for photo in photos]


def with_folds(shots: list[Shot]) -> list[Shot]:
    """Each training shot with the fold in which it is held out."""
    training = [shot for shot in shots if not shot.val]
    folds = iter(assign_folds(*np.array([(shot.label, shot.group) for shot in training]).T).tolist())
    return [shot if shot.val else replace(shot, fold=next(folds)) for shot in shots]
