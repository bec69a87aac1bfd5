"""The sink for rows: a file that one run at a time appends to, and that a person may save meanwhile."""

import io
import os
import pickle
import shutil
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import batched, count, islice
from pathlib import Path
from typing import IO, cast

from fobor.errors import FoborError, check
from fobor.inputs.video.sources import public_name
from fobor.serving import parquet
from fobor.serving.formats import FORMATS, Format, Record
from fobor.serving.rows import Row, frame_of, part_of
from fobor.serving.scoring import Batch
from fobor.serving.stamps import checksum, is_corrected, sealed, stamp_of
from fobor.system.files import open_movable
from fobor.system.locking import exclusive
from fobor.system.progress import log

STANDARD_OUTPUT = Path("-")
SYNC_SECONDS = 5
# An editor is taken to have finished saving once the file has stood still for this long.
SAVE_SECONDS = 0.3
# This many of the latest rows stay in memory, in case an editor writes an older view of the file over them.
RECENT_ROWS = 50_000


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a result file, with a person's corrections. Of a photo's rows, the last is the current one."""
    return (record.checked() for record in _records(path) if record.values)


def _records(path: Path, form: Format | None = None) -> Iterator[Record]:
    if parquet.is_parquet(path):
        yield from parquet.read(path)
    else:
        with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
            yield from (form or _format(path)).read(file)


def _format(path: Path, names: tuple[str, ...] = ()) -> Format:
    suffix = ".csv" if path == STANDARD_OUTPUT else path.suffix.lower()
    check(suffix in FORMATS, f"{public_name(str(path))} must end in .csv, .jsonl or .parquet.")
    return FORMATS[suffix](path, names)


@contextmanager
def claim(path: Path, resume: bool, overwrite: bool) -> Iterator[None]:
    """Hold the right to write `path`, if nothing would be lost by that."""
    check(not (resume and overwrite), "--resume and --overwrite contradict each other. Pass one.")
    if path == STANDARD_OUTPUT:
        check(not (resume or overwrite), f"--{'resume' if resume else 'overwrite'} needs a result file. Pass -o FILE.")
        check(hasattr(sys.stdout, "buffer"), "this program has no standard output for rows. Name a result file.")
        yield
        return

    def refuse() -> None:
        raise FoborError(f"another run is writing {path}. Wait for it, or choose another output.")

    _format(_journal(path))
    with exclusive(path, refuse):
        for held in () if resume else filter(Path.exists, (path, _journal(path))):
            is_used = any(record.values or record.has_notes for record in islice(_records(held), 99))
            check(overwrite or not is_used, f"{held} exists. Pass --resume to finish it, or --overwrite to replace it.")
        yield


def _journal(path: Path) -> Path:
    """Parquet can't be appended to, so its new rows wait in this file until the run ends."""
    return path.with_name(f"{path.name}.partial.jsonl") if parquet.is_parquet(path) else path


