"""Models and bundles on disk: folders that appear whole, with a format version and a checksum for every file."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fobor.bundle.swapping import INSIDE, Swap
from fobor.errors import FoborError, check
from fobor.system.files import LITTER, MAX_TEXT_BYTES, digest, file_digest, naming_full_disk, replacing
from fobor.system.files import PathLike as PathLike
from fobor.system.files import as_paths as as_paths
from fobor.system.files import check_own_file as check_own_file
from fobor.system.locking import exclusive
from fobor.system.signals import unwinding

log = logging.getLogger(__name__)

FORMAT = 3
MAKERS = {"model": "fobor train", "bundle": "fobor export"}
# A manifest's fields that keep another name on disk, where other programs read them.
STORED_NAMES = {"preprocessing": "framing"}


@dataclass(frozen=True)
class _Envelope:
    format: int
    checksum: str = ""
    files: dict[str, str] | None = None
    content: Any = None


def _renamed(content: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in content.items()}


@dataclass(frozen=True)
class Store[T]:
    """One kind of folder, described by a manifest of type `schema` in `<kind>.json`."""

    kind: str
    schema: type[T]

    @property
    def manifest(self) -> str:
        return f"{self.kind}.json"

    def read(self, folder: Path) -> tuple[T, dict[str, str]]:
        """The manifest and the files' checksums, once everything has been found intact."""
        while True:
            before = self.edition(folder)
            try:
                return self._read(folder)
            except FoborError, FileNotFoundError:
                if Swap(folder, self.manifest).is_unfinished:
                    with self.locked(folder):  # waits for the swap to end, or settles one that was killed
                        continue
                if self.edition(folder) == before:
                    raise

    def edition(self, folder: Path) -> tuple[int, int] | None:
        """A value that changes whenever the folder is replaced or sealed again."""
        try:
            status = (folder / self.manifest).stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def listed(self, folder: Path) -> dict[str, str] | None:
        """The checksums that the manifest lists now, without checking the files. None if there is no manifest."""
        try:
            return self._envelope(folder).files or {}
        except FoborError, FileNotFoundError:
            return None

    def _read(self, folder: Path) -> tuple[T, dict[str, str]]:
        envelope = self._envelope(folder)
        files = envelope.files or {}
        if envelope.checksum != digest(files, envelope.content):
            raise self.damaged(folder, f"{self.manifest} has been edited")
        for name, checksum in files.items():
            path = folder / name
            if "\0" in name or not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
                raise self.damaged(folder, f"{name} lies outside it")
            if not path.is_file():
                raise self.damaged(folder, f"{name} is missing")
            if file_digest(path) != checksum:
                raise self.damaged(folder, f"{name} is cut short or has been edited")
        try:
            fields = {stored: name for name, stored in STORED_NAMES.items()}
            content = _renamed(msgspec.convert(envelope.content, dict[str, Any]), fields)
            return msgspec.convert(content, self.schema), files
        except (msgspec.ValidationError, FoborError) as error:
            raise self.damaged(folder, f"{self.manifest} is not valid ({error})") from None

    def seal(self, folder: Path, content: T, files: dict[str, str] | None = None) -> None:
        """Write the manifest, over `files` or else all that the folder holds."""
        if files is None:
            files = {name: file_digest(folder / name) for name in self._names(folder)}
        plain = _renamed(msgspec.json.decode(msgspec.json.encode(content)), STORED_NAMES)
        with replacing(folder / self.manifest) as file:
            file.write(msgspec.json.format(msgspec.json.encode(_Envelope(FORMAT, digest(files, plain), files, plain))))

    @contextmanager
    def locked(self, folder: Path) -> Iterator[None]:
        """Hold the right to change `folder`, waiting for any other command that has it. A thread may nest this."""
        swap, message = Swap(folder, self.manifest), "Another command is changing the %s %s. Waiting for it to end."
        check(
            not swap.guarded.parent.exists() or os.access(swap.guarded.parent, os.W_OK),
            f"{folder} can't be written. Mend its permissions, or write the {self.kind} elsewhere with -o.",
        )
        with exclusive(swap.guarded, lambda: log.warning(message, self.kind, folder)) as outermost:
            if outermost:
                swap.tidy()
            yield

    @contextmanager
    def staging(self, folder: Path, keep_others: bool = False) -> Iterator[Path]:
        """An empty folder that takes the place of `folder` if the block ends well.

        Files that fobor did not write are refused, or with `keep_others` carried over.
        """
        swap = Swap(folder := folder.resolve(), self.manifest)
        with unwinding(), naming_full_disk(folder), self.locked(folder):
            self.check_replaceable(folder, keep_others)
            try:
                swap.new.mkdir(parents=True)
                yield swap.new
                new = set(self._names(swap.new))
                others = self.check_replaceable(folder, keep_others)
                for name in new.intersection(others):
                    raise FoborError(f"{folder} holds {name}, which fobor did not write and now needs. Rename it.")
                swap.commit(set(self._names(folder)) - new - set(others), others)
            finally:
                swap.tidy()

    def check_replaceable(self, folder: Path, keep_others: bool = False) -> list[str]:
        """Only an empty folder, or one of this kind, may be overwritten. Returns the files that were added to it."""
        if not folder.exists():
            return []
        refusal = f"{folder} exists and is not a fobor {self.kind}. Choose another output, or remove it."
        check(folder.is_dir(), refusal)
        if all(path.name.startswith(INSIDE) for path in folder.iterdir()):
            return []
        if (ours := self.listed(folder)) is None:
            raise FoborError(refusal)
        others = [name for name in self._names(folder) if name not in ours]
        if others and not keep_others:
            raise FoborError(
                f"{folder} holds {others[0]}, which fobor did not write. Move it, or choose another output."
            )
        return others

    def damaged(self, folder: Path, cause: str) -> FoborError:
        remedy = f"Copy it again, or remake it with `{MAKERS[self.kind]}`."
        return FoborError(f"the {self.kind} {folder} is damaged: {cause}. {remedy}")

    def _names(self, folder: Path) -> list[str]:
        paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
        names = {path.relative_to(folder).as_posix() for path in paths if not path.name.startswith(LITTER)}
        return sorted(name for name in names - {self.manifest} if not name.startswith(INSIDE))

    def _envelope(self, folder: Path) -> _Envelope:
        path, remedy = folder / self.manifest, f"`{MAKERS[self.kind]}` makes one."
        check(folder.exists(), f"there is no {self.kind} at {folder}. {remedy}")
        if not path.is_file():
            found = next((f"a {kind}, " for kind in MAKERS if (folder / f"{kind}.json").is_file()), "")
            raise FoborError(f"{folder} is {found}not a {self.kind}: it has no {self.manifest}. {remedy}")
        if path.is_symlink() or path.stat().st_size > MAX_TEXT_BYTES:
            raise self.damaged(folder, f"{self.manifest} is a link, or is over {MAX_TEXT_BYTES >> 20} MB")
        try:
            text = path.read_bytes()
            version = msgspec.json.decode(text, type=_Version).format
            check(
                version <= FORMAT, f"{folder} has format {version}, and this fobor reads up to {FORMAT}. Upgrade fobor."
            )
            return msgspec.json.decode(text, type=_Envelope)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self.damaged(folder, f"{self.manifest} can't be read ({error})") from None


@dataclass(frozen=True)
class _Version:
    format: int
