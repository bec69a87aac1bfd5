"""A row's stamp ties it to the file that was scored, and shows whether a person has since corrected the row."""

import os
import re
import zlib
from typing import NamedTuple

from fobor.serving.rows import Row

MISSING = "missing"
WHOLE_STAMP = re.compile(rf"(\d+b@-?\d+(~\w+)?|{MISSING})#[0-9a-f]{{8}}|\d+b@\d{{19}}|{MISSING}")


class Stamp(NamedTuple):
    """The file's size and time, then checksums of the run's working folder and of the row's verdict and label.

    Rows of the first release have neither checksum.
    """

    file: str
    folder: str
    answer: str

    @classmethod
    def of(cls, row: Row) -> Stamp:
        file, _, sums = str(row["stamp"] or "").partition("#")
        return cls(file, sums[:4], sums[4:])


def is_corrected(row: Row) -> bool:
    """Whether the row's verdict or label is not the one that fobor wrote."""
    stamp = Stamp.of(row)
    return stamp.answer != _answer(row) if stamp.answer else not stamp.file and row["verdict"] != "error"


def stamp_of(path: str | os.PathLike[str]) -> str:
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return MISSING
    return f"{status.st_size}b@{status.st_mtime_ns}"


def video_stamp(path: str) -> str:
    """A video's stamp also has a checksum of its bytes, by which it is known again after it has grown."""
    stamp = stamp_of(path)
    return f"{stamp}~{sample}" if (sample := _sample(path, stamp)) else stamp


def still_holds(path: str, stamp: str) -> bool:
    """Whether the file still has what it had when it was stamped."""
    state, _, sample = stamp.partition("~")
    return state == stamp_of(path) or (bool(sample) and sample == _sample(path, state))


def _sample(path: str, stamp: str) -> str:
    """A checksum of eight stretches within the stamp's size. They avoid the header, which a recorder writes last."""
    try:
        size, total = int(stamp.partition("b")[0]), 0
        length = min(4096, size // 16)
        with open(path, "rb") as file:
            for eighth in range(1, 9):
                file.seek(size * eighth // 8 - length)
                total = zlib.crc32(file.read(length), total)
    except OSError, ValueError:
        return ""
    return f"{total:08x}" if length else ""


def checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='backslashreplace')) & 0xFFFF:04x}"


def sealed(row: Row, folder: str) -> Row:
    """The row with the checksums in its stamp. `folder` is the working folder's."""
    if not row["stamp"]:
        return row
    return row | {"stamp": f"{row['stamp']}#{'0000' if os.path.isabs(row['path']) else folder}{_answer(row)}"}


def _answer(row: Row) -> str:
    return checksum(f"{row['verdict']} {row['label']}")
