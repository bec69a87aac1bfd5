"""Where a data set keeps its classes: under wrapper folders, in splits, or in a labels table."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from fobor.errors import FoborError, check
from fobor.inputs.datasets import naming
from fobor.inputs.datasets.naming import beside_split, class_name, is_unknown, plain_split, same_name, split_of
from fobor.inputs.datasets.tables import SUFFIXES, PhotoIndex, Table
from fobor.inputs.photos.walk import SORTED_MARK, Walk, is_passed_over, is_photo_name
from fobor.system.progress import log

# A wrapper may hold a cover picture or two. A folder with more photos of its own is a class.
STRAY_PHOTOS = 2
# What the one class of an inspection data set is called. Its subfolders are not classes.
NORMAL_NAMES = {"good", "ok", "normal", "pass"}
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")

# Each class's folders or files.
Classes = dict[str, list[Path]]


class NoClassesError(FoborError):
    """Photos are there, with nothing that says what they show."""


@dataclass
class Layout:
    """`train` and `val` can hold a class called unknown. `val_source` is a split that is still to be read."""

    root: Path
    train: Classes
    val: Classes = field(default_factory=dict)
    val_source: Path | None = None


def subfolders(root: Path) -> list[Path]:
    check(root.is_dir(), f"{root} is not a folder. Give one that holds a folder of photos for each class.")
    return sorted(path for path in root.iterdir() if path.is_dir() and not is_passed_over(str(path)))


def find_layout(root: Path, expected: Collection[str] = ()) -> Layout:
    """`expected` are the training classes, when `root` holds validation photos."""
    if root.is_file() and root.suffix.lower() in SUFFIXES:
        table = Table.open(root, PhotoIndex(root.parent))
        if not table:
            raise FoborError(_unusable(root))
        return _from_tables(table)
    if (root / SORTED_MARK).exists():
        return _sorted_layout(root)
    if any(same_name(class_name(folder)) in expected for folder in subfolders(root)):
        return Layout(root, _by_folder(subfolders(root)))
    try:
        layout = _from_folders(root, expected)
    except NoClassesError:
        if tables := _tables(root, needed=True):
            return _choose_table(tables)
        _refuse_unusable_table(root)
        raise
    if len(layout.train) == 1 and layout.root == root and not _tables(root, needed=False):
        _refuse_unusable_table(root)
    tables = [table for table in _tables(root, needed=False) if _disagrees(table, layout)]
    if tables and len(layout.train) > 1 and not all(map(naming.is_session, layout.train)):
        raise FoborError(
            f"{tables[0].path} and the folders in {layout.root} give different classes. "
            f"To use the table, pass {tables[0].path}. To use the folders, move the table away."
        )
    return _choose_table(tables) if tables else layout


def _sorted_layout(root: Path) -> Layout:
    """What serve-batch has sorted and a person has put right, who may make a class's folder beside `known` too."""
    known, layout = root / naming.VERDICT_FOLDERS["known"], Layout(root, {})
    beside = [
        folder
        for folder in subfolders(root)
        if folder.name not in naming.VERDICT_FOLDERS.values() or is_unknown(folder.name)
    ]
    for folder in filter(_has_photos, [*(subfolders(known) if known.is_dir() else ()), *beside]):
        layout.train.setdefault(class_name(folder), []).append(folder)
    if known.is_dir() and (loose := _loose_photos(known)):
        log.warning("Left out %d photos that lie in %s itself. Move each into its class's folder.", loose, known)
    return layout


def find_splits(root: Path) -> tuple[Path, Path | None] | None:
    """The training and validation folders, if `root` holds splits."""
    folders = [folder for folder in subfolders(root) if not is_unknown(folder.name)]
    named = [folder for folder in folders if split_of(folder.name) and not naming.is_annotation(folder.name)]
    # "bullet_train" and "test_tube" are classes. Splits are named alike, or hold the same class folders.
    splits = [folder for folder in named if any(_are_splits(folder, other) for other in named)]
    if not splits:
        lone = next((folder for folder in named if plain_split(folder.name) == "train" and _is_nested(folder)), None)
        others = (
            [f for f in folders if f != lone and not naming.is_annotation(f.name) and _has_photos(f)] if lone else []
        )
        if lone and len(others) == 1 and not _is_nested(others[0]):
            raise FoborError(f'{lone} may be a split or a class. Pass {lone}, or if it is a class, call it "trains".')
        return (lone, None) if lone and not others else None
    trains, vals = ([f for f in splits if split_of(f.name) == kind and _has_photos(f)] for kind in ("train", "val"))
    trains = [folder for folder in trains if folder.name.lower() in ("train", "training")] or trains
    check(
        len(trains) == 1,
        f"{root} holds splits, with {len(trains) or 'none'} for training. Pass the one to train on, such as "
        f"{(trains or splits)[0]}.",
    )
    return trains[0], next(iter(vals), None)


