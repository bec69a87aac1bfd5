"""Locks between processes. A lock's file is hidden beside what it guards, and is there only while it is held."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

POLL_SECONDS = 0.2

# Each held lock, as its process, its thread and its file.
_held: set[tuple[int, int, Path]] = set()


@contextmanager
def exclusive(path: Path, when_busy: Callable[[], None]) -> Iterator[bool]:
    """Hold the right to change `path`. Gives False where this thread held it already.

    If another holds it, `when_busy` is called once. It may raise; otherwise this waits.
    """
    real = path.resolve()
    file = real.parent / f".{real.name}.lock"
    key = (os.getpid(), threading.get_ident(), file)
    if key in _held:
        yield False
        return
    real.parent.mkdir(parents=True, exist_ok=True)
    if not (lock := _acquire(file, 0)):
        when_busy()
        while not (lock := _acquire(file, POLL_SECONDS)):
            pass
    _held.add(key)
    try:
        yield True
    finally:
        _held.remove(key)
        with suppress(OSError):  # Windows can't remove an open file, so there the library does so on release
            file.unlink()
        lock.release()


def _acquire(file: Path, seconds: float) -> FileLock | None:
    """The last holder removes the file, so a lock counts only if one file was in place from before it until after."""
    lock = FileLock(file)
    with file.open("ab") as before, suppress(Timeout):
        lock.acquire(seconds)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(before.fileno()), file.stat()):
                return lock
        lock.release()
    return None
