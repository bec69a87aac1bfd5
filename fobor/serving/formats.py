"""CSV and JSON Lines result files, as fobor writes them and as editors and spreadsheets save them again."""

import csv
import glob
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice, product
from typing import IO, Any, Protocol, get_args

from fobor.runtime.results import MAX_TOP, Verdict
from fobor.serving.rows import FIRST_COLUMNS, WHOLE_STAMP, Row, columns, is_number, own_columns

VERDICTS = get_args(Verdict)
NEEDED = ("path", "verdict", "label", "score", "run", "stamp")
# What a spreadsheet would run as a formula, and what has been shielded from that with an apostrophe.
FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
MAX_LINE = 2**20
LINES_ABOVE_HEADER = 20


class ForeignFileError(Exception):
    """The file is no result file. The argument, if any, says what it lacks."""


@dataclass(slots=True)
class Record:
    """A row's text, numbered as a spreadsheet shows it, with its values unchecked.

    `row` is None for a header, and for a row that a person added. `has_notes` says that a person put something in it.
    """

    number: int
    text: str
    row: Row | None = None
    has_notes: bool = False


class Format(Protocol):
    """Reading a file takes on its layout. `is_ragged` then says that it does not end on a whole line."""

    newline: str
    is_ragged: bool

    def header(self) -> str: ...

    def encode(self, rows: Iterable[Row]) -> str: ...

    def read(self, file: IO[str]) -> Iterator[Record]:
        """Raises ValueError at a damaged row. A last one that fobor was stopped in the middle of is left out."""

    def changed(self, record: Record, values: Row) -> str:
        """The record's text with some of its values replaced."""


def _lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise ValueError("its line is too long")
        yield line


@dataclass
class Csv:
    """UTF-8. A file name that is not UTF-8 keeps its own bytes, so that the row still finds the file."""

    names: tuple[str, ...]
    delimiter: str = ","
    decimal_mark: str = "."
    newline: str = "\r\n"
    is_ragged: bool = False
    _places: dict[str, int] = field(default_factory=dict)

    def header(self) -> str:
        return self._text([self.names])

    def encode(self, rows: Iterable[Row]) -> str:
        return self._text([self._cell(name, row.get(name)) for name in self.names] for row in rows)

    def changed(self, record: Record, values: Row) -> str:
        cells = self._cells(record.text)
        for name, value in values.items():
            cells[self._places[name]] = self._cell(name, value)
        return self._text([cells])

    def read(self, file: IO[str]) -> Iterator[Record]:
        start, self.is_ragged = file.read(4096), False
        headers = (
            Csv(columns(*kind)).header() for kind in product(range(1, MAX_TOP + 1), (False, True), (False, True))
        )
        if not start.endswith("\n") and any(header.startswith(start) for header in headers):
            self.is_ragged = bool(start)
            return
        file.seek(0)
        lines = _lines(file)
        taken: list[str] = []
        above = self._read_header(lines)
        yield from above

        def recorded() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line

        reader = csv.reader(recorded(), delimiter=self.delimiter, strict=True)
        for number in count(len(above) + 1):
            try:
                cells = next(reader, None)
            except csv.Error as error:
                text = "".join(taken)
                # A cut can fall within quotes. A quote that a person left open swallows whole rows.
                if next(lines, None) or re.search(r"\br[0-9a-f]{11}\b", text) or not self._is_cut(self._cells(text)):
                    raise ValueError(f"{error}; look for a quote that is not closed") from None
                self.is_ragged = True
                return
            if cells is None:
                return
            record = self._record(number, "".join(taken), cells)
            taken.clear()
            if not record.text.endswith(("\n", self.newline)):
                self.is_ragged = True
                is_whole = record.row and (record.has_notes or WHOLE_STAMP.fullmatch(record.row["stamp"] or ""))
                if not is_whole and self._is_cut(cells):
                    return
                record.text = record.text.rstrip("\r") + self.newline
            yield record

    def _read_header(self, lines: Iterator[str]) -> list[Record]:
        """The header, and any title above it."""
        records: list[Record] = []
        for number, line in enumerate(islice(lines, LINES_ABOVE_HEADER), 1):
            for delimiter in ",;\t":
                names = [name.strip(' "\ufeff\r\n').lower() for name in _split(line.lstrip("\ufeff"), delimiter)]
                if {"path", "verdict"} <= set(names):
                    if lacking := [name for name in NEEDED if name not in names]:
                        raise ForeignFileError(f'it has no column "{lacking[0]}"')
                    self._places = {name: names.index(name) for name in own_columns(tuple(names))}
                    self.names = tuple(name if self._places.get(name) == at else "" for at, name in enumerate(names))
                    bare = line.rstrip("\r\n")
                    self.delimiter, self.newline, self.is_ragged = delimiter, line[len(bare) :] or "\r\n", bare == line
                    return [*records, Record(number, bare + self.newline, None, "" in self.names)]
            records.append(Record(number, line, None, True))
        raise ForeignFileError

    def _record(self, number: int, text: str, cells: list[str]) -> Record:
        row: Row = dict.fromkeys((*FIRST_COLUMNS, *self._places))
        has_notes = any(cells[len(self.names) :])
        for name, cell in zip(self.names, cells, strict=False):
            if cell and name:
                row[name] = cell[1:] if cell[0] == "'" and FORMULA.match(cell) else cell
            elif cell:
                has_notes = True
        if not (row["path"] and row["run"]):
            return Record(number, text, None, any(cells))
        if "," in (row["score"] or ""):
            self.decimal_mark = ","
        return Record(number, text, row, has_notes)

    def _is_cut(self, cells: list[str]) -> bool:
        """Whether an unfinished last line is the start of a row, and not something that a person typed."""
        values = dict(zip(self.names, cells, strict=False))
        if verdict := values.get("verdict"):
            return any(whole.startswith(verdict) for whole in VERDICTS)
        path = values.get("path", "")
        return not any(cells) or (
            bool(path) and "\0" not in path and any(glob.iglob(os.fsencode(glob.escape(path)) + b"*"))
        )

    def _cells(self, text: str) -> list[str]:
        return _split(text, self.delimiter)

    def _text(self, records: Iterable[Iterable[Any]]) -> str:
        text = io.StringIO()
        # Only with this ending does the writer quote both kinds of line break.
        writer = csv.writer(text, delimiter=self.delimiter, lineterminator="\r\n")
        for cells in records:
            writer.writerow(cells)
            if self.newline != "\r\n":
                text.seek(text.tell() - 2)
                text.truncate()
                text.write(self.newline)
        return text.getvalue()

    def _cell(self, name: str, value: Any) -> Any:
        if self.decimal_mark != "." and is_number(name) and value is not None:
            return str(value).replace(".", self.decimal_mark)
        if not (isinstance(value, str) and FORMULA.match(value)):
            return value
        return os.path.join(os.curdir, value) if name == "path" else f"'{value}"


