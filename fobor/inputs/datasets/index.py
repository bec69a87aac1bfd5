"""Finding the photo that a row of a labels file means."""

import os
import re
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from fobor.inputs.datasets.naming import is_annotation, same_name, without_zeros
from fobor.inputs.photos.boxes import Box
from fobor.inputs.photos.walk import is_photo_name
from fobor.inputs.text_files import as_file_name, as_text


class LabelRow(NamedTuple):
    """One label of a photo or a box. `file` is what the labels file calls the photo, and `place` is such as "row 3"."""

    file: str
    label: str
    place: str = ""
    split: str | None = None
    box: Box | None = None


class Labels(NamedTuple):
    """What one file says. It `is_stated` if the file marks these as classes, as a column with no heading does not."""

    path: Path
    rows: list[LabelRow]
    is_stated: bool = True


class PhotoIndex:
    """The photos under a folder, found by a path from anywhere, by a file name, or by a name without its suffix."""

    def __init__(self, root: Path, paths: list[str]) -> None:
        self.root, self.paths = root, [os.path.normpath(path) for path in paths]
        self.class_names: dict[Path, dict[int, str]] = {}  # for each folder of YOLO's files, once it has been read

    def find(self, name: str, labels_file: Path) -> list[str]:
        """The photos whose paths share the longest ending with `name`, within the file's nearest folder of photos."""
        folder = next((folder for folder in labels_file.parents if folder in self._folders), self.root)
        if is_photo_name(name) and os.path.isfile(direct := os.path.join(folder, as_file_name(name))):
            return [os.path.normpath(direct)]
        parts, prefix = _parts(name), "" if folder == self.root else os.path.join(os.path.normpath(folder), "")
        for start in range(len(parts)):
            if found := [path for path in self._by_ending.get(tuple(parts[start:]), ()) if path.startswith(prefix)]:
                return found
        return []

    def own_name(self, labels_file: Path) -> str | None:
        """The name of the photo that a file is called after, as 7.txt is after 7.jpg."""
        name = as_text(os.path.relpath(labels_file.with_suffix(""), self.root))
        return name if self.find(name, labels_file) else None

    @cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[str]]:
        endings: dict[tuple[str, ...], list[str]] = {}
        for path in self.paths:
            *folders, name = _parts(as_text(os.path.relpath(path, self.root)))
            if not any(map(is_annotation, folders)):  # a mask has the name of its photo
                for start, last in product(range(len(folders) + 1), {name, without_zeros(os.path.splitext(name)[0])}):
                    endings.setdefault((*folders[start:], last), []).append(path)
        return endings

    @cached_property
    def _folders(self) -> set[Path]:
        inner = {Path(os.path.relpath(os.path.dirname(path) or ".", self.root)) for path in self.paths}
        kept = (folder for folder in inner if not any(map(is_annotation, folder.parts)))
        return {self.root / above for folder in kept for above in (folder, *folder.parents)}


def _parts(path: str) -> list[str]:
    parts = [part for part in re.split(r"[\\/]", same_name(path).lower()) if part not in ("", ".")]
    return [*parts[:-1], *map(without_zeros, parts[-1:])]