def _are_splits(one: Path, other: Path) -> bool:
    if split_of(one.name) == split_of(other.name):
        return False
    return beside_split(one.name) == beside_split(other.name) or bool(_names_in(one) & _names_in(other))


def _from_folders(root: Path, expected: Collection[str]) -> Layout:
    unknown = [folder for folder in subfolders(root) if is_unknown(folder.name)]
    folders = [folder for folder in subfolders(root) if folder not in unknown]
    if splits := find_splits(root):
        layout = find_layout(splits[0], expected)
        layout.val_source = splits[1] or layout.val_source
    elif wrapper := _wrapper(folders):
        layout = find_layout(wrapper, expected)
    elif len(folders) > 1 and all(find_splits(folder) or _names_in(folder) == {"train"} for folder in folders):
        layout = _splits_within_classes(root, folders)
    else:
        _check_classes(root, folders)
        layout = Layout(root, _by_folder(folders))
    for folder in unknown:
        layout.train.setdefault(naming.UNKNOWN, []).append(folder)
    return layout


def _wrapper(folders: list[Path]) -> Path | None:
    """The only folder with photos, if the classes lie further down in it."""
    full = list(islice((f for f in folders if _has_photos(f) and not _is_beside_photos(f, folders)), 2))
    if len(full) != 1 or full[0].name.lower() in NORMAL_NAMES:
        return None
    if len(subfolders(full[0])) == 0 or _loose_photos(full[0]) > STRAY_PHOTOS:
        return full[0] if any(table.names_its_labels for table in _tables(full[0], needed=False)) else None
    inner = [folder for folder in subfolders(full[0]) if _has_photos(folder)]
    is_one_class = all(naming.is_session(f.name) or (naming.is_container(f.name) and not _is_nested(f)) for f in inner)
    if is_one_class and not _tables(full[0], needed=False) and not _shared_classes(inner):
        return None
    return full[0]


def _is_beside_photos(folder: Path, folders: list[Path]) -> bool:
    """Masks beside images are annotations. Beside gloves, they are a class."""
    return naming.is_annotation(folder.name) and any(naming.is_container(other.name) for other in folders)


def _splits_within_classes(root: Path, folders: list[Path]) -> Layout:
    """Such as bolts/train beside bolts/test. Where those hold classes in turn, each folder is a data set."""
    layout = Layout(root, {})
    for folder in folders:
        train, val = find_splits(folder) or (subfolders(folder)[0], None)
        check(not _is_nested(train), f"{root} holds several data sets. Pass one of them, such as {folder}.")
        layout.train[class_name(folder)] = [train]
        layout.val |= {class_name(folder): [val]} if val else {}
    return layout


def _check_classes(root: Path, folders: list[Path]) -> None:
    """Refuse folders whose names say that they are not classes."""
    if shared := _shared_classes(folders):
        advice = f'holds the same folders, such as "{shared[0]}". If those are the classes, pass {folders[0]}'
        check(not all(map(_is_no_class, folders)), f"each folder in {root} {advice}, or merge them.")
        log.warning("Each folder in %s %s.", root, advice)
    full = (folder for folder in folders if _has_photos(folder) and not _is_beside_photos(folder, folders))
    if not folders or (any(map(_has_photos, folders)) and all(naming.is_container(folder.name) for folder in full)):
        raise NoClassesError(
            f"{root} has no class folders. Put the photos of each class in a folder of its own, such as "
            f'{root / "bolts"}, or add a labels.csv of "file,label" rows.'
        )


def _shared_classes(folders: list[Path]) -> list[str]:
    """Names that could be classes, if each of these folders has several such subfolders in common."""
    if len(folders) < 2 or not all(map(_is_nested, folders)):
        return []
    shared = sorted(name for name in set.intersection(*map(_names_in, folders)) if not _is_no_class(Path(name)))
    return shared if len(shared) > 1 else []


def _is_no_class(folder: Path) -> bool:
    return naming.is_session(folder.name) or naming.is_container(folder.name)