def _split(text: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), [])
    except csv.Error:
        return []


@dataclass
class JsonLines:
    names: tuple[str, ...]
    newline: str = "\n"
    is_ragged: bool = False

    def header(self) -> str:
        return ""

    def encode(self, rows: Iterable[Row]) -> str:
        return "".join(json.dumps({name: row.get(name) for name in self.names}) + "\n" for row in rows)

    def changed(self, record: Record, values: Row) -> str:
        return json.dumps(json.loads(record.text.lstrip("\ufeff")) | values) + "\n"

    def read(self, file: IO[str]) -> Iterator[Record]:
        is_ours, opening = False, '{"path": '
        for number, line in enumerate(_lines(file), 1):
            self.is_ragged, bare = not line.endswith(("\n", "\r")), line.lstrip("\ufeff")
            try:
                record = json_record(number, line + "\n" * self.is_ragged, json.loads(bare) if bare.strip() else None)
            except (ValueError, RecursionError) as error:
                if self.is_ragged and opening.startswith(line[: len(opening)]):
                    return
                raise (ValueError(error) if is_ours or line.startswith(opening) else ForeignFileError()) from None
            is_ours = is_ours or record.row is not None
            if record.has_notes and not is_ours:
                raise ForeignFileError
            yield record


def json_record(number: int, text: str, value: Any) -> Record:
    if not (isinstance(value, dict) and set(NEEDED) <= set(value) and value["path"] and value["run"]):
        return Record(number, text, None, value is not None)
    own = own_columns(tuple(value))
    has_notes = any(cell not in (None, "") and name not in own for name, cell in value.items())
    return Record(number, text, dict.fromkeys(FIRST_COLUMNS) | value, has_notes)


FORMATS: dict[str, type[Csv] | type[JsonLines]] = {".csv": Csv, ".jsonl": JsonLines}
