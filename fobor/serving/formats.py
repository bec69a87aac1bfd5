"""CSV and JSON Lines result files, as fobor writes them and as editors and spreadsheets save them again."""

import csv
import glob
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple, get_args

from fobor.errors import FoborError
from fobor.runtime.results import Verdict
from fobor.serving.rows import FIRST_COLUMNS, WHOLE_NUMBERS, Row, is_number, own_columns
from fobor.serving.stamps import WHOLE_STAMP

VERDICTS = get_args(Verdict)
NEEDED = ("path", "verdict", "label", "score", "run", "stamp")
# What a spreadsheet would run as a formula, and what has been shielded from that with an apostrophe.
FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
MAX_LINE = 2**20
LINES_ABOVE_HEADER = 20


class Record(NamedTuple):
    """A row of a file, numbered as a spreadsheet shows it. `has_notes` says that a person has added something to it.

    `values` are as they were read. They are empty for a title, a header, or a row that a person added.
    """

    file: Path
    number: int
    values: Row
    has_notes: bool

    @classmethod
    def of(cls, file: Path, number: int, cells: Row) -> Record:
        filled = {name for name, cell in cells.items() if cell not in (None, "")}
        if not ({"path", "run"} <= filled and set(NEEDED) <= set(cells)):
            return cls(file, number, {}, bool(filled))
        own = own_columns(tuple(cells))
        values = dict.fromkeys(FIRST_COLUMNS) | {name: cells[name] for name in own}
        return cls(file, number, values, bool(filled.difference(own)))

    def checked(self) -> Row:
        """The row, with numbers as numbers and the verdict as fobor spells it."""
        row = self.values | {"verdict": str(self.values["verdict"] or "").strip().lower()}
        if row["verdict"] not in VERDICTS:
            raise self.bad_cell("verdict", f"Use one of {', '.join(VERDICTS)}, and put notes in a column of your own.")
        for name, value in row.items():
            try:
                if value is not None:
                    row[name] = _typed(name, value)
            except ValueError:
                raise self.bad_cell(name, "It must be a number.") from None
        return row

    def bad_cell(self, column: str, remedy: str) -> FoborError:
        return FoborError(
            f'the {column} in row {self.number} of {self.file} is "{self.values[column] or ""}". {remedy}'
        )


