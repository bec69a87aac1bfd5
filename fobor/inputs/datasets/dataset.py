"""The user's training photos: which classes there are, and which files each has."""

import os
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from fobor.errors import FoborError, check
from fobor.inputs.datasets import folders
from fobor.inputs.datasets.crops import box_photos, item_photos
from fobor.inputs.datasets.folders import Layout, NoClassesError
from fobor.inputs.datasets.layouts import find_layout
from fobor.inputs.datasets.naming import UNKNOWN, class_name, find_class, is_session, is_unknown, same_name
from fobor.inputs.photos.boxes import Box
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.walk import Walk, check_exists, forbidden
from fobor.inputs.video.sources import SUFFIXES, is_video_name
from fobor.system.files import PathLike
from fobor.system.progress import log

MAX_CLASSES = 25_000
CLASSES_SHOWN = 50


@dataclass(frozen=True)
class Listed:
    """A photo's file, or a `box` of it, or a clip. `name` is its path within its split. An unknown's `label` is -1."""

    path: str
    name: str
    label: int
    val: bool = False
    box: Box | None = None


@dataclass(frozen=True)
class Dataset:
    """The files to train on.

    `photos` are known ones. `unknown` are examples of unknowns, from a folder or a label of that name.
    """

    root: Path
    classes: tuple[str, ...]
    photos: list[Listed]
    unknown: list[Listed] = field(default_factory=list)

    def cropped(self, preprocessing: Preprocessing) -> Dataset:
        """With photos in place of its boxes and clips."""
        photos = cropped(self.photos, preprocessing)
        for label in {photo.label for photo in self.photos} - {photo.label for photo in photos if not photo.val}:
            raise no_photo(self.root / self.classes[label], "no item passes in its clips, or no box holds a picture")
        return replace(self, photos=photos, unknown=cropped(self.unknown, preprocessing))


def cropped(listed: list[Listed], preprocessing: Preprocessing) -> list[Listed]:
    """The photos as they are, a crop for each box, and for each clip the views of its items."""
    boxes, photos = box_photos(((each.path, each.box) for each in listed if each.box), preprocessing), []
    for each in listed:
        if each.box:
            paths = [boxes[each.path, each.box]] if (each.path, each.box) in boxes else []
        elif is_video_name(each.path):
            paths = item_photos(each.path, preprocessing)
        else:
            photos.append(each)
            continue
        folder = os.path.dirname(each.name)
        photos += [Listed(path, os.path.join(folder, os.path.basename(path)), each.label, each.val) for path in paths]
    return photos


def with_clips(items: bool) -> AbstractContextManager[object]:
    """Within this block, class folders may hold clips if `items` is true."""
    return folders.clip_suffixes.set(SUFFIXES if items else ())


def read_classes(data: PathLike, val: PathLike | None, shots: int | None, seed: int) -> Dataset:
    """The classes of a data set in any layout that `find_layout` knows. `shots` samples that many photos a class."""
    layout = find_layout(Path(data))
    root, classes = layout.root, tuple(sorted(name for name in layout.train if not is_unknown(name)))
    check(bool(classes), f'{root} holds only photos called "unknown". Add those of the classes to know.')
    check(len(classes) <= MAX_CLASSES, f"{root} has {len(classes)} classes, and the limit is {MAX_CLASSES}.")
    photos = []
    for label, name in enumerate(classes):
        photos += _sample(_boxed(layout, name, _list(root, layout.train[name], label, required=True)), shots, seed)
    if layout.train[classes[0]][0].is_dir() and (loose := folders.loose_photos(root)):
        log.info("Left out %d photos that lie in %s itself, outside the class folders.", loose, root)
    unknown = [photo for name in layout.train if is_unknown(name) for photo in of_class(layout, name)]

    labels = {same_name(name): label for label, name in enumerate(classes)}
    held_out = _validation(layout, Path(val) if val else None, labels)
    val_root = held_out.root
    for name in held_out.train:
        listed = of_class(held_out, name, labels.get(same_name(name), -1), val=True)
        check(
            not listed or is_unknown(name) or same_name(name) in labels,
            f'"{name}" in {val_root} is not one of the training classes. Put examples of unknowns under "unknown".',
        )
        (unknown if is_unknown(name) else photos).extend(listed)
    check(
        not val or any(photo.val for photo in photos), f"{val} has no photo of these classes. Lay it out as {root} is."
    )
    dataset = Dataset(root, classes, photos, unknown)
    log.info("%s", _describe(dataset, val_root))
    return dataset


def photos_by_class(
    path: PathLike, classes: Sequence[str], preprocessing: Preprocessing | None = None
) -> dict[str, list[str]]:
    """The files to teach a detector that knows `classes`, from a data set in any layout or from one class's folder.

    A class that the detector knows is spelled as in `classes`. Examples of unknowns are under `UNKNOWN`.
    Boxes and items are cropped for that `preprocessing`.
    """
    check_exists(root := Path(path))
    layout = _one_class(root, classes) or find_layout(root, classes)
    if layout.val or layout.val_source:
        log.info("Left out the validation split of %s. `fobor calibrate` takes such photos.", root)
    found: dict[str, list[str]] = {}
    for name, photos in cropped_classes(layout, preprocessing or Preprocessing()).items():
        found.setdefault(UNKNOWN if is_unknown(name) else find_class(name, classes) or name, []).extend(photos)
    names = [name for name in found if name != UNKNOWN]
    if names and all(map(is_session, names)) and not any(map(is_session, classes)):
        raise FoborError(
            f'"{names[0]}" in {layout.root} looks like a camera or a session, not a class. '
            "Put its photos in a folder named after their class, and pass the folder above that."
        )
    return found


