"""Paths, checksums, and writing a file so that it appears whole or not at all."""

import errno
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from fobor.errors import DiskFullError, FoborError, check

type PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 * 2**20
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# What file managers leave in any folder that has been looked at.
LITTER = (".DS_Store", "._", "Thumbs.db", "desktop.ini")


def as_paths(paths: PathLike | Iterable[PathLike]) -> list[str]:
    """One path or many, as a list."""
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def digest(*values: Any) -> str:
    """SHA-256 of values that JSON can hold."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_output(path: PathLike | None, suffixes: tuple[str, ...], mark: bytes) -> None:
    """Refuse a name with another suffix, and refuse to overwrite a file that lacks fobor's `mark` near its start."""
    if path:
        check(Path(path).suffix.lower() in suffixes, f"{path} must end in {suffixes[0]}.")
        with suppress(FileNotFoundError), open(path, "rb") as file:
            check(mark in file.read(1024), f"{path} exists, and fobor did not write it. Choose another name.")


def open_movable(path: Path) -> IO[bytes]:
    """For reading and appending, with no buffer. It can be renamed or removed while it is open, on Windows too."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        share_all, open_or_create = 7, 4  # Python's own `open` leaves out FILE_SHARE_DELETE
        access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
        handle = _winapi.CreateFile(str(path), access, share_all, 0, open_or_create, 0, 0)
        return open(msvcrt.open_osfhandle(handle, os.O_APPEND | os.O_NOINHERIT), "a+b", buffering=0)
    return path.open("a+b", buffering=0)


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """A failed write does not say which file it was for, and native libraries give its cause only as text."""
    try:
        yield
    except FoborError:
        raise
    except Exception as error:
        codes = [code for code in NO_ROOM if code == getattr(error, "errno", None) or os.strerror(code) in str(error)]
        if not codes:
            raise
        raise DiskFullError(
            f"{path} can't be written ({os.strerror(codes[0])}). Free some space, and try again."
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete. Its folder is made if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming_full_disk(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=".fobor-") as scratch:
        with (Path(scratch) / "new").open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
