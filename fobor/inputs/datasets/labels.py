"""The labels files of a data set: finding them, reading each by its format, and giving each photo its one class."""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from fobor.errors import FoborError, check
from fobor.inputs.datasets import exports, tables
from fobor.inputs.datasets.index import LabelRow, Labels, PhotoIndex
from fobor.inputs.datasets.naming import is_annotation, is_unlabelled, plain_split, same_name, split_of
from fobor.inputs.photos.boxes import Box
from fobor.inputs.photos.walk import Walk, forbidden
from fobor.inputs.text_files import read_text
from fobor.system.progress import log

# For each suffix, the readers of labelling tools' exports. A file that none of them takes is tried as a table.
EXPORTS: dict[str, tuple[Callable[[Any, Path, PhotoIndex], list[LabelRow] | None], ...]] = {
    ".json": (exports.coco, exports.label_studio, exports.labelme),
    ".xml": (exports.cvat, exports.pascal_voc),
    ".txt": (exports.yolo,),
}
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
SUFFIXES = (".csv", ".tsv", ".jsonl", *EXPORTS, *SPREADSHEETS)
LABEL_WORDS = re.compile(r"label|class|categor|annot|attributes|\btags?\b", re.IGNORECASE)
NO_LABEL = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null"}


class LabelledPhoto(NamedTuple):
    """A labelled photo. `where` is the row that says so."""

    label: str
    split: str | None
    where: str


class LabelFiles:
    """The labels in all files under a folder, or in one file.

    `faults` are the errors of files that plainly label these photos but can't be read.
    `doubts` are the errors of files that may label them, and matter only if no other file does.
    """

    def __init__(self, source: Path) -> None:
        self._source, root = source, source
        if source.is_file():
            root = source.absolute().parents[1] if is_annotation(source.absolute().parent.name) else source.parent
        self._walk = Walk([root], also=SUFFIXES)
        paths = list(self._walk)
        self.index = PhotoIndex(root, [path for path in paths if not path.lower().endswith(SUFFIXES)])
        self.faults: list[FoborError] = []
        self.doubts: list[FoborError] = []
        files = [Path(path) for path in paths if path.lower().endswith(SUFFIXES)]
        files = [source] if source.is_file() else [file for file in files if "submission" not in file.stem.lower()]
        usable = [labels for labels in map(self._try, files) if labels and labels.rows]
        self.files = [labels for labels in usable if labels.is_stated] or usable

    def check_readable(self) -> None:
        if errors := self.faults or (not self.files and self.doubts):
            raise errors[0]

    def _try(self, path: Path) -> Labels | None:
        suffix = path.suffix.lower()
        is_named = path == self._source or "label" in path.stem.lower() or plain_split(path.stem) == "train"
        try:
            if labels := _read(path, self.index):
                return labels
        except FoborError as error:
            names_a_photo, speaks_of_labels = self._glance(path)
            if names_a_photo and speaks_of_labels and split_of(path.stem) != "test":
                self.faults.append(error)
            elif names_a_photo or is_named:
                self.doubts.append(error)
            return None
        if suffix in (".json", ".jsonl", ".xml") and all(self._glance(path)):
            cause = (
                f"{path} seems to label these photos, in a form that fobor does not read. Export them as CSV or COCO"
            )
        elif path == self._source or (is_named and suffix in (".csv", ".tsv")):
            cause = f"no row of {path} has both a photo that is under {self.index.root} and a label. Mend it"
        else:
            return None
        self.doubts.append(FoborError(f"{cause}, or move it away."))
        return None

    def _glance(self, path: Path) -> tuple[bool, bool]:
        """Whether the start of a file, in any form, names one of the photos, and whether it speaks of labels."""
        start = ""
        with suppress(OSError), path.open("rb") as file:
            start = file.read(2**20).replace(b"\0", b"").decode(errors="replace")
        cells = re.split(r"""[\n\r\t"'<>,;=]""", start)
        names = (name for cell in cells for name in (cell.strip(), *cell.split()[:1]) if not name.isdigit())
        names_a_photo = self.index.own_name(path) or any(self.index.find(name, path) for name in names)
        pattern = exports.YOLO_LINE if path.suffix.lower() == ".txt" else LABEL_WORDS
        return bool(names_a_photo), bool(pattern.search(start))

    def labels_by_photo(self) -> dict[str, set[str]]:
        """Every label that each photo is given, with no check."""
        labels: dict[str, set[str]] = {}
        for file in self.files:
            for row in file.rows:
                if row.label and len(paths := self.index.find(row.file, file.path)) == 1:
                    labels.setdefault(paths[0], set()).add(row.label)
        return labels

    def entries(self) -> dict[tuple[str, Box | None], LabelledPhoto]:
        """Each labelled photo or box with its class. Its split is what its row, its folder or the file's name says."""
        rows = [(file.path, row) for file in self.files for row in file.rows]
        spelling = _one_spelling([row.label for _, row in rows])
        found: dict[tuple[str, Box | None], LabelledPhoto] = {}
        absent: list[LabelledPhoto] = []
        for path, row in rows:
            if not (label := spelling[row.label]):
                continue
            where = f"{row.place} of {path}" if row.place else str(path)
            split = row.split or (None if self.index.own_name(path) else split_of(path.stem))
            photos = self.index.find(row.file, path)
            photos = [photo for photo in photos if self._folder_split(photo) == (split or "train")] or photos
            if not photos:
                absent.append(LabelledPhoto(label, split, f"{row.file} in {where}"))
                continue
            check(
                len(photos) == 1, f'"{row.file}" in {where} could be {" or ".join(photos[:2])}. Write its whole path.'
            )
            entry = LabelledPhoto(label, row.split or self._folder_split(photos[0]) or split, where)
            earlier = found.get((photos[0], row.box), entry)
            check(
                earlier.label == label,
                f'{photos[0]} is "{earlier.label}" in {earlier.where} and "{label}" in {where}. Give it one class, or '
                "export its boxes as Pascal VOC, COCO or YOLO. Of two labels files, pass the one to use.",
            )
            found[photos[0], row.box] = earlier if earlier.split else entry
        self._report(found, absent)
        return dict(sorted(found.items(), key=lambda pair: pair[0][0]))

    def _report(self, found: dict[tuple[str, Box | None], LabelledPhoto], absent: list[LabelledPhoto]) -> None:
        if absent and self._walk.forbidden:
            raise forbidden(self._walk.forbidden[0])
        present, first = {entry.label for entry in found.values()}, self.files[0].path
        for entry in absent:
            check(
                entry.label in present or entry.split == "test",
                f'no photo of "{entry.label}" is under {self.index.root}, such as {entry.where}. '
                "Add them, or remove their rows.",
            )
        check(bool(found), f"{first} gives no photo a label. Fill in its column of labels.")
        log.info("The classes come from %s%s.", first, f" and {len(self.files) - 1} more" * (len(self.files) > 1))
        if absent:
            log.warning("Left out %d rows with no photo, such as %s.", len(absent), absent[0].where)
        labelled = {photo for photo, _ in found}
        if rest := [path for path in self.index.paths if path not in labelled]:
            log.info("Left out %d photos that have no label, such as %s.", len(rest), rest[0])

    def _folder_split(self, photo: str) -> str | None:
        folders = Path(os.path.relpath(photo, self.index.root)).parent.parts
        return next(filter(None, map(plain_split, folders)), None)


