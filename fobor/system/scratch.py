"""Temporary folders that last while any process uses them, and that are cleared away even after a kill."""

import os
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Self

if sys.platform != "win32":
    import fcntl

PREFIX = "fobor-in-use-"


class ScratchPath(Path):
    """A path in a private temporary folder, which is removed once no such path is left."""

    _owner: _Owner | None = None

    @classmethod
    def create(cls) -> Self:
        _remove_unused()
        path = cls((owner := _Owner()).folder)
        path._owner = owner
        return path

    def with_segments(self, *segments: str | os.PathLike[str]) -> Self:
        """pathlib calls this for every path that it derives from this one."""
        path = type(self)(*segments)
        path._owner = self._owner
        return path


class _Owner:
    """Marks a new folder as in use. Forked processes inherit the mark, and it goes when the last has ended."""

    def __init__(self) -> None:
        while True:  # another process may remove the folder before it is marked
            self.folder = Path(tempfile.mkdtemp(prefix=PREFIX))
            with suppress(FileNotFoundError):
                handle = _mark(self.folder)
                if self.folder.exists():
                    weakref.finalize(self, _release, handle)
                    return
                os.close(handle)


def _release(handle: int) -> None:
    os.close(handle)
    _remove_unused()


def _remove_unused() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError):  # it is in use, or another user's
            _remove_unless_marked(folder)


if sys.platform == "win32":

    def _mark(folder: Path) -> int:
        """Windows refuses to delete a file that is open."""
        return os.open(folder / ".mark", os.O_CREAT | os.O_RDWR)

    def _remove_unless_marked(folder: Path) -> None:
        try:
            (folder / ".mark").unlink()
        except FileNotFoundError:
            folder.rmdir()  # it is new and empty, or else this fails
        try:
            shutil.rmtree(folder)
        except PermissionError:  # an engine still maps a file, so leave the folder for the next turn
            (folder / ".mark").touch()

else:

    def _mark(folder: Path) -> int:
        """systemd's cleaning of old temporary files also spares a folder with this lock."""
        handle = os.open(folder, os.O_RDONLY)
        fcntl.flock(handle, fcntl.LOCK_SH)
        return handle

    def _remove_unless_marked(folder: Path) -> None:
        handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(handle)