def _typed(column: str, value: Any) -> str | float:
    if not (is_number(column) or column in WHOLE_NUMBERS):
        return str(value)
    number = float(str(value).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    if not (0 <= number < 2**31 if column in WHOLE_NUMBERS else math.isfinite(number)):
        raise ValueError
    return int(number) if column in WHOLE_NUMBERS else number


def foreign(path: Path, lack: str = "") -> FoborError:
    return FoborError(f"{path} is not a fobor result file{lack}. Choose another output.")


@dataclass
class Format:
    """Reads and writes one file. After a read, new rows are written in the layout that the file was found in.

    `unfinished` is then a last row that fobor was stopped in the middle of, and `line_end` what a last line lacks.
    """

    path: Path
    names: tuple[str, ...] = ()
    unfinished: str = ""
    line_end: str = ""

    def header(self) -> str:
        return ""

    def encode(self, rows: Iterable[Row]) -> str:
        raise NotImplementedError

    def read(self, file: IO[str]) -> Iterator[Record]:
        number, self.unfinished, self.line_end = 0, "", ""
        try:
            for record in self._records(_lines(file)):
                number = record.number
                yield record
        except (ValueError, RecursionError) as error:
            raise FoborError(
                f"row {number + 1} of {self.path} can't be read ({error}). Mend it, or choose another output."
            ) from None

    def _records(self, lines: Iterator[str]) -> Iterator[Record]:
        raise NotImplementedError


def _lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise ValueError("its line is too long")
        yield line


class Csv(Format):
    """UTF-8. A file name that is not UTF-8 keeps its own bytes, so that the row still finds the file."""

    delimiter, decimal_mark, newline = ",", ".", "\r\n"

    def header(self) -> str:
        return self._text([self.names])

    def encode(self, rows: Iterable[Row]) -> str:
        return self._text(
            [None if (value := row.get(name)) is None else self._cell(name, value) for name in self.names]
            for row in rows
        )

    def _records(self, lines: Iterator[str]) -> Iterator[Record]:
        above = self._read_header(lines)
        yield from above
        taken: list[str] = []  # the lines of the row that is being read
        reader = csv.reader((taken.append(line) or line for line in lines), delimiter=self.delimiter, strict=True)  # type: ignore[func-returns-value]
        try:
            for number, cells in enumerate(reader, len(above) + 1):
                record = self._record(number, cells)
                if not taken[-1].endswith(("\n", self.newline)):
                    is_whole = record.values and (
                        record.has_notes or WHOLE_STAMP.fullmatch(record.values["stamp"] or "")
                    )
                    if not is_whole and self._is_start_of_row(cells):
                        break
                    self.line_end = self.newline.removeprefix(taken[-1][-1])
                taken.clear()
                yield record
        except csv.Error as error:
            # A row can end within quotes. But a quote that a person left open swallows whole rows, with their `run`.
            text = "".join(taken)
            if (
                next(lines, None)
                or re.search(r"\br[0-9a-f]{11}\b", text)
                or not self._is_start_of_row(self._split(text))
            ):
                raise ValueError(f"{error}; look for a quote that is not closed") from None
        self.unfinished += "".join(taken)

    def _read_header(self, lines: Iterator[str]) -> list[Record]:
        """The header, and any title above it."""
        records: list[Record] = []
        for number, line in enumerate(islice(lines, LINES_ABOVE_HEADER), 1):
            if number == 1 and line == line.rstrip() and self.header().startswith(line):
                self.unfinished = line
                return []
            for delimiter in ",;\t":
                names = [name.strip(' "\ufeff\r\n').lower() for name in self._split(line.lstrip("\ufeff"), delimiter)]
                if {"path", "verdict"} <= set(names):
                    if lacking := [name for name in NEEDED if name not in names]:
                        raise foreign(self.path, f': it has no column "{lacking[0]}"')
                    own = {names.index(name) for name in own_columns(tuple(names))}
                    self.names = tuple(name if at in own else f"#{at}" for at, name in enumerate(names))
                    ending = line[len(line.rstrip("\r\n")) :]
                    self.delimiter, self.newline, self.line_end = delimiter, ending or "\r\n", "" if ending else "\r\n"
                    return [*records, Record(self.path, number, {}, len(own) < len(names))]
            records.append(Record(self.path, number, {}, True))
        if records:
            raise foreign(self.path)
        return []

    def _record(self, number: int, cells: list[str]) -> Record:
        values: Row = dict.fromkeys(self.names) | {"#": "".join(cells[len(self.names) :])}
        for name, cell in zip(self.names, cells, strict=False):
            text = cell if name in ("path", "label") else cell.strip()
            values[name] = text[1:] if text.startswith("'") and FORMULA.match(text) else text or None
        if values["run"] and "," in (values["score"] or ""):
            self.decimal_mark = ","
        return Record.of(self.path, number, values)

    def _is_start_of_row(self, cells: list[str]) -> bool:
        """Whether a last line with no end is the start of a row, and not something that a person typed."""
        values = dict(zip(self.names, cells, strict=False))
        if verdict := values.get("verdict"):
            return any(whole.startswith(verdict) for whole in VERDICTS)
        path = values.get("path", "")
        return not any(cells) or (bool(path) and "\0" not in path and any(glob.iglob(glob.escape(path) + "*")))

    def _split(self, text: str, delimiter: str = "") -> list[str]:
        try:
            return next(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter or self.delimiter), [])
        except csv.Error:
            return []

    def _text(self, lines: Iterable[Iterable[Any]]) -> str:
        # The writer quotes both kinds of line break only if its lines end in both. It returns what `write` returns.
        writer = csv.writer(SimpleNamespace(write=str), delimiter=self.delimiter, lineterminator="\r\n")
        return "".join(writer.writerow(cells)[:-2] + self.newline for cells in lines)

    def _cell(self, name: str, value: Any) -> Any:
        if is_number(name):
            return str(value).replace(".", self.decimal_mark)
        if not (isinstance(value, str) and FORMULA.match(value)):
            return value
        return os.path.join(os.curdir, value) if name == "path" else f"'{value}"


class JsonLines(Format):
    def encode(self, rows: Iterable[Row]) -> str:
        return "".join(json.dumps({name: row.get(name) for name in self.names}) + "\n" for row in rows)

    def _records(self, lines: Iterator[str]) -> Iterator[Record]:
        is_ours, opening = False, '{"path": '
        for number, line in enumerate(lines, 1):
            has_end, bare = line.endswith(("\n", "\r")), line.lstrip("\ufeff").strip()
            try:
                value = json.loads(bare or "{}")
            except ValueError:
                if not has_end and opening.startswith(line[: len(opening)]):
                    self.unfinished = line
                    return
                if is_ours or line.startswith(opening):
                    raise
                raise foreign(self.path) from None
            record = Record.of(self.path, number, value if isinstance(value, dict) else {"": value})
            is_ours, self.line_end = is_ours or bool(record.values), "" if has_end else "\n"
            if record.has_notes and not is_ours:
                raise foreign(self.path)
            yield record


FORMATS: dict[str, type[Format]] = {".csv": Csv, ".jsonl": JsonLines}