def _read(path: Path, index: PhotoIndex) -> Labels | None:
    suffix = path.suffix.lower()
    check(suffix not in SPREADSHEETS, f"{path} can't be read. Save it as CSV, or move it away.")
    with tables.naming_damage(path):
        data = ElementTree.parse(path).getroot() if suffix == ".xml" else read_text(path)
        data = json.loads(data) if suffix == ".json" and isinstance(data, str) else data
        for reader in EXPORTS.get(suffix, ()):
            if (rows := reader(data, path, index)) is not None:
                return Labels(path, [row._replace(file=str(row.file), label=str(row.label)) for row in rows])
        if suffix == ".xml" or (suffix == ".json" and index.own_name(path)):
            return None
        sheet = tables.sheet_of(data, path, index)
    # A result file that merely lies among the photos holds guesses, which nobody has asked to learn.
    return Labels(path, []) if tables.result_headings(sheet) else tables.read_table(sheet, path, index)


def _one_spelling(cells: list[str]) -> dict[str, str]:
    """Map each label to the commonest spelling of its class, or to nothing if it means that there is no label.

    People type "Hex bolt" and "hex  bolt." for one class, and programs write 3 and 3.0. Single letters keep their case.
    """
    commonest, spelling = dict.fromkeys(NO_LABEL, ""), {}
    for cell, _ in Counter(cells).most_common():
        label = re.sub(r"^(\d+)\.0$", r"\1", " ".join(same_name(cell).split()))
        key = unicodedata.normalize("NFKC", label).rstrip(".")
        label = "" if is_unlabelled(label) else label
        spelling[cell] = commonest.setdefault(key.casefold() if len(key) > 1 else key, label)
    return spelling
