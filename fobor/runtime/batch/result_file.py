"""The result file: one writer at a time, rows on disk as they are made, and resuming."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from fobor.errors import FoborError, check
from fobor.runtime.batch import parquet
from fobor.runtime.batch.rows import FIRST_COLUMNS, FORMATS, Format, Row, stamp_of
from fobor.runtime.streams import batched
from fobor.storage import replacing

STANDARD_OUTPUT = Path("-")
SYNC_SECONDS = 5
MAX_LINE_BYTES = 2**20


def format_of(path: Path) -> Format:
    suffix = ".csv" if path == STANDARD_OUTPUT else path.suffix.lower()
    check(suffix in FORMATS, f"{path} must end in .csv, .jsonl or .parquet.")
    return FORMATS[suffix]


def photo_key(path: str) -> bytes:
    """The same for two spellings of one path, and small, since a run holds one for each row that it resumes."""
    return hashlib.blake2b(os.fsencode(os.path.abspath(path)), digest_size=12).digest()


def read_rows(path: Path) -> Iterator[Row]:
    """The whole rows of a result file. A last one that was cut short is left out."""
    if parquet.is_parquet(path):
        yield from parquet.read(path)
        return
    form = format_of(path)
    with path.open("rb") as file:
        start = file.read(len(opening := form.header(FIRST_COLUMNS).rstrip() or b'{"path": '))
        check(
            opening.startswith(start),
            f"{path} is not a fobor result file, or was saved by another program. Choose another output.",
        )
        file.seek(0)
        number = 0
        try:
            for number, row in enumerate(form.decode(iter(lambda: file.readline(MAX_LINE_BYTES), b"")), 1):
                if not (
                    isinstance(row, dict)
                    and {*FIRST_COLUMNS, "run", "stamp"} <= set(row)
                    and isinstance(row["path"], str)
                ):
                    number -= 1
                    raise ValueError("columns are missing")
                yield row
        except (ValueError, RecursionError) as error:
            raise FoborError(
                f"row {number + 1} of {path} is not as fobor wrote it ({error}). Choose another output."
            ) from None


@contextmanager
def lock(path: Path, resume: bool, overwrite: bool) -> Iterator[Path]:
    """Hold the right to write `path`, if nothing would be lost by that. Gives the file that rows are appended to.

    Parquet can't be appended to, so its rows go to a journal, which becomes `path` when the block ends well.
    """
    check(not (resume and overwrite), "--resume and --overwrite contradict each other. Pass one.")
    if path == STANDARD_OUTPUT:
        check(not resume, "--resume needs a result file. Pass -o FILE.")
        yield path
        return
    journal = path.with_name(f"{path.name}.partial.jsonl") if parquet.is_parquet(path) else path
    format_of(journal)
    path.parent.mkdir(parents=True, exist_ok=True)
    real = path.resolve()
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(real.with_name(f".{real.name}.lock"), timeout=0))
        except Timeout:
            raise FoborError(f"another run is writing {path}. Wait for it, or choose another output.") from None
        for held in (path, journal):
            if held.exists() and next(read_rows(held), None) is not None:
                check(resume or overwrite, f"{held} exists. Pass --resume to finish it, or --overwrite to replace it.")
        if resume and path.exists() and not journal.exists():
            with replacing(journal) as file:
                file.writelines(format_of(journal).encode([row], tuple(row)) for row in read_rows(path))
        yield journal
        if journal != path:
            parquet.write(read_rows(journal), real)
            journal.unlink()


class ResultFile:
    """Writes rows to a locked path."""

    def __init__(self, path: Path, names: tuple[str, ...], run: str) -> None:
        self.path, self.names, self.run, self.format = path, names, run, format_of(path)
        self._file: IO[bytes] | None = None
        self._synced = time.monotonic()

    def start(self) -> set[bytes]:
        """Begin afresh, with no photo done."""
        if self.path == STANDARD_OUTPUT:
            self._file = sys.stdout.buffer
        else:
            self._file = self.path.open("wb", buffering=0)
        self._write(self.format.header(self.names))
        return set()

    def resume(self, each_kept: Callable[[Row], None]) -> set[bytes]:
        """Keep the rows that still hold, and return their photos' keys.

        A row goes if its photo has changed, or if its error may pass. One whose photo has been removed stays.
        """
        self.close()
        done: set[bytes] = set()
        with replacing(self.path.resolve()) as file:
            file.write(self.format.header(self.names))
            for rows in batched(read_rows(self.path) if self.path.exists() else (), 1024):
                kept = [row for row in rows if self._holds(row, done)]
                file.write(self.format.encode(kept, self.names))
                for row in kept:
                    each_kept(row)
        self._file = self.path.open("ab", buffering=0)
        return done

    def _holds(self, row: Row, done: set[bytes]) -> bool:
        check(
            row["run"] == self.run,
            f"{self.path} was made with another bundle, threshold, --top or --review. "
            "Choose another output, or --overwrite.",
        )
        key = photo_key(row["path"])
        if key in done or (row["stamp"] != stamp_of(row["path"]) and os.path.lexists(row["path"])):
            return False
        done.add(key)
        return True

    def append(self, rows: list[Row]) -> None:
        self._write(self.format.encode(rows, self.names))

    def close(self) -> None:
        file, self._file = self._file, None
        if file and self.path != STANDARD_OUTPUT:
            with file:
                os.fsync(file.fileno())

    def _write(self, data: bytes) -> None:
        assert self._file
        try:
            while data:
                data = data[self._file.write(data) :]
            self._file.flush()
            if self.path != STANDARD_OUTPUT and time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FoborError(
                f"{self.path} can't be written ({error.strerror}). Mend that, then add --resume."
            ) from None
