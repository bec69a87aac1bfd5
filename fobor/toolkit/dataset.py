"""The user's class folders: which classes, which files, and what the classes are called."""

import csv
import os
import random
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fobor.errors import FoborError, check
from fobor.progress import log
from fobor.runtime.photos.walk import Walk, is_passed_over, read_lines
from fobor.storage import PathLike
from fobor.toolkit.prompts import words_of

TRAIN_NAMES = {"train", "training"}
VAL_NAMES = {"val", "valid", "validation"}
OTHER_SPLITS = {"test", "testing", "eval"}
COLUMN_MARKS = (",", ";", "|")
MAX_CLASSES = 25_000


@dataclass(frozen=True)
class Listed:
    """A photo's file. `name` is its path within its split; `label` is -1 where the class is not known."""

    path: str
    name: str
    label: int
    val: bool = False


@dataclass(frozen=True)
class Dataset:
    root: Path
    classes: tuple[str, ...]
    photos: list[Listed]


def subfolders(root: Path) -> list[Path]:
    check(root.is_dir(), f"{root} is not a folder. Give one that holds a folder of photos for each class.")
    return sorted(path for path in root.iterdir() if path.is_dir() and not is_passed_over(str(path)))


def class_name(folder: Path) -> str:
    """The folder's name, as text that can be stored: bytes that are not UTF-8 are spelled out."""
    return os.fsencode(folder.name).decode(errors="backslashreplace")


def same_name(name: str) -> str:
    """macOS and other systems spell one accented name in two ways."""
    return unicodedata.normalize("NFC", name)


def read_classes(data: PathLike, val: PathLike | None, shots: int | None, seed: int) -> Dataset:
    """A folder a class, or train/ and val/ folders that each hold those. `shots` samples that many photos a class."""
    root, val_root = _splits(Path(data), Path(val) if val else None)
    folders = subfolders(root)
    check(
        bool(folders),
        f"{root} has no class folders. Put the photos of each class in a folder of its own, such as {root / 'bolts'}.",
    )
    check(len(folders) <= MAX_CLASSES, f"{root} has {len(folders)} class folders, and the limit is {MAX_CLASSES}.")
    photos = []
    for label, folder in enumerate(folders):
        photos += _sample(_list(root, folder, label), shots, seed)
    if loose := sum(not path.is_dir() and not path.name.startswith(".") for path in root.iterdir()):
        log.info("Left out %d files that lie in %s itself, outside the class folders.", loose, root)
    classes = tuple(class_name(folder) for folder in folders)
    if val_root:
        labels = {same_name(name): label for label, name in enumerate(classes)}
        for folder in subfolders(val_root):
            name = same_name(class_name(folder))
            check(name in labels, f"{folder} is not one of the training classes. Validation photos must all be known.")
            photos += _list(val_root, folder, labels[name], val=True)
        check(any(photo.val for photo in photos), f"{val_root} has no class folders. Lay it out as {root} is.")
    return Dataset(root, classes, photos)


def read_unlabelled(data: PathLike, val: PathLike | None, shots: int | None, seed: int) -> Dataset:
    """Known photos for a classifier, in any layout. `shots` samples that many from each folder."""
    root, val_root = _splits(Path(data), Path(val) if val else None)
    by_folder: dict[str, list[Listed]] = {}
    for photo in _list(root, root, -1):
        by_folder.setdefault(os.path.dirname(photo.name), []).append(photo)
    photos = [photo for listed in by_folder.values() for photo in _sample(listed, shots, seed)]
    return Dataset(root, (), photos + (_list(val_root, val_root, -1, val=True) if val_root else []))


