"""Replacing a folder's files, so that a reader, or a kill at any moment, finds the old set or the new one whole.

The new files are written in a hidden folder inside the old one, and renaming that to READY commits the change. They
are then moved into place one by one, the manifest last, and meanwhile readers look in READY first. The folder itself
is never renamed, so it may be a mount point, or be open on Windows. A folder that does not exist yet is written
beside its place, and renamed.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

# What fobor keeps in a folder while it changes it starts with this.
HIDDEN = ".fobor."
READY = f"{HIDDEN}partial/ready"
BUSY_SECONDS = 10


class Swap:
    """Only the holder of the lock on `guarded` may call `commit` and `tidy`."""

    def __init__(self, folder: Path, manifest: str) -> None:
        self.folder, self._manifest = folder.resolve(), manifest
        parent, self._ready = self.folder.parent, self.folder / READY
        self._scratches = (parent / f".{self.folder.name}.partial", self._ready.parent)
        is_volume = self.folder.is_dir() and (os.path.ismount(self.folder) or not os.access(parent, os.W_OK))
        self.guarded = self.folder / "fobor" if is_volume else self.folder

    def begin(self) -> Path:
        """An empty folder for the new files."""
        new = self._scratches[self.folder.exists()] / "new"
        new.mkdir(parents=True)
        return new

    def commit(self, new: Path, outdated: Iterable[str]) -> None:
        """`outdated` are the old folder's own files that the new one lacks."""
        target = self._ready if self.folder.exists() else self.folder
        target.parent.mkdir(exist_ok=True)
        _when_free(new.rename, target)
        for name in outdated:
            _when_free(os.unlink, self.folder / name)

    def tidy(self) -> None:
        """Finish a change that has been committed, and remove what is left of any other."""
        if self._ready.resolve() == self._ready:
            files = [path for path in self._ready.rglob("*") if not path.is_dir()]
            for path in sorted(files, key=lambda path: path == self._ready / self._manifest):
                target = self.folder / path.relative_to(self._ready)
                if target.parent.resolve().is_relative_to(self.folder):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    _when_free(os.replace, path, target)
        for scratch in self._scratches:
            if scratch.exists():
                _when_free(shutil.rmtree, scratch)


def _when_free(change: Callable[..., object], *paths: Path) -> None:
    """Windows refuses to move or delete a file while a server or a virus scanner reads it, which is never for long."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            change(*paths)
            return
        except OSError as error:
            if not hasattr(error, "winerror") or time.monotonic() > deadline:
                raise
        time.sleep(0.05)
