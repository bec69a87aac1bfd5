"""The ways in which folders alone can give a data set's classes."""

import os
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from fobor.errors import FoborError, check
from fobor.inputs.datasets import naming
from fobor.inputs.datasets.naming import beside_split, class_name, find_class, is_unknown, plain_split, split_of
from fobor.inputs.photos.boxes import Box
from fobor.inputs.photos.walk import SORTED_MARK, Walk, forbidden, is_passed_over, is_photo_name, may_be_folder
from fobor.system.progress import log

# A folder that wraps a data set may hold a cover picture or two. A folder with more photos of its own is a class.
STRAY_PHOTOS = 2
# What the one class of an inspection data set is called. Its subfolders are not classes.
NORMAL_NAMES = {"good", "ok", "normal", "pass"}

# While a data set of items is read, the files with these suffixes count as photos do.
clip_suffixes: ContextVar[tuple[str, ...]] = ContextVar("clip_suffixes", default=())

# Each class's folders or files.
type Classes = dict[str, list[Path]]


class NoClassesError(FoborError):
    """Photos are there, with no folders that say what they show."""


@dataclass
class Layout:
    """Where each class's photos are, those called unknown included. `val_source` is a split that is not read yet.

    `boxes` are a class's parts of a photo, where that is not learned whole. Only `eval` reads `test`.
    """

    root: Path
    train: Classes
    val: Classes = field(default_factory=dict)
    val_source: Path | None = None
    test: Classes = field(default_factory=dict)
    boxes: dict[tuple[str, Path], list[Box]] = field(default_factory=dict)


def read_folders(root: Path, expected: Sequence[str] = ()) -> Layout:
    """Read `root` by the most specific of `LAYOUTS` that fits. `expected` are the classes that are known already."""
    inner = subfolders(root)
    unknown = [folder for folder in inner if is_unknown(folder.name)]
    unlabelled = [folder for folder in inner if naming.is_unlabelled(folder.name)]
    folders = [folder for folder in inner if folder not in unknown + unlabelled]
    layout = next(filter(None, (read(root, folders, expected) for read in LAYOUTS)), None)
    if not layout and (folders or not unknown):
        raise NoClassesError(
            f"{root} has no class folders. Put the photos of each class in a folder of its own, such as "
            f'{root / "bolts"}, or add a labels.csv of "file,label" rows.'
        )
    layout = layout or Layout(root, {})
    for folder in filter(has_photos, unknown):
        layout.train.setdefault(naming.UNKNOWN, []).append(folder)
    for folder in unlabelled:
        log.warning("Left out %s, since its name says that its photos have no class.", folder)
    return layout


def _sorted(root: Path, folders: list[Path], expected: Sequence[str]) -> Layout | None:
    """What --sort-into made and a person has put right. They may have added a class's folder beside `known`."""
    if not os.path.exists(root / SORTED_MARK):
        return None
    known, layout = root / naming.VERDICT_FOLDERS["known"], Layout(root, {})
    beside = [folder for folder in folders if folder.name not in naming.VERDICT_FOLDERS.values()]
    for folder in filter(has_photos, [*(subfolders(known) if known in folders else ()), *beside]):
        layout.train.setdefault(class_name(folder), []).append(folder)
    if known in folders and (loose := loose_photos(known)):
        log.warning("Left out %d photos that lie in %s itself. Move each into its class's folder.", loose, known)
    return layout


def _known_classes(root: Path, folders: list[Path], expected: Sequence[str]) -> Layout | None:
    """A folder named after a class that is known already shows that the folders beside it are classes too."""
    fits = any(find_class(class_name(folder), expected) for folder in folders)
    return Layout(root, {class_name(folder): [folder] for folder in folders}) if fits else None


def _splits(root: Path, folders: list[Path], expected: Sequence[str]) -> Layout | None:
    """Such as train/bolts beside val/bolts."""
    if not (splits := find_splits(root)):
        return None
    layout = read_folders(splits[0], expected)
    layout.val_source = splits[1] or layout.val_source
    return layout


def _wrapped(root: Path, folders: list[Path], expected: Sequence[str]) -> Layout | None:
    """One folder that holds the rest, as an archive does."""
    return read_folders(wrapper, expected) if (wrapper := _wrapper(folders)) else None


def _splits_within_classes(root: Path, folders: list[Path], expected: Sequence[str]) -> Layout | None:
    """Such as bolts/train beside bolts/val. If those hold classes in turn, each outer folder is a data set."""
    if len(folders) < 2 or not all(find_splits(folder) or _names_in(folder) == {"train"} for folder in folders):
        return None
    layout = Layout(root, {})
    for folder in folders:
        train, val = find_splits(folder) or (folder / "train", None)
        check(not _is_nested(train), f"{root} holds several data sets. Pass one of them, such as {folder}.")
        layout.train[class_name(folder)] = [train]
        layout.val |= {class_name(folder): [val]} if val else {}
    return layout