class ResultFile:
    """Appends rows to a claimed path. In an `endless` run, a file that is moved away or emptied has been rotated."""

    def __init__(self, output: Path, names: tuple[str, ...], endless: bool = False) -> None:
        self.output, self.path, self._names, self._endless = output, _journal(output), names, endless
        self._format, self._read_at = _format(self.path, names), ""
        self._recent: deque[bytes] = deque(maxlen=RECENT_ROWS)
        self._folder, self._synced = checksum(os.getcwd()), time.monotonic()

    def earlier(self) -> Iterator[Record]:
        """The rows that are there already."""
        present = Counter[int]()
        for record in _records(self.output) if self.output != self.path and self.output.exists() else ():
            if record.values:
                present[_identity(record.values)] += 1
                yield record
        # A run can be killed after its journal has gone into the Parquet file, and before it is removed.
        yield from (record for record in self._appended() if not (present and _take(present, record.values)))

    def _appended(self) -> Iterator[Record]:
        """The rows of the file that is appended to. New rows are then written in the layout that these have."""
        self._format, self._read_at = _format(self.path, self._names), stamp_of(self.path)
        yield from (each for each in (_records(self.path, self._format) if self.path.exists() else ()) if each.values)

    def clear(self) -> None:
        """Make way for a new run. A file that a person has edited is kept under another name."""
        for path in {self.output, self.path} - {STANDARD_OUTPUT}:
            if path.exists() and _is_edited(path):
                kept = shutil.copy2(path, _free_name(path, "edited"))
                log.warning("%s held edits that fobor did not make. They are kept in %s.", path, kept)
            if parquet.is_parquet(path):
                path.resolve().unlink(missing_ok=True)
            elif path.exists():
                os.truncate(path, 0)

    @contextmanager
    def appending(self) -> Iterator[None]:
        if self.path == STANDARD_OUTPUT:
            self._file: IO[bytes] = sys.stdout.buffer
            self._write(self._format.header())
            yield
            return
        self._open()
        try:
            yield
            self(Batch([]))
        finally:
            if not self._file.closed:
                with self._file, self._naming_faults():
                    os.fsync(self._file.fileno())
        if self.output != self.path:
            rows = (record.checked() for record in self.earlier() if record.file == self.path)
            parquet.extend(self.output.resolve(), self._names, rows)
            self.path.unlink()

    def __call__(self, batch: Batch) -> None:
        if self.path != STANDARD_OUTPUT and self._was_saved():
            self._follow()
        rows = [sealed(row, self._folder) for row in batch.new_rows]
        self._write(self._format.encode(rows))
        if self.path != STANDARD_OUTPUT:
            self._recent.extend(pickle.dumps([row.get(name) for name in self._names]) for row in rows)

    def _open(self) -> None:
        """Go on at the end of the file, in the layout that it has now."""
        if stamp_of(self.path) != self._read_at:
            deque(self._appended(), maxlen=0)
        with self._naming_faults():
            self._file = open_movable(self.path)
            self._size = self._file.tell()
            if unfinished := _encoded(self._format.unfinished):
                (kept := _free_name(self.path.with_suffix(".txt"), "unfinished")).write_bytes(unfinished)
                log.warning("%s ended in the middle of a row. That line is now in %s.", self.path, kept)
                self._size = self._file.truncate(self._size - len(unfinished))
        self._write(self._format.line_end if self._size else self._format.header())
        self._start = self._first_bytes()

    def _first_bytes(self) -> bytes:
        self._file.seek(0)
        return self._file.read(256)

    def _is_at_path(self) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(self.path.stat(), os.fstat(self._file.fileno()))
        return False

    def _was_saved(self) -> bool:
        """Whether another program has replaced, removed or rewritten the file."""
        is_same = self._is_at_path() and self._file.seek(0, os.SEEK_END) == self._size
        return not (is_same and self._first_bytes().startswith(self._start))

    def _follow(self) -> None:
        """Go on in the file that is there now, and first add the rows that it has lost."""
        seen = None
        while seen != (seen := stamp_of(self.path)):
            time.sleep(SAVE_SECONDS)
        is_rotated = self._endless and not (self.path.exists() and self.path.stat().st_size)
        was_replaced = not self._is_at_path()
        try:
            present = Counter(_identity(record.values) for record in self._appended())
        except FoborError as error:
            kept = self.path.rename(_free_name(self.path, "saved"))
            log.warning("%s It is now %s, and the rows go on in a new file.", error, kept)
            present = Counter()
        buffered = io.BufferedReader(cast(io.FileIO, self._file))  # standard output is never followed
        with io.TextIOWrapper(buffered, "utf-8", "surrogateescape", newline="") as before:
            self._open()
            if is_rotated:
                self._recent.clear()
            elif was_replaced:  # the file that we had open is whole, though it has lost its name
                before.seek(0)
                self._restore((each.values for each in _format(self.path).read(before) if each.values), present)
            else:
                recent = (dict(zip(self._names, pickle.loads(row), strict=True)) for row in self._recent)
                if self._restore(recent, present) == RECENT_ROWS:
                    log.warning("%s was saved over more than %d rows. The older ones are lost.", self.path, RECENT_ROWS)

    def _restore(self, rows: Iterable[Row], present: Counter[int]) -> int:
        restored = 0
        for lost in batched((row for row in rows if not _take(present, row)), 1000, strict=False):
            self._write(self._format.encode(lost))
            restored += len(lost)
        return restored

    def _write(self, text: str) -> None:
        data = memoryview(_encoded(text))
        with self._naming_faults():
            if self.path == STANDARD_OUTPUT:
                self._file.write(data)
                self._file.flush()
                return
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                self._file.truncate(self._size)  # so that a full disk leaves whole rows
                raise
            self._size += len(_encoded(text))
            if time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FoborError(
                f"{self.path} can't be written ({error.strerror}). Mend that, then add --resume."
            ) from None


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _identity(row: Row) -> int:
    """The same for two copies of a row, whatever a person has since done to one's verdict or label."""
    return hash((os.path.normpath(str(row["path"])), row["stamp"], frame_of(row), part_of(row)))


def _take(present: Counter[int], row: Row) -> bool:
    """Whether the row is among those counted, from which it is then taken."""
    present[key := _identity(row)] -= 1
    return present[key] >= 0


def _is_edited(path: Path) -> bool:
    """Whether the file holds anything that fobor did not write."""
    try:
        return any(has_notes or (row and is_corrected(row)) for _, _, row, has_notes in _records(path))
    except FoborError:
        return True


def _free_name(path: Path, word: str) -> Path:
    names = (path.with_stem(f"{path.stem}.{word}{f'-{number}' * (number > 1)}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
