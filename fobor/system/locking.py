"""Locks between processes. A lock's file is hidden beside what it guards, and is there only while it is held."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def exclusive(path: Path, when_busy: Callable[[], None]) -> Iterator[bool]:
    """Hold the right to change `path`. Gives False where this thread held it already.

    If another holds it, `when_busy` is called once. It may raise; otherwise this waits.
    """
    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(real.parent / f".{real.name}.lock", is_singleton=True)  # a thread may take a singleton again
    try:
        lock.acquire(0)
    except Timeout:
        when_busy()
        lock.acquire()
    is_outermost = lock.lock_counter == 1
    try:
        yield is_outermost
    finally:
        if is_outermost:
            # filelock sees when the file that it has locked was removed meanwhile, and then locks the new one.
            with suppress(OSError):  # Windows can't remove an open file, so there the library does so on release
                os.unlink(lock.lock_file)
        lock.release()