def cropped_classes(layout: Layout, preprocessing: Preprocessing) -> dict[str, list[str]]:
    """The photos of each of a layout's training classes that has any."""
    names, found = list(layout.train), dict[str, list[str]]()
    listed = [photo for label, name in enumerate(names) for photo in of_class(layout, name, label)]
    for photo in cropped(listed, preprocessing):
        found.setdefault(names[photo.label], []).append(photo.path)
    return found


def of_class(layout: Layout, name: str, label: int = -1, val: bool = False) -> list[Listed]:
    return _boxed(layout, name, _list(layout.root, layout.train[name], label, val))


def _boxed(layout: Layout, name: str, photos: list[Listed]) -> list[Listed]:
    return [replace(each, box=box) for each in photos for box in layout.boxes.get((name, Path(each.path)), [None])]


def _one_class(root: Path, classes: Sequence[str]) -> Layout | None:
    """A folder that is named after a known class holds photos of it, whatever its subfolders are called."""
    name = class_name(Path(os.path.abspath(root)))
    if not root.is_dir() or not (is_unknown(name) or find_class(name, classes)):
        return None
    inner = [] if is_unknown(name) else [class_name(folder) for folder in folders.subfolders(root)]
    if any(find_class(each, classes) for each in inner):
        return None
    check(not any(map(is_unknown, inner)), f'{root} is a class, but holds a folder called "unknown". Move that out.')
    train, val = (inner and folders.find_splits(root)) or (root, None)
    return Layout(root, {name: [train]}, val_source=val)


def _validation(layout: Layout, asked: Path | None, labels: dict[str, int]) -> Layout:
    if source := asked or layout.val_source:
        try:
            return find_layout(source, list(labels))
        except NoClassesError:
            if asked:
                raise
            log.warning("Left out %s: its photos have no classes.", source)
    return replace(layout, train=layout.val)


def _describe(dataset: Dataset, val_root: Path) -> str:
    counts, classes = Counter(photo.label for photo in dataset.photos if not photo.val), dataset.classes
    shown = [f"{name} ({counts[label]})" for label, name in enumerate(classes[:CLASSES_SHOWN])]
    more = [f"and {len(classes) - CLASSES_SHOWN} more"] * (len(classes) > CLASSES_SHOWN)
    kinds = {"boxes" if each.box else "clips" if is_video_name(each.path) else "photos" for each in dataset.photos}
    lines = [f"Classes in {dataset.root}, with their {' and '.join(sorted(kinds))}: {', '.join(shown + more)}."]
    if held_out := len(dataset.photos) - counts.total():
        lines.append(f"{held_out} validation photos in {val_root} are for the threshold.")
    if dataset.unknown:
        lines.append(f"{len(dataset.unknown)} photos are examples of unknowns.")
    return " ".join(lines)


def read_unlabelled(data: PathLike, val: PathLike | None, shots: int | None, seed: int) -> Dataset:
    """Known photos for a classifier, in any layout. `shots` samples that many from each folder."""
    root, found_val = folders.find_wrapped_splits(Path(data)) or (Path(data), None)
    val_root = Path(val) if val else found_val
    if root != Path(data):
        log.info("%s holds splits: training on %s.", data, root)
    by_folder: dict[str, list[Listed]] = {}
    unknown = []
    for photo in _list(root, [root], -1, required=True) + (
        _list(val_root, [val_root], -1, True, bool(val)) if val_root else []
    ):
        if any(map(is_unknown, Path(photo.name).parent.parts)):
            unknown.append(photo)
        else:
            by_folder.setdefault(os.path.dirname(photo.path), []).append(photo)
    photos = [
        photo for listed in by_folder.values() for photo in _sample(listed, None if listed[0].val else shots, seed)
    ]
    check(any(not photo.val for photo in photos), f'{root} holds only photos called "unknown". Add known ones.')
    return Dataset(root, (), photos, unknown)


def _list(root: Path, paths: list[Path], label: int, val: bool = False, required: bool = False) -> list[Listed]:
    walk = Walk(paths, also=folders.clip_suffixes.get())
    photos = [Listed(path, os.path.relpath(path, root), label, val) for path in walk]
    if walk.forbidden:
        raise forbidden(walk.forbidden[0])
    if required and not photos:
        raise no_photo(paths[0], walk.describe_skipped() or "it is empty")
    if walk.skipped:
        log.info("Skipped in %s, as not photos: %s.", paths[0], walk.describe_skipped())
    return photos


def no_photo(folder: Path, detail: str) -> FoborError:
    remedy = f"files to {folder}, or remove the folder" if folder.is_dir() else "files of it, or remove the class"
    hint = " To learn from clips, pass --items." * any(f" {suffix}" in detail for suffix in SUFFIXES)
    return FoborError(
        f'class "{folder.name}" has no readable photo ({detail}). Add JPEG, PNG, WebP, TIFF or HEIC {remedy}.{hint}'
    )


def _sample(photos: list[Listed], shots: int | None, seed: int) -> list[Listed]:
    if shots is None or len(photos) <= shots:
        return photos
    return [photos[index] for index in sorted(random.Random(seed).sample(range(len(photos)), shots))]
