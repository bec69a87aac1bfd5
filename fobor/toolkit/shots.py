"""The training photos themselves: read once, freed of exact copies, and dealt into folds."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fobor.calib.copies import find_copies
from fobor.calib.folds import assign_folds
from fobor.errors import FoborError
from fobor.head.ops import NUMPY
from fobor.head.spaces import space_input
from fobor.inputs.datasets.dataset import Dataset, Listed, no_photo
from fobor.inputs.photos.decode import extent
from fobor.inputs.photos.depth import Extent, settle
from fobor.inputs.photos.jobs import reduced_copy
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.worker import Failure
from fobor.system.progress import log, progress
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


def collect(dataset: Dataset, preprocessing: Preprocessing, pool: DecodePool, folder: Path) -> dict[Shot, str]:
    """Write a reduced copy of each readable photo under `folder`. Returns the shots, each with its original file."""
    (folder / "photos").mkdir()
    first: dict[str, Listed] = {}
    listed, failures = dataset.photos + dataset.unknown, {}
    copies = pool.map(partial(reduced_copy, preprocessing), (photo.path for photo in listed))
    for photo, copy in zip(listed, progress(copies, "Reading", "photos", len(listed)), strict=True):
        if isinstance(copy, Failure):
            log.warning("Left out %s: %s", photo.path, copy.cause)
            failures[photo.label] = f"{photo.name}: {copy.cause}"
        elif (twin := first.setdefault(copy.key, photo)) is photo:
            (folder / "photos" / f"{copy.key}.png").write_bytes(copy.png)
        elif twin.label != photo.label:
            raise FoborError(f"{twin.path} and {photo.path} are the same photo, in two classes. Remove one.")
        else:
            # A copy's name is the original's with something added, as in "000 (copy).jpg" or "Copy of 000.jpg".
            original, extra = sorted((twin, photo), key=lambda each: (each.val, len(each.name)))
            first[copy.key] = original
            log.warning("Left out %s: it is the same photo as %s.", extra.path, original.path)

    unknown = set(dataset.unknown)
    trained = {photo.label for photo in first.values() if not photo.val and photo not in unknown}
    for label in (set(failures) & {photo.label for photo in dataset.photos}) - trained:
        raise no_photo(dataset.root / dataset.classes[label] if label >= 0 else dataset.root, failures[label])

    def shot(key: str, photo: Listed) -> Shot:
        name = photo.name.encode(errors="backslashreplace").decode()
        return Shot(key, name, photo.label, photo.val and photo not in unknown, unknown=photo in unknown)

    # In the order of their pixels' keys, so that nothing that is learned depends on the files' names.
    return {shot(key, photo): photo.path for key, photo in sorted(first.items())}


def with_folds(shots: list[Shot], layers: np.ndarray, count: int) -> list[Shot]:
    """Each training shot with one of `count` folds. Near copies, found by their `layers` features, share one."""
    if not count:
        return shots
    labels = np.array([shot.label for shot in shots])
    folds = assign_folds(labels, find_copies(space_input(NUMPY, {"layers": layers}, "layers"), labels), count)
    return [replace(shot, fold=fold) for shot, fold in zip(shots, folds.tolist(), strict=True)]
