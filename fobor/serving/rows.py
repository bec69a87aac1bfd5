"""Result rows: their columns, and the stamp that ties each to its photo."""

import os
import re
import zlib
from functools import lru_cache
from typing import Any, NamedTuple

from fobor.runtime.results import Result

Row = dict[str, Any]

FIRST_COLUMNS = ("path", "verdict", "label", "score", "percentile", "error")
# People add columns with such names to their results, so these are fobor's only where the whole set is there.
FRAME_COLUMNS = ("frame", "seconds", "time")
WHERE_COLUMNS = ("box_left", "box_top", "box_right", "box_bottom", "map")
_OWN_COLUMN = re.compile("|".join([*FIRST_COLUMNS, "run", "stamp", r"label_\d+", r"probability(_\d+)?"]))
MISSING = "missing"
WHOLE_STAMP = re.compile(rf"(\d+b@-?\d+|{MISSING})#[0-9a-f]{{8}}|\d+b@\d{{19}}|{MISSING}")


def columns(top: int, frames: bool = False, where: bool = False) -> tuple[str, ...]:
    """`run` names the bundle and options that made the row, and `stamp` the file as it then was, for resuming."""
    ranked = [name for rank in range(2, top + 1) for name in (f"label_{rank}", f"probability_{rank}")]
    return (
        *FIRST_COLUMNS,
        *(["probability", *ranked] if ranked else []),
        *FRAME_COLUMNS * frames,
        *WHERE_COLUMNS * where,
        "run",
        "stamp",
    )


@lru_cache(maxsize=64)
def own_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    """Those of a file's columns that fobor writes."""
    sets = [name for group in (FRAME_COLUMNS, WHERE_COLUMNS) if set(group) <= set(names) for name in group]
    return tuple(name for name in names if name in sets or _OWN_COLUMN.fullmatch(name))


def frame_of(row: Row) -> str:
    """What tells a row from the others of its video or camera. Empty for a photo."""
    if row.get("frame") is None or "frame" not in own_columns(tuple(row)):
        return ""
    return str(row["time"] or row["frame"]).removesuffix(".0")


def stamp_of(path: str | os.PathLike[str]) -> str:
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return MISSING
    return f"{status.st_size}b@{status.st_mtime_ns}"


class Stamp(NamedTuple):
    """A row's stamp: the file's size and time, then checksums of the working folder and of the verdict and label.

    The last shows whether a person has corrected the row. Rows from older versions have neither checksum.
    """

    file: str
    folder: str
    answer: str

    @classmethod
    def of(cls, row: Row) -> Stamp:
        file, _, sums = str(row["stamp"] or "").partition("#")
        return cls(file, sums[:4], sums[4:])

    def vouches_for(self, verdict: str, label: str | None) -> bool:
        return self.answer == checksum(f"{verdict} {label}") if self.answer else bool(self.file) or verdict == "error"


def checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='backslashreplace')) & 0xFFFF:04x}"


def sealed(row: Row, folder: str) -> Row:
    """With the checksums in its stamp. `folder` is the working folder's."""
    if not row["stamp"]:
        return row
    answer = checksum(f"{row['verdict']} {row['label']}")
    return row | {"stamp": f"{row['stamp']}#{'0000' if os.path.isabs(row['path']) else folder}{answer}"}


def identity(row: Row) -> int:
    """The same for two copies of a row, whatever a person has since done to one's verdict or to its path's folders."""
    return hash((os.path.basename(str(row["path"])), row["stamp"], frame_of(row)))


def to_row(result: Result, run: str, stamp: str) -> Row:
    row: Row = {name: getattr(result, name) for name in FIRST_COLUMNS}
    for rank, (label, probability) in enumerate(result.top, 1):
        row |= (
            {f"label_{rank}": label, f"probability_{rank}": probability} if rank > 1 else {"probability": probability}
        )
    if result.box and result.map:
        row |= zip(WHERE_COLUMNS, (*result.box, " ".join(f"{x:g}" for line in result.map for x in line)), strict=True)
    return row | {"run": run, "stamp": stamp}


def is_number(column: str) -> bool:
    return column in ("score", "percentile", "seconds", *WHERE_COLUMNS[:4]) or column.startswith("probability")