def _tables(root: Path, needed: bool) -> list[Table]:
    """The labels tables in `root`, or in a folder of annotations in it. Faults count only if one is `needed`."""
    places = [root, *(folder for folder in subfolders(root) if naming.is_annotation(folder.name))]
    files = [
        path
        for place in places
        for path in sorted(place.glob("[!.]*"))
        if path.suffix.lower() in SUFFIXES and path.is_file()
    ]
    index = PhotoIndex(root) if files else None
    # A text file for each photo, as detection data sets have, is no table.
    files = [path for path in files if index and (path.suffix.lower() == ".csv" or not index.find(path.stem))]
    tables, faults = [], []
    for path in files:
        try:
            tables.append(index and Table.open(path, index))
        except FoborError as fault:
            faults.append(fault)
    usable = [table for table in tables if table and not table.is_results]
    if needed and faults and not usable:
        raise faults[0]
    return usable


def _refuse_unusable_table(root: Path) -> None:
    """A file that is named as a labels table, but can't serve as one, is the likely cause of there being no classes."""
    for path in sorted(root.glob("[!.]*")):
        if "label" in path.stem.lower() or plain_split(path.stem) == "train":
            check(path.suffix.lower() not in SPREADSHEETS, f"{path} can't be read. Save it as CSV, or move it away.")
            check(path.suffix.lower() not in (".csv", ".tsv"), _unusable(path))


def _unusable(table: Path) -> str:
    return f"no row of {table} has both a photo that is under {table.parent} and a label. Mend it, or move it away."


def _disagrees(table: Table, layout: Layout) -> bool:
    """Whether a table with a column of labels groups the photos otherwise than the class folders do."""
    if not (table.names_its_labels or len(layout.train) == 1) or split_of(table.path.stem) in ("val", "test"):
        return False
    folder_of = {path: name for name, paths in layout.train.items() for path in paths}
    if not all(path.is_dir() for path in folder_of):  # a table further down gave the classes
        return False
    with suppress(FoborError):
        pairs = {
            (folder_of[parent], entry.label)
            for entry in table.entries("train")
            for parent in Path(entry.path).parents
            if parent in folder_of
        }
        names, labels = ({pair[side] for pair in pairs} for side in (0, 1))
        return not names & labels and len(pairs) > min(len(names), len(labels))
    return len(layout.train) == 1 and table.names_its_labels  # its fault is then reported


def _choose_table(tables: list[Table]) -> Layout:
    trains, vals, plain = ([t for t in tables if split_of(t.path.stem) == kind] for kind in ("train", "val", None))
    chosen = trains or [table for table in plain if "submission" not in table.path.stem.lower()] or tables
    chosen = [table for table in chosen if table.names_its_labels] or chosen
    check(len(chosen) == 1, f"{chosen[0].path} and {chosen[-1].path} both label these photos. Pass the one to use.")
    return _from_tables(chosen[0], next((table for table in vals if table is not chosen[0]), None))


def _from_tables(table: Table, val: Table | None = None) -> Layout:
    entries = table.entries("train") + (val.entries("val") if val else [])
    # With no training photos, the user has named this table for the photos that it has.
    own = "train" if any(entry.split == "train" for entry in entries) else None
    layout = Layout(table.index.folder, {})
    for entry in entries:
        if own is None or entry.split != "test":
            classes = layout.val if own and entry.split == "val" else layout.train
            classes.setdefault(entry.label, []).append(Path(entry.path))
    check(bool(layout.train), f"{table.path} gives no photo a label. Fill in its column of labels.")
    log.info("The classes come from %s.", table.path)
    listed = {entry.path for entry in entries}
    if rest := [path for path in table.index.paths if os.path.normpath(path) not in listed]:
        log.info("Left out %d photos that it gives no label, such as %s.", len(rest), rest[0])
    return layout


def _by_folder(folders: list[Path]) -> Classes:
    return {class_name(folder): [folder] for folder in folders}


def _names_in(folder: Path) -> set[str]:
    return {child.name for child in subfolders(folder)}


def _has_photos(folder: Path) -> bool:
    return next(iter(Walk([folder])), None) is not None


def _loose_photos(folder: Path) -> int:
    return sum(is_photo_name(name) and not name.startswith(".") for name in os.listdir(folder))


def _is_nested(folder: Path) -> bool:
    return _loose_photos(folder) <= STRAY_PHOTOS and any(map(_has_photos, subfolders(folder)))


def unwrapped(root: Path) -> Path:
    """`root`, or the folder of splits that lone folders in it lead down to."""
    inner = root
    while not find_splits(inner):
        if not (wrapper := _wrapper(subfolders(inner))):
            return root
        inner = wrapper
    return inner
