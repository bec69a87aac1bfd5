"""The result file: one writer at a time, rows on disk as they are made, and none lost when a person saves it."""

import json
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import IO

from fobor.bundle.storage import replacing
from fobor.errors import FoborError, check
from fobor.serving import parquet
from fobor.serving.reading import STANDARD_OUTPUT, encoded, format_of, is_edited, read_records
from fobor.serving.reading import read_rows as read_rows
from fobor.serving.resuming import Resumer
from fobor.serving.rows import Row, checksum, identity, sealed, stamp_of
from fobor.system.locking import exclusive
from fobor.system.progress import log

SYNC_SECONDS = 5
# An editor is taken to have finished saving once the file has stood still for this long.
SAVE_SECONDS = 0.3


@contextmanager
def lock(path: Path, resume: bool, overwrite: bool) -> Iterator[Path]:
    """Hold the right to write `path`, if nothing would be lost by that. Gives the file that rows are appended to.

    Parquet can't be appended to, so its rows go to a journal, which becomes `path` when the block ends well.
    """
    check(not (resume and overwrite), "--resume and --overwrite contradict each other. Pass one.")
    if path == STANDARD_OUTPUT:
        check(not (resume or overwrite), f"--{'resume' if resume else 'overwrite'} needs a result file. Pass -o FILE.")
        check(hasattr(sys.stdout, "buffer"), "this program has no standard output for rows. Name a result file.")
        yield path
        return
    journal = path.with_name(f"{path.name}.partial.jsonl") if parquet.is_parquet(path) else path
    format_of(journal)

    def refuse() -> None:
        raise FoborError(f"another run is writing {path}. Wait for it, or choose another output.")

    with exclusive(path, refuse):
        for held in (path, journal):
            if held.exists() and any(record.row or record.has_notes for record in islice(read_records(held), 99)):
                check(resume or overwrite, f"{held} exists. Pass --resume to finish it, or --overwrite to replace it.")
        copied = stamp_of(path)
        if resume and journal != path and path.exists():
            _copy_to_journal(path, journal)
        yield journal
        if journal != path:
            if path.exists() and stamp_of(path) != copied:  # a person has saved it during the run
                _copy_to_journal(path, journal)
            with journal.open("rb") as lines:
                parquet.write(map(json.loads, lines), path.resolve())
            journal.unlink()


def _copy_to_journal(path: Path, journal: Path) -> None:
    """The Parquet file's rows, and then those that only the journal has."""
    present: Counter[int] = Counter()
    with replacing(journal) as file:
        for row in parquet.read(path):
            present[identity(row)] += 1
            file.write(f"{json.dumps(row, default=str)}\n".encode())
        for row in _beyond(present, read_rows(journal) if journal.exists() else ()):
            if parquet.NOTES_ROW not in row:
                file.write(f"{json.dumps(row)}\n".encode())


def _beyond(present: Counter[int], rows: Iterable[Row]) -> Iterator[Row]:
    """The rows that are not among those counted in `present`, which is used up."""
    for row in rows:
        if present[key := identity(row)]:
            present[key] -= 1
        else:
            yield row


def clear(path: Path) -> None:
    """Make way for a new run. A file that a person has edited is kept under another name."""
    if path == STANDARD_OUTPUT or not path.exists():
        return
    if is_edited(path):
        kept = shutil.copy2(path, _free_name(path, "edited"))
        log.warning("%s held edits that fobor did not make. They are kept in %s.", path, kept)
    if parquet.is_parquet(path):
        path.resolve().unlink()


