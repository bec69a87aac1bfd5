"""Putting a new folder in an old one's place, so that a kill at any moment leaves one of them whole.

The new folder is built beside the old, and the two change places. A folder that can't be renamed, such as a Docker
volume, gets its new files moved in one by one instead, from a "ready" folder inside it.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# What fobor keeps in a folder that can't be renamed starts with this.
INSIDE = ".fobor."


class Swap:
    """Only the holder of the lock on `guarded` may call the methods that change anything."""

    def __init__(self, folder: Path, manifest: str) -> None:
        self.folder, self._manifest = folder.resolve(), manifest
        parent = self.folder.parent
        self._is_fixed = self.folder.is_dir() and (os.path.ismount(self.folder) or not os.access(parent, os.W_OK))
        self.guarded = self.folder / "fobor" if self._is_fixed else self.folder
        self._inside = self.folder / f"{INSIDE}partial"
        self._scratch = self._inside if self._is_fixed else parent / f".{self.folder.name}.partial"
        self.new, self._old, self._ready = self._scratch / "new", self._scratch / "old", self._inside / "ready"

    @property
    def is_unfinished(self) -> bool:
        """Whether the folder is now neither the old one nor the new."""
        if not self.folder.exists():
            return self._old.exists() and self.new.exists()
        return (self._ready / self._manifest).exists() and self._ready.resolve() == self._ready

    def commit(self, outdated: Iterable[str], others: Iterable[str]) -> None:
        """`outdated` are the old folder's own files that the new one lacks, and `others` those to carry over."""
        if not self.folder.exists():
            self.new.rename(self.folder)
            return
        if not self._is_fixed:
            carried = [self._carry(name) for name in others]
            with suppress(OSError):  # as for a bind mount, or on Windows while a file in it is open
                self.folder.rename(self._old)
            if self._old.exists():
                self.new.rename(self.folder)
                return
            for path in carried:
                path.unlink()
            self._inside.mkdir()
            shutil.move(self.new, self._inside / "new")
        (self._inside / "new").rename(self._ready)
        self.tidy()
        for name in outdated:
            (self.folder / name).unlink()

    def tidy(self) -> None:
        """Undo or finish a swap that was cut short, and remove what is left of it."""
        if self.is_unfinished and not self.folder.exists():
            self._old.rename(self.folder)
        elif self.is_unfinished:
            files = [path for path in self._ready.rglob("*") if not path.is_dir()]
            for path in sorted(files, key=lambda path: path == self._ready / self._manifest):
                target = self.folder / path.relative_to(self._ready)
                if target.parent.resolve().is_relative_to(self.folder):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    os.replace(path, target)
        for scratch in (self._scratch, self._inside):
            if scratch.exists():
                shutil.rmtree(scratch)

    def _carry(self, name: str) -> Path:
        """As a hard link if that can be, so that a program which is writing the file goes on undisturbed."""
        source, target = self.folder / name, self.new / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            target.symlink_to(source.readlink())
        else:
            link_or_copy(source, target)
        return target


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copy2(source, target)
