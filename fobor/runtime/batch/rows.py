"""Result rows, and the CSV and JSON Lines forms of them."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from fobor.runtime.results import Result

Row = dict[str, Any]

FIRST_COLUMNS = ("path", "verdict", "label", "score", "percentile", "error")
# What a spreadsheet would run as a formula, and what has been shielded from that with an apostrophe.
FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
MISSING = "missing"


def columns(top: int) -> tuple[str, ...]:
    """`run` names the bundle and options that made the row, and `stamp` the file as it then was, for resuming."""
    ranked = [name for rank in range(2, top + 1) for name in (f"label_{rank}", f"probability_{rank}")]
    return (*FIRST_COLUMNS, *(["probability", *ranked] if ranked else []), "run", "stamp")


def stamp_of(path: str) -> str:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    return f"{status.st_size}b@{status.st_mtime_ns}"


def to_row(result: Result, run: str, stamp: str) -> Row:
    row: Row = {name: getattr(result, name) for name in FIRST_COLUMNS}
    for rank, (label, probability) in enumerate(result.top, 1):
        row |= (
            {f"label_{rank}": label, f"probability_{rank}": probability} if rank > 1 else {"probability": probability}
        )
    return row | {"run": run, "stamp": stamp}


def is_number(column: str) -> bool:
    return column in ("score", "percentile") or column.startswith("probability")


class Format(Protocol):
    def header(self, names: tuple[str, ...]) -> bytes: ...

    def encode(self, rows: Iterable[Row], names: tuple[str, ...]) -> bytes: ...

    def decode(self, lines: Iterable[bytes]) -> Iterator[Row]:
        """Raises ValueError at a row that is damaged, unless it is the last one, cut short."""


class Csv:
    """UTF-8. A file name that is not UTF-8 keeps its own bytes, so that the row still finds the file."""

    def header(self, names: tuple[str, ...]) -> bytes:
        return self._bytes([names])

    def encode(self, rows: Iterable[Row], names: tuple[str, ...]) -> bytes:
        return self._bytes([self._shielded(name, row.get(name)) for name in names] for row in rows)

    def decode(self, lines: Iterable[bytes]) -> Iterator[Row]:
        whole = (line.decode("utf-8-sig", "surrogateescape") for line in lines if line.endswith(b"\n"))
        reader = csv.reader(whole, strict=True)
        try:
            names = next(reader, [])
            for cells in filter(None, reader):
                yield {name: self._restored(name, cell) for name, cell in zip(names, cells, strict=True)}
        except csv.Error as error:
            if next(whole, None) is not None:  # otherwise the cut fell within a quoted name
                raise ValueError(error) from None

    def _bytes(self, records: Iterable[Iterable[Any]]) -> bytes:
        text = io.StringIO()
        csv.writer(text).writerows(records)
        return text.getvalue().encode(errors="surrogateescape")

    def _shielded(self, name: str, value: Any) -> Any:
        if not (isinstance(value, str) and FORMULA.match(value)):
            return value
        return os.path.join(os.curdir, value) if name == "path" else f"'{value}"

    def _restored(self, name: str, cell: str) -> Any:
        if not cell:
            return None
        if is_number(name):
            return float(cell)
        return cell[1:] if cell[0] == "'" and FORMULA.match(cell) else cell


class JsonLines:
    def header(self, names: tuple[str, ...]) -> bytes:
        return b""

    def encode(self, rows: Iterable[Row], names: tuple[str, ...]) -> bytes:
        return "".join(json.dumps({name: row.get(name) for name in names}) + "\n" for row in rows).encode()

    def decode(self, lines: Iterable[bytes]) -> Iterator[Row]:
        return (json.loads(line) for line in lines if line.endswith(b"\n") and line.strip())


FORMATS: dict[str, Format] = {".csv": Csv(), ".jsonl": JsonLines()}