def _free_name(path: Path, word: str) -> Path:
    names = (path.with_stem(f"{path.stem}.{word}{f'-{number}' * (number > 1)}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


class ResultFile:
    """Writes rows to a locked path.

    An editor saves the rows that it saw when it opened the file, and often as a new file. So this run's rows are also
    kept in a temporary file, from which those that go missing are written again.
    """

    def __init__(self, path: Path, names: tuple[str, ...], run: str) -> None:
        self.path, self.names, self.run, self.format = path, names, run, format_of(path, names)
        self._file: IO[bytes] | None = None
        self._spare: IO[bytes] | None = None
        self._size, self._first_bytes = 0, b""
        self._folder, self._synced = checksum(os.getcwd()), time.monotonic()

    def start(self) -> None:
        """Begin afresh."""
        if self.path == STANDARD_OUTPUT:
            self._file = sys.stdout.buffer
            self._write(self.format.header())
        else:
            self.path.write_bytes(b"")
            self._open()

    def resume(self, resumer: Resumer) -> set[bytes]:
        """Keep all but the rows that no longer hold, and return the keys of the photos that are done."""
        self.path.open("ab").close()
        before = stamp_of(self.path)
        plan = resumer.plan(read_records(self.path, self.format), self.path)
        if plan.dropped or plan.mended or self.format.is_ragged:
            with replacing(self.path.resolve()) as file:
                for record in read_records(self.path, self.format):
                    if record.number not in plan.dropped:
                        changes = plan.mended.get(record.number)
                        file.write(encoded(self.format.changed(record, changes) if changes else record.text))
                shutil.copymode(self.path, file.name)
                check(stamp_of(self.path) == before, f"{self.path} was saved while it was read. Run this again.")
        self._open()
        return plan.done

    def append(self, rows: list[Row]) -> None:
        """With no rows, this only makes good what an editor has dropped."""
        if self.path != STANDARD_OUTPUT and self._was_saved():
            self._follow()
        if rows:
            rows = [sealed(row, self._folder) for row in rows]
            self._write(self.format.encode(rows), rows)

    def close(self) -> None:
        file, spare, self._file, self._spare = self._file, self._spare, None, None
        if spare:
            spare.close()
        if file and self.path != STANDARD_OUTPUT:
            with file, self._naming_faults():
                os.fsync(file.fileno())

    def _open(self) -> None:
        if self._file:
            self._file.close()
        with self._naming_faults():
            self._file = self.path.open("a+b", buffering=0)
            self._spare = self._spare or tempfile.TemporaryFile(buffering=0, dir=self.path.parent, prefix=".fobor-")  # noqa: SIM115
        self._size = os.fstat(self._file.fileno()).st_size
        if not self._size:
            self.format = format_of(self.path, self.names)
            self._write(self.format.header())
        self._file.seek(0)
        self._first_bytes = self._file.read(256)

    def _was_saved(self) -> bool:
        """Whether another program has replaced, removed or rewritten the file."""
        assert self._file
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return True
        if status.st_size != self._size or not os.path.samestat(status, os.fstat(self._file.fileno())):
            return True
        self._file.seek(0)
        return self._file.read(len(self._first_bytes)) != self._first_bytes

    def _follow(self) -> None:
        """Go on in the file that is there now, in its layout."""
        seen = None
        while seen != (seen := stamp_of(self.path)):
            time.sleep(SAVE_SECONDS)
        form = format_of(self.path, self.names)
        try:
            records = read_records(self.path, form) if self.path.exists() else ()
            present = Counter(identity(record.row) for record in records if record.row)
        except FoborError as error:
            kept = _free_name(self.path, "saved")
            self.path.rename(kept)
            log.warning("%s It is now %s, and the rows go on in a new file.", error, kept)
            form, present = format_of(self.path, self.names), Counter()
        self.format = form
        self._open()
        self._write(form.newline * form.is_ragged)
        for rows in self._spare_rows():
            self._write(self.format.encode(_beyond(present, rows)))

    def _spare_rows(self) -> Iterator[list[Row]]:
        assert self._spare
        end = self._spare.tell()
        self._spare.seek(0)
        while self._spare.tell() < end:
            yield pickle.loads(self._spare.read(int.from_bytes(self._spare.read(8), "big")))

    def _write(self, text: str, new_rows: list[Row] | None = None) -> None:
        assert self._file
        with self._naming_faults():
            self._size += _write_all(self._file, encoded(text))
            if new_rows and self._spare:
                packed = pickle.dumps(new_rows)
                _write_all(self._spare, len(packed).to_bytes(8, "big") + packed)
            if self.path != STANDARD_OUTPUT and time.monotonic() - self._synced > SYNC_SECONDS:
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


def _write_all(file: IO[bytes], data: bytes) -> int:
    done = 0
    while done < len(data):
        done += file.write(data[done:])
    file.flush()
    return done
