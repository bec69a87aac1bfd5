"""Which files under some paths are photos."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from fobor.bundle.storage import MAX_TEXT_BYTES, PathLike, as_paths
from fobor.errors import FoborError, check
from fobor.inputs.photos.decode import looks_like_photo

SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".mpo",
        ".png",
        ".apng",
        ".webp",
        ".avif",
        ".heic",
        ".heif",
        ".hif",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".jp2",
        ".ppm",
        ".pgm",
        ".pbm",
        ".pnm",
    ]
)
SYSTEM_FOLDERS = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
)
SORTED_MARK = ".fobor-sorted"
# A folder that holds one of these is fobor's own output: sorted copies, or a model with its reduced photos.
OWN_MARKS = (SORTED_MARK, "backbone.safetensors")


def is_passed_over(folder: str) -> bool:
    """Hidden and system folders, and fobor's own, hold no input."""
    name = os.path.basename(folder)
    is_own = any(os.path.exists(os.path.join(folder, mark)) for mark in OWN_MARKS)
    return name.startswith(".") or name in SYSTEM_FOLDERS or is_own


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
        for path in self.paths if must_exist else ():
            check(os.path.lexists(path), f"{path} does not exist.")

    def __iter__(self) -> Iterator[str]:
        self.skipped.clear()
        folders: set[str] = set()
        named: set[tuple[str, str]] = set()
        for path in self.paths:
            if os.path.isdir(path):
                yield from self._tree(path, folders, named)
                continue
            if _is_new(path, folders, named):
                yield path

    def _tree(self, root: str, folders: set[str], named: set[tuple[str, str]]) -> Iterator[str]:
        waiting = [root]
        while waiting:
            folder = waiting.pop()
            real = os.path.realpath(folder)
            if real in folders:
                continue
            folders.add(real)
            files: list[str] = []
            children: list[str] = []
            links: set[str] = set()
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if entry.is_symlink():
                            links.add(entry.name)
                        is_folder = os.path.isdir(entry) if entry.name in links else entry.is_dir()
                        (children if is_folder else files).append(entry.name)
            except OSError:
                yield folder
                continue
            files.sort()
            for name in files:
                if (real, name) in named:
                    continue
                path = os.path.join(folder, name)
                if not (_is_photo(folder, name) or (name.lower().endswith(self.also) and name[0] != ".")):
                    self.skipped["hidden" if name.startswith(".") else Path(name).suffix.lower() or "no suffix"] += 1
                elif name not in links or not os.path.exists(path) or _is_new(path, folders, named):
                    yield path
            for name in sorted(children, reverse=True):
                child = os.path.join(folder, name)
                if is_passed_over(child):
                    self.skipped["hidden or system folder"] += 1
                elif not (os.path.islink(child) and Path(real).is_relative_to(os.path.realpath(child))):
                    waiting.append(child)  # a link to a folder above is a loop, and would pull in its other contents

    def describe_skipped(self) -> str:
        """Such as "3 .pdf, 1 hidden"."""
        return ", ".join(f"{count} {kind}" for kind, count in self.skipped.most_common(6))


def _is_new(path: str, folders: set[str], named: set[tuple[str, str]]) -> bool:
    """Whether the file that a path or a link leads to is neither in a walked folder nor `named`, which it joins."""
    folder, name = os.path.split(path)
    leads_on = os.path.islink(path) and os.path.exists(path)
    place = os.path.split(os.path.realpath(path)) if leads_on else (os.path.realpath(folder), name)
    if place in named or (place[0] in folders and _is_photo(*place)):
        return False
    named.add(place)
    return True


def is_photo_name(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def _is_photo(folder: str, name: str) -> bool:
    if name.startswith("."):
        return False
    if is_photo_name(name):
        return True
    suffix = os.path.splitext(name)[1]
    # "IMG_0042" and "scan 2024.05.01 front" have no real suffix, so their content decides.
    return not (suffix[1:].isalnum() and not suffix[1:].isdigit()) and looks_like_photo(os.path.join(folder, name))


def read_text(path: PathLike) -> str:
    """A text file that a user wrote."""
    check(os.stat(path).st_size <= MAX_TEXT_BYTES, f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MB. Split it.")
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        check("\0" not in text, "")
    except UnicodeDecodeError, FoborError:
        raise FoborError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return text


def read_lines(path: PathLike) -> list[str]:
    """The lines of a text file that a user wrote, less the empty ones."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def locate(line: str, folder: PathLike) -> str | None:
    """The file that a line of a list means, quoted or not, from here or else from `folder`. None for a comment."""
    bare = line[1:-1] if len(line) > 1 and line[0] == line[-1] in "\"'" else line
    forms = [line, os.path.expanduser(bare), bare.replace("\\", "/")]
    existing = next(filter(os.path.lexists, forms + [os.path.join(folder, form) for form in forms]), None)
    return existing or (None if line.startswith("#") else bare)


def read_path_list(path: PathLike) -> list[str]:
    """One path a line."""
    return [found for line in read_lines(path) if (found := locate(line, os.path.dirname(path)))]