def _splits(root: Path, val: Path | None) -> tuple[Path, Path | None]:
    folders = {folder.name.lower(): folder for folder in subfolders(root)}
    train = [folder for name, folder in folders.items() if name in TRAIN_NAMES]
    vals = [folder for name, folder in folders.items() if name in VAL_NAMES]
    has_other_split = bool(vals or OTHER_SPLITS & set(folders))
    # A lone folder of photos called "train" is a class, beside "bus" and "tram".
    if not train or not (has_other_split or (len(folders) == 1 and subfolders(train[0]))):
        return root, val
    val = val or next(iter(vals), None)
    log.info("%s holds splits: training on %s%s.", root, train[0], f", with {val} for the threshold" if val else "")
    return train[0], val


def _list(root: Path, folder: Path, label: int, val: bool = False) -> list[Listed]:
    walk = Walk([folder])
    photos = [Listed(path, os.path.relpath(path, root), label, val) for path in walk]
    if not photos:
        raise no_photo(folder, walk.describe_skipped() or "it is empty")
    if walk.skipped:
        log.info("Skipped in %s, as not photos: %s.", folder, walk.describe_skipped())
    return photos


def no_photo(folder: Path, detail: str) -> FoborError:
    return FoborError(
        f'class "{folder.name}" has no readable photo ({detail}). '
        f"Add JPEG, PNG, WebP, TIFF or HEIC files to {folder}, or remove the folder."
    )


def _sample(photos: list[Listed], shots: int | None, seed: int) -> list[Listed]:
    if shots is None or len(photos) <= shots:
        return photos
    return [photos[index] for index in sorted(random.Random(seed).sample(range(len(photos)), shots))]


def read_words(classes: tuple[str, ...], path: PathLike | None) -> tuple[str, ...]:
    """The words for each class: from its folder's name, unless the file at `path` gives them."""
    given = _given_words(classes, path) if path else {}
    return tuple(words_of(given.get(same_name(name), name)) for name in classes)


def _given_words(classes: tuple[str, ...], path: PathLike) -> dict[str, str]:
    folders = [same_name(name) for name in classes]
    lines = [same_name(line) for line in read_lines(path) if not line.startswith("#") and line.strip(",;\t ")]
    if Path(path).suffix.lower() == ".json":
        try:
            lines = [
                f"{key}\t{value}" for key, value in msgspec.json.decode("".join(lines), type=dict[str, str]).items()
            ]
        except msgspec.DecodeError as error:
            raise FoborError(f'{path} must be like {{"folder": "words"}} ({error}).') from None
    # The longest name first, so that "pear 2" is not read as "pear" with the words "2".
    names = "|".join(re.escape(name) for name in sorted(folders, key=len, reverse=True))
    row = re.compile(rf"""(["']?)({names})\1(?: *([,;:=|\t])|\s+|$)(.*)""", re.IGNORECASE)
    spelled = {name.lower(): name for name in folders}
    given: dict[str, str] = {}
    strays = []
    for line in lines:
        if not (match := row.fullmatch(line)):
            strays.append(line)
            continue
        name = match[2] if match[2] in folders else spelled[match[2].lower()]
        # A spreadsheet may have further columns.
        cells = next(
            csv.reader([match[4]], delimiter=match[3] if match[3] in COLUMN_MARKS else "\t", skipinitialspace=True)
        )
        words = next((cell.strip("' ") for cell in cells if cell.strip()), name)
        check(given.setdefault(name, words) == words, f'{path} gives "{name}" two names. Keep one line for it.')
    if not given and len(lines) == len(folders) and not any(re.search(r"[,;:=\t]", line) for line in lines):
        by_number = sorted(folders, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name).lower())
        check(
            by_number == folders,
            f'the order of {path} is ambiguous for these folders. Write each line as "folder,words".',
        )
        return dict(zip(folders, lines, strict=True))
    unnamed = [name for name in folders if name not in given]
    strays = [line for line in strays if line != lines[0] or not given]  # the first line may be a header
    if unnamed and (strays or not given):
        raise FoborError(
            f'{path} has no line for the folder "{unnamed[0]}"'
            + (f', and "{strays[0]}" names no folder' if strays else "")
            + '. Write each line as "folder,words".'
        )
    return given
