"""Finding the photos under some paths, and those that a list of paths names."""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import filetype

from fobor.errors import FoborError
from fobor.inputs.text_files import as_file_name, read_lines
from fobor.system.files import PathLike, as_paths

PHOTO_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|avif|hei[cf]|hif|bmp|gif|tiff?|jp2|p[pgbn]m)", re.I)
SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
SORTED_MARK = ".fobor-sorted"
# A folder that holds one of these is fobor's own output: sorted copies, or a model with its reduced photos.
OWN_MARKS = (SORTED_MARK, "backbone.safetensors")


def is_passed_over(folder: str) -> bool:
    """Hidden and system folders, and fobor's own, hold no input."""
    name = os.path.basename(folder)
    is_own = any(os.path.exists(os.path.join(folder, mark)) for mark in OWN_MARKS)
    return name.startswith(".") or name in SYSTEM_FOLDERS or is_own


def check_exists(path: PathLike) -> None:
    """`os.path.exists` would call a path missing when it is only forbidden."""
    try:
        os.lstat(path)
    except PermissionError:
        raise forbidden(path) from None
    except OSError, ValueError:
        raise FoborError(f"{path} does not exist.") from None


def forbidden(path: PathLike) -> FoborError:
    return FoborError(f"{path} can't be read: permission denied. Let this user read it and the folders above it.")


def may_be_folder(entry: os.DirEntry[str] | str) -> bool:
    """A link to a forbidden place counts as a folder, so that the attempt to list it reports the cause."""
    try:
        return stat.S_ISDIR(os.stat(entry).st_mode) if isinstance(entry, str) else entry.is_dir()
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)


class Walk:
    """The photos under some files and folders, each once, in a repeatable order, as paths that open from here.

    A file that is named outright always counts. A folder that can't be listed is yielded too, to get its error row.
    `also` are the suffixes of other files to yield.
    """

    def __init__(
        self, paths: PathLike | Iterable[PathLike], must_exist: bool = True, also: tuple[str, ...] = ()
    ) -> None:
        self.paths, self.also = as_paths(paths), also
        self.skipped: Counter[str] = Counter()
        self.forbidden: list[str] = []  # the folders that this user may not list
        for path in self.paths if must_exist else ():
            check_exists(path)

    def __iter__(self) -> Iterator[str]:
        self.skipped.clear()
        self.forbidden.clear()
        folders: set[str] = set()
        named: set[tuple[str, str]] = set()
        for path in self.paths:
            if may_be_folder(path):
                yield from self._tree(path, folders, named)
            elif _is_new(path, folders, named):
                yield path

    def _tree(self, root: str, folders: set[str], named: set[tuple[str, str]]) -> Iterator[str]:
        waiting = [root]
        while waiting:
            folder = waiting.pop()
            real = os.path.realpath(folder)
            if real in folders:
                continue
            folders.add(real)
            try:
                with os.scandir(folder) as listing:
                    entries = sorted((entry.name, may_be_folder(entry), entry.is_symlink()) for entry in listing)
            except OSError as error:
                self.forbidden += [folder] if isinstance(error, PermissionError) else []
                yield folder
                continue
            children = []
            for name, is_folder, is_link in entries:
                path = os.path.join(folder, name)
                if is_folder and is_passed_over(path):
                    self.skipped["hidden or system folder"] += 1
                elif is_folder:
                    # A link to a folder above is a loop, and would pull in that folder's other contents.
                    children += [] if is_link and Path(real).is_relative_to(os.path.realpath(path)) else [path]
                elif not (_is_photo(folder, name) or (name.lower().endswith(self.also) and name[0] != ".")):
                    self.skipped["hidden" if name.startswith(".") else Path(name).suffix.lower() or "no suffix"] += 1
                elif _is_new(path, folders, named) if is_link and os.path.exists(path) else (real, name) not in named:
                    yield path
            waiting += reversed(children)

    def describe_skipped(self) -> str:
        """Such as "3 .pdf, 1 hidden"."""
        return ", ".join(f"{count} {kind}" for kind, count in self.skipped.most_common(6))


def _is_new(path: str, folders: set[str], named: set[tuple[str, str]]) -> bool:
    """Whether the file that a path or a link leads to has not been met yet. It is then added to `named`."""
    folder, name = os.path.split(path)
    leads_on = os.path.islink(path) and os.path.exists(path)
    place = os.path.split(os.path.realpath(path)) if leads_on else (os.path.realpath(folder), name)
    if place in named or (place[0] in folders and _is_photo(*place)):
        return False
    named.add(place)
    return True


def is_photo_name(path: str) -> bool:
    return bool(PHOTO_SUFFIX.fullmatch(os.path.splitext(path)[1]))


def _is_photo(folder: str, name: str) -> bool:
    suffix, path = os.path.splitext(name)[1][1:], os.path.join(folder, name)
    if name.startswith(".") or (suffix.isalnum() and not suffix.isdigit()):
        return is_photo_name(name) and not name.startswith(".")
    # "IMG_0042" and "scan 2024.05.01 front" have no real suffix, so their content decides.
    try:
        return os.path.isfile(path) and filetype.is_image(path)
    except OSError as error:
        return isinstance(error, PermissionError)  # it may be a photo, so it gets an error row


def locate(line: str, folder: PathLike) -> str | None:
    """The file that a line of a list means, quoted or not, from here or else from `folder`. None for a comment."""
    bare = line[1:-1] if len(line) > 1 and line[0] == line[-1] in "\"'" else line
    forms = [line, os.path.expanduser(bare), bare.replace("\\", "/")]
    forms += map(as_file_name, tuple(forms))
    existing = next(filter(os.path.lexists, forms + [os.path.join(folder, form) for form in forms]), None)
    return existing or (None if line.startswith("#") else as_file_name(bare))


def read_path_list(path: PathLike) -> list[str]:
    """The paths in a file that has one a line."""
    return [found for line in read_lines(path) if (found := locate(line, os.path.dirname(path)))]
