"""A labels table: a row for each photo, with its file and its class."""

import csv
import io
import json
import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import islice, product, takewhile
from pathlib import Path

from fobor.errors import FoborError, check
from fobor.inputs.datasets.naming import plain_split, same_name, split_of, words_in
from fobor.inputs.photos.walk import Walk, is_photo_name, read_text
from fobor.system.progress import log

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json")
DELIMITERS = ",;\t| "
SAMPLE_ROWS = 2000
# Headings, with their words run together. The first kind of label heading that a table has wins.
LABEL_HEADINGS = (
    r"labels?(name)?|class(es)?(name|label)?|category(name)?",
    r"(label|class|category)(id|idx|index)|target|species|breed|diagnosis|dx|defect(type)?|choice|tag|type|y",
)
FILE_HEADING = r"(file|image|img|photo|picture)?(file)?(name|path|id)?"
SPLIT_HEADING = r"(data)?(split|set)|subset|partition|usage"
MEASUREMENT = r"-?\d+[.,]\d*[1-9]\d*|\d{1,4}[-/.]\d\d?[-/.]\d{2,4}.*"
NO_LABEL = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null"}

Cells = list[str]


class PhotoIndex:
    """The photos under a folder, found by what a cell calls them: a path from anywhere, a name, or a bare stem."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.paths = folder, list(Walk([folder]))
        self._by_tail: dict[tuple[str, ...], list[str]] = {}
        for path in self.paths:
            *folders, name = _parts(os.path.relpath(path, folder))
            for start, last in product(range(len(folders) + 1), {name, _stem(name)}):
                self._by_tail.setdefault((*folders[start:], last), []).append(path)

    def find(self, cell: str) -> list[str]:
        """The photos that share the longest ending with `cell`."""
        if is_photo_name(cell) and os.path.isfile(direct := os.path.join(self.folder, cell)):
            return [os.path.normpath(direct)]
        parts = _parts(cell)
        return next(filter(None, (self._by_tail.get(tuple(parts[start:])) for start in range(len(parts)))), [])


def _parts(path: str) -> list[str]:
    parts = [part for part in re.split(r"[\\/]", same_name(path).lower()) if part not in ("", ".")]
    return [*parts[:-1], *map(_without_zeros, parts[-1:])]


def _stem(name: str) -> str:
    return _without_zeros(os.path.splitext(name)[0])


def _without_zeros(name: str) -> str:
    """A spreadsheet saves the stem 007 as 7."""
    return name.lstrip("0") or "0" if name.isdecimal() else name


@dataclass(frozen=True)
class Entry:
    path: str
    label: str
    split: str


@dataclass(frozen=True)
class Table:
    """`rows` have their numbers in the file. `headings` are empty where the table has none."""

    path: Path
    index: PhotoIndex
    headings: Cells
    rows: list[tuple[int, Cells]]
    file_column: int

    @classmethod
    def open(cls, path: Path, index: PhotoIndex) -> Table | None:
        """None for a file with no column of these photos, or with nothing beside that."""
        text = read_text(path)
        best, delimiter, column = (0, False), "", 0
        for mark in DELIMITERS:
            sample = [cells for _, cells in _rows(path, text, mark, SAMPLE_ROWS) if sum(map(bool, cells)) > 1]
            for at in range(max(map(len, sample), default=0)):
                cells = [_cell(row, at) for row in sample]
                found = {paths[0] for cell in cells if (paths := index.find(cell))}
                # Row numbers can match stems too, so a column of whole names wins.
                named = any(is_photo_name(cell) and index.find(cell) for cell in cells)
                if (rank := (len(found) * (1 + 9 * named), _is_heading(cells[0], FILE_HEADING))) > best and found:
                    best, delimiter, column = rank, mark, at
        if not delimiter:
            return None
        rows = _rows(path, text, delimiter)
        above = list(takewhile(lambda row: not index.find(_cell(row[1], column)), rows))
        titles = [row for row in above if sum(map(bool, row[1])) > 1 and not is_photo_name(_cell(row[1], column))]
        worded = [row for row in titles if any(_is_heading(c, FILE_HEADING, *LABEL_HEADINGS) for c in row[1])]
        number, headings = next(reversed(worded or titles), (0, []))
        return cls(path, index, headings, [row for row in rows if row[0] > number and row[1] != headings], column)

    @property
    def is_results(self) -> bool:
        """Whether serve-batch wrote it. Its labels are guesses."""
        return {"verdict", "run", "stamp"} <= set(self.headings)

    @property
    def names_its_labels(self) -> bool:
        return any(_is_heading(heading, LABEL_HEADINGS[0]) for heading in self.headings)

    def entries(self, split: str) -> list[Entry]:
        """Each labelled photo, once. `split` is theirs unless a column or their folder says otherwise."""
        splits = self._columns(SPLIT_HEADING)[:1]
        found: dict[str, tuple[int, Entry]] = {}
        absent: list[tuple[int, str, str]] = []
        rows = [row for row in self.rows if self._photos(row[1]) or is_photo_name(_cell(row[1], self.file_column))]
        labels = _one_spelling(self._labels([cells for _, cells in rows], splits))
        for (number, cells), label in zip(rows, labels, strict=True):
            stated = split_of(_cell(cells, splits[0])) if splits else None
            paths, cell = self._photos(cells), _cell(cells, self.file_column)
            paths = [path for path in paths if self._folder_split(path) == (stated or split)] or paths
            if label and not paths:
                absent.append((number, cell, label))
            elif label:
                check(
                    len(paths) == 1,
                    f'"{cell}" in row {number} of {self.path} could be {" or ".join(paths[:2])}. Write its whole path.',
                )
                entry = Entry(paths[0], label, stated or self._folder_split(paths[0]) or split)
                first, earlier = found.setdefault(entry.path, (number, entry))
                check(
                    earlier.label == label,
                    f'rows {first} and {number} of {self.path} call {cell} both "{earlier.label}" and "{label}". '
                    "Give each photo one class.",
                )
        present = {entry.label for _, entry in found.values()}
        for number, cell, label in absent:
            check(
                label in present,
                f'no photo of "{label}" is under {self.index.folder}, such as {cell} in row {number} of {self.path}. '
                "Add them, or remove their rows.",
            )
        if absent:
            number, cell, _ = absent[0]
            log.warning(
                "Left out %d rows of %s with no photo, such as %s in row %d.", len(absent), self.path, cell, number
            )
        return sorted((entry for _, entry in found.values()), key=lambda entry: entry.path)

    def _photos(self, cells: Cells) -> list[str]:
        return self.index.find(_cell(cells, self.file_column))

    def _folder_split(self, path: str) -> str | None:
        folders = Path(os.path.relpath(path, self.index.folder)).parent.parts
        return next(filter(None, map(plain_split, folders)), None)

    def _columns(self, pattern: str) -> list[int]:
        return [at for at, name in enumerate(self.headings) if at != self.file_column and _is_heading(name, pattern)]

    def _labels(self, rows: list[Cells], splits: list[int]) -> Cells:
        width = max(map(len, rows), default=0)
        columns = {at: [_cell(row, at) for row in rows] for at in range(width) if at not in (self.file_column, *splits)}
        columns = {at: cells for at, cells in columns.items() if any(cells)}
        named = next(filter(None, ([at for at in self._columns(p) if at in columns] for p in LABEL_HEADINGS)), [])
        if not named and self.headings and len(columns) > 1:
            flags = {at: cells for at, cells in columns.items() if set(cells) <= {"0", "1", "0.0", "1.0"}}
            marked = [[at for at in flags if float(flags[at][row])] for row in range(len(rows))]
            if len(flags) > 1 and max(map(len, marked)) == 1:  # a column for each class, and a 1 in one of them
                return [_cell(self.headings, ats[0]) if ats else "" for ats in marked]
        # With no heading to go by, rule out row numbers, dates and measurements.
        unheaded = [] if self._columns(LABEL_HEADINGS[0]) else list(columns)
        unheaded = [
            at for at in unheaded if not all(re.fullmatch(MEASUREMENT, cell) for cell in filter(None, columns[at]))
        ]
        candidates = named or [at for at in unheaded if len(columns) == 1 or not _counts_rows(columns[at])]
        pairings = len(set(zip(*(columns[at] for at in candidates), strict=True)))
        if not candidates or any(len(set(columns[at])) != pairings for at in candidates):
            candidates = [at for at in named if self.headings[at].lower() == "label"]
        check(
            bool(candidates), f'it is not clear which column of {self.path} holds the classes. Fill one headed "label".'
        )
        return min((columns[at] for at in candidates), key=lambda cells: all(map(str.isdigit, filter(None, cells))))


def _rows(path: Path, text: str, delimiter: str, limit: int | None = None) -> list[tuple[int, Cells]]:
    try:
        if path.suffix.lower() in (".json", ".jsonl"):
            rows = iter(_json_rows(text, path.suffix.lower() == ".jsonl") if delimiter == "," else [])
        else:
            rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        numbered = enumerate(islice(rows, limit), 1)
        return [(number, [cell.strip() for cell in cells]) for number, cells in numbered if any(cells)]
    except (csv.Error, ValueError, RecursionError) as error:
        if limit:  # another delimiter may suit it
            return []
        raise FoborError(f"{path} can't be read as a table ({error}). Look for a quote that is not closed.") from None


def _json_rows(text: str, lines: bool) -> list[Cells]:
    """From an object a photo, or from one object that maps files to labels."""
    data = [json.loads(line) for line in text.split("\n") if line.strip()] if lines else json.loads(text)
    if isinstance(data, dict):
        data = [{"file": file, "label": label} for file, label in data.items()]
    records = [record for record in data if isinstance(record, dict)] if isinstance(data, list) else []
    names = list(dict.fromkeys(name for record in records for name in record))
    values = ([record.get(name) for name in names] for record in records)
    return [names, *([str(value) if isinstance(value, str | int | float) else "" for value in row] for row in values)]


def _counts_rows(cells: Cells) -> bool:
    return len(set(cells)) == len(cells) and all(map(str.isdigit, cells))


def _cell(cells: Cells, at: int) -> str:
    return cells[at] if at < len(cells) else ""


def _is_heading(cell: str, *patterns: str) -> bool:
    return bool(name := "".join(words_in(cell))) and any(re.fullmatch(pattern, name) for pattern in patterns)


def _one_spelling(cells: Cells) -> Cells:
    """People type "Hex bolt" and "hex  bolt." for one class, and programs 3 and 3.0. The letters "a" and "A" differ."""
    labels = [re.sub(r"^(\d+)\.0$", r"\1", " ".join(same_name(cell).split())) for cell in cells]
    plain = (unicodedata.normalize("NFKC", label).rstrip(".") for label in labels)
    keys = [label.casefold() if len(label) > 1 else label for label in plain]
    commonest: dict[str, str] = dict.fromkeys(NO_LABEL, "")
    for (key, label), _ in Counter(zip(keys, labels, strict=True)).most_common():
        commonest.setdefault(key, label)
    return [commonest[key] for key in keys]
