"""Models and bundles on disk: folders that appear whole, with a format version and a checksum for every file."""

import hashlib
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import msgspec

from fobor.bundle.swapping import HIDDEN, READY, Swap
from fobor.errors import FoborError, check
from fobor.system.files import LITTER, MAX_TEXT_BYTES, digest, file_digest, naming_full_disk, replacing
from fobor.system.locking import exclusive
from fobor.system.progress import log
from fobor.system.signals import unwinding

FORMAT = 3
MAKERS = {"model": "fobor train", "bundle": "fobor export"}
# A manifest's fields that keep another name on disk, where other programs read them.
STORED_NAMES = {"preprocessing": "framing"}


@dataclass(frozen=True)
class _Version:
    format: int


@dataclass(frozen=True)
class _Envelope:
    """A manifest as it is stored. `checksum` covers `content` and the checksums in `files`."""

    format: int
    checksum: str = ""
    files: dict[str, str] | None = None
    content: Any = None


def _renamed(content: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in content.items()}


@dataclass(frozen=True)
class Store[T]:
    """One kind of folder, described by a manifest of type `schema` in `<kind>.json`.

    A file with one of the `reserved` names is fobor's even where the manifest does not list it, as happens when one
    folder has been copied over another.
    """

    kind: str
    schema: type[T]
    reserved: Collection[str] = ()

    @property
    def manifest(self) -> str:
        return f"{self.kind}.json"

    def read(self, folder: Path, copy: Path | None = None) -> tuple[T, dict[str, str], str]:
        """The manifest, each file's checksum and that of the whole, once everything has been found intact.

        With `copy`, the files are copied to that folder and checked there.
        """
        while True:
            text = self._text(folder)
            envelope = self._envelope(folder, text)
            content, files = self._content(folder, envelope), envelope.files or {}
            try:
                for name, checksum in files.items():
                    if self._checksum_of(folder, name, copy) != checksum:
                        raise self.damaged(folder, f"{name} is cut short or has been edited")
            except FoborError:
                if self._text(folder) == text:
                    raise
                continue  # another command has changed the folder meanwhile
            if copy:
                (copy / self.manifest).write_bytes(text)
            return content, files, envelope.checksum

    def described(self, folder: Path) -> T:
        """The manifest alone, whatever state the other files are in."""
        return self._content(folder, self._envelope(folder, self._text(folder)))

    def listed(self, folder: Path) -> dict[str, str] | None:
        """The checksums that the manifest lists now, without checking the files. None if it can't be read."""
        with suppress(FoborError):
            return self._envelope(folder, self._text(folder)).files or {}
        return None

    def stated_checksum(self, folder: Path) -> str | None:
        """The checksum of the whole that the manifest states now, without checking it."""
        with suppress(FoborError):
            return self._envelope(folder, self._text(folder)).checksum
        return None

    def seal(self, folder: Path, content: T) -> None:
        """Write the manifest, over all that the folder holds."""
        files = {name: file_digest(folder / name) for name in self._names(folder)}
        plain = _renamed(msgspec.json.decode(msgspec.json.encode(content)), STORED_NAMES)
        with replacing(folder / self.manifest) as file:
            file.write(msgspec.json.format(msgspec.json.encode(_Envelope(FORMAT, digest(files, plain), files, plain))))

    @contextmanager
    def locked(self, folder: Path) -> Iterator[None]:
        """Hold the right to change `folder`, waiting for any other command that has it. A thread may nest this."""
        swap, message = Swap(folder, self.manifest), "Another command is changing the %s %s. Waiting for it to end."
        check(
            all(os.access(place, os.W_OK) for place in (swap.guarded.parent, folder) if place.exists()),
            f"{folder} can't be written. Mend its permissions, or write the {self.kind} elsewhere with -o.",
        )
        with exclusive(swap.guarded, lambda: log.warning(message, self.kind, folder)) as outermost:
            if outermost:
                swap.tidy()
            yield

    @contextmanager
    def staging(self, folder: Path, keep_others: bool = False) -> Iterator[Path]:
        """An empty folder whose files take the place of those in `folder` if the block ends well.

        Files that fobor did not write are refused, or with `keep_others` left as they are.
        """
        swap = Swap(folder := folder.resolve(), self.manifest)
        with unwinding(), naming_full_disk(folder), self.locked(folder):
            self.check_replaceable(folder, keep_others)
            try:
                yield (staged := swap.begin())
                new, others = set(self._names(staged)), self.check_replaceable(folder, keep_others)
                for name in new.intersection(others):
                    raise FoborError(f"{folder} holds {name}, which fobor did not write and now needs. Rename it.")
                swap.commit(staged, set(self._names(folder)) - new - set(others))
            finally:
                swap.tidy()

    def check_replaceable(self, folder: Path, keep_others: bool = False) -> list[str]:
        """Only an empty folder, or one of this kind, may be overwritten. Returns the files that were added to it."""
        if self.is_vacant(folder):
            return []
        if (ours := self.listed(folder)) is None:
            raise FoborError(
                f"{folder} exists and is not a fobor {self.kind}, or its {self.manifest} can't be read. "
                "Choose another output, or remove it."
            )
        others = [name for name in self._names(folder) if name not in ours and name not in self.reserved]
        if others and not keep_others:
            raise FoborError(
                f"{folder} holds {others[0]}, which fobor did not write. Move it, or choose another output."
            )
        return others

    def is_vacant(self, folder: Path) -> bool:
        """Whether there is nothing at this path, or only an empty folder."""
        try:
            return all(name.startswith(HIDDEN) for name in os.listdir(folder))
        except FileNotFoundError:
            return True
        except NotADirectoryError:
            return False
        except OSError as error:
            raise self._unreadable(folder, error) from None

    def damaged(self, folder: Path, cause: str) -> FoborError:
        remedy = f"Copy it again, or remake it with `{MAKERS[self.kind]}`."
        return FoborError(f"the {self.kind} {folder} is damaged: {cause}. {remedy}")

    def _unreadable(self, folder: Path, error: OSError) -> FoborError:
        remedy = "Give this user permission to read it." if isinstance(error, PermissionError) else "Check the path."
        return FoborError(f"the {self.kind} {folder} can't be read ({error.strerror}: {error.filename}). {remedy}")

    def _names(self, folder: Path) -> list[str]:
        paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
        names = {path.relative_to(folder).as_posix() for path in paths if not path.name.startswith(LITTER)}
        return sorted(name for name in names - {self.manifest} if not name.startswith(HIDDEN))

    def _open(self, folder: Path, name: str) -> BufferedReader | None:
        """One of the folder's files as of its last committed change, or None if there is no such regular file."""
        if "\0" in name or Path(name).anchor or ".." in Path(name).parts:
            raise self.damaged(folder, f"{name} lies outside it")
        for path in (folder / READY / name, folder / name):
            try:
                if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
                    raise self.damaged(folder, f"{name} lies outside it")
                if stat.S_ISREG(path.stat().st_mode):
                    return path.open("rb")
            except FileNotFoundError, NotADirectoryError:
                continue
            except OSError as error:
                if path == folder / name:  # READY may be private to the command that is writing it
                    raise self._unreadable(folder, error) from None
        return None

    def _checksum_of(self, folder: Path, name: str, copy: Path | None) -> str:
        if not (file := self._open(folder, name)):
            raise self.damaged(folder, f"{name} is missing")
        with file:
            if not copy:
                return hashlib.file_digest(file, "sha256").hexdigest()
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            with (copy / name).open("wb") as target:
                shutil.copyfileobj(file, target)
        return file_digest(copy / name)

    def _text(self, folder: Path) -> bytes:
        if not (file := self._open(folder, self.manifest)):
            remedy = f"`{MAKERS[self.kind]}` makes one."
            check(folder.exists(), f"there is no {self.kind} at {folder}. {remedy}")
            found = next((f"a {kind}, " for kind in MAKERS if (folder / f"{kind}.json").is_file()), "")
            raise FoborError(f"{folder} is {found}not a {self.kind}: it has no {self.manifest}. {remedy}")
        with file:
            if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES:
                raise self.damaged(folder, f"{self.manifest} is over {MAX_TEXT_BYTES >> 20} MB")
            return file.read()

    def _envelope(self, folder: Path, text: bytes) -> _Envelope:
        try:
            version = msgspec.json.decode(text, type=_Version).format
            check(
                version <= FORMAT, f"{folder} has format {version}, and this fobor reads up to {FORMAT}. Upgrade fobor."
            )
            return msgspec.json.decode(text, type=_Envelope)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self.damaged(folder, f"{self.manifest} can't be read ({error})") from None

    def _content(self, folder: Path, envelope: _Envelope) -> T:
        if envelope.checksum != digest(envelope.files or {}, envelope.content):
            raise self.damaged(folder, f"{self.manifest} has been edited")
        fields = {stored: name for name, stored in STORED_NAMES.items()}
        try:
            return msgspec.convert(_renamed(msgspec.convert(envelope.content, dict[str, Any]), fields), self.schema)
        except (msgspec.ValidationError, FoborError) as error:
            raise self.damaged(folder, f"{self.manifest} is not valid ({error})") from None