def _class_folders(root: Path, folders: list[Path], expected: Sequence[str]) -> Layout | None:
    """A folder for each class, unless their names say that they are not classes."""
    if len(folders) > 1 and all(map(_is_nested, folders)):
        shared = sorted(name for name in set.intersection(*map(_names_in, folders)) if not _is_no_class(name))
        if len(shared) > 1:
            advice = f'holds the same folders, such as "{shared[0]}". If those are the classes, pass {folders[0]}'
            check(not all(_is_no_class(f.name) for f in folders), f"each folder in {root} {advice}, or merge them.")
            log.warning("Each folder in %s %s.", root, advice)
    full = (folder for folder in folders if has_photos(folder) and not _is_beside_photos(folder, folders))
    if not folders or (any(map(has_photos, folders)) and all(naming.is_container(folder.name) for folder in full)):
        return None
    return Layout(root, {class_name(folder): [folder] for folder in folders})


# Each reader gives None if it does not fit, and raises an error if the folders could be read in two ways.
LAYOUTS = (_sorted, _known_classes, _splits, _wrapped, _splits_within_classes, _class_folders)


def find_splits(root: Path) -> tuple[Path, Path | None] | None:
    """The training and validation folders, if `root` holds splits."""
    folders = [f for f in subfolders(root) if not (is_unknown(f.name) or naming.is_annotation(f.name))]
    named = [folder for folder in folders if split_of(folder.name)]
    # "bullet_train" and "test_tube" are classes. Splits are named alike, or hold the same class folders.
    splits = [folder for folder in named if any(_are_splits(folder, other) for other in named)]
    if not splits:
        lone = next((folder for folder in named if plain_split(folder.name) == "train" and _is_nested(folder)), None)
        others = [folder for folder in folders if lone and folder != lone and has_photos(folder)]
        if len(others) == 1 and not _is_nested(others[0]):
            raise FoborError(f'{lone} may be a split or a class. Pass {lone}, or if it is a class, call it "trains".')
        return (lone, None) if lone and not others else None
    trains, vals = ([f for f in splits if split_of(f.name) == kind and has_photos(f)] for kind in ("train", "val"))
    trains = [folder for folder in trains if folder.name.lower() in ("train", "training")] or trains
    check(
        len(trains) == 1,
        f"{root} holds splits, with {len(trains) or 'none'} for training. Pass the one to train on, such as "
        f"{(trains or splits)[0]}.",
    )
    return trains[0], next(iter(vals), None)


def find_wrapped_splits(root: Path) -> tuple[Path, Path | None] | None:
    """As `find_splits`, looking inside any lone folders."""
    if splits := find_splits(root):
        return splits
    return find_wrapped_splits(wrapper) if (wrapper := _wrapper(subfolders(root))) else None


def _are_splits(one: Path, other: Path) -> bool:
    if split_of(one.name) == split_of(other.name):
        return False
    return beside_split(one.name) == beside_split(other.name) or bool(_names_in(one) & _names_in(other))


def _wrapper(folders: list[Path]) -> Path | None:
    """The only folder with photos, if the classes lie further down in it."""
    full = list(islice((f for f in folders if has_photos(f) and not _is_beside_photos(f, folders)), 2))
    if len(full) != 1 or full[0].name.lower() in NORMAL_NAMES or not _is_nested(full[0]):
        return None
    # Subfolders that are only sessions or containers of photos are parts of one class.
    inner = [folder for folder in subfolders(full[0]) if has_photos(folder)]
    names = set.intersection(*map(_names_in, inner))
    parts = (naming.is_session(f.name) or (naming.is_container(f.name) and not _is_nested(f)) for f in inner)
    share_classes = len(inner) > 1 and sum(not _is_no_class(name) for name in names) > 1
    return None if all(parts) and not share_classes else full[0]


def _is_beside_photos(folder: Path, folders: list[Path]) -> bool:
    """A folder called masks holds annotations if it lies beside images, and is a class if it lies beside gloves."""
    return naming.is_annotation(folder.name) and any(naming.is_container(other.name) for other in folders)


def _is_no_class(name: str) -> bool:
    return naming.is_session(name) or naming.is_container(name)


def _is_nested(folder: Path) -> bool:
    return loose_photos(folder) <= STRAY_PHOTOS and any(map(has_photos, subfolders(folder)))


def _names_in(folder: Path) -> set[str]:
    return {child.name for child in subfolders(folder)}


def subfolders(root: Path) -> list[Path]:
    return sorted(root / e.name for e in _listing(root) if may_be_folder(e) and not is_passed_over(e.path))


def loose_photos(folder: Path) -> int:
    return sum(is_photo_name(entry.name) and not entry.name.startswith(".") for entry in _listing(folder))


def has_photos(folder: Path) -> bool:
    return next(iter(Walk([folder], also=clip_suffixes.get())), None) is not None


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except PermissionError:
        raise forbidden(folder) from None
    except OSError:
        raise FoborError(f"{folder} is not a folder. Give one that holds a folder of photos for each class.") from None
