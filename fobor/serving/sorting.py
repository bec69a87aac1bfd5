"""The sink for --sort-into. An original is only ever read, and only what fobor filed is ever removed."""

import filecmp
import json
import os
import shutil
import tempfile
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice, takewhile
from pathlib import Path

import numpy as np
from PIL import Image

from fobor.errors import FoborError, check, choose
from fobor.inputs.datasets.naming import MAX_NAME_BYTES, VERDICT_FOLDERS, folder_name, short_hash
from fobor.inputs.photos.walk import SORTED_MARK
from fobor.inputs.video.sources import is_video_name
from fobor.serving.rows import Row, frame_of, is_picture, part_of
from fobor.serving.scoring import Batch
from fobor.serving.stamps import Stamp, stamp_of
from fobor.system.files import LITTER, replacing
from fobor.system.progress import log

# A long run remembers this many of the names that it has filed.
MOST_RECENT = 20_000


def _copy(source: Path, target: Path) -> None:
    """The copy takes its name only when whole."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fobor-") as scratch:
        whole = shutil.copy2(source, Path(scratch) / "copy")
        if os.path.lexists(target):
            raise FileExistsError(target)
        os.rename(whole, target)


MODES: dict[str, Callable[[Path, Path], None]] = {
    "copy": _copy,
    "link": lambda source, target: target.symlink_to(source),
    "hardlink": lambda source, target: target.hardlink_to(source),
}


def _output_folder(row: Row) -> str:
    return VERDICT_FOLDERS[row["verdict"]] + (f"/{folder_name(row['label'])}" if row["verdict"] == "known" else "")


class Sorter:
    """Files each row's photo or frame in the output folder of its verdict and class, unless it is there already.

    A photo whose verdict has changed leaves its old folder. A hidden file in the root, the mark, lists what fobor has
    placed, so that a photo that a person has moved stays where they put it.
    """

    def __init__(self, root: Path, mode: str, dry_run: bool) -> None:
        self.root, self._place, self._dry_run = root, choose(MODES, mode, "sort mode"), dry_run
        self._mark = root / SORTED_MARK
        if root.exists() and not self._mark.exists():
            check(
                root.is_dir() and all(path.name.startswith(LITTER) for path in root.iterdir()),
                f"{root} holds files that fobor did not sort. Give --sort-into a new or empty folder.",
            )
        # For each file name, the output folders that hold such a file, and whether fobor put it there.
        self._index = ChainMap[str, dict[str, bool]]({}, _read_index(self._mark))

    def __call__(self, batch: Batch) -> None:
        for row, pixels, _ in batch.outcomes:
            try:
                if pixels is not None:
                    self._file_frame(row, pixels)
                elif not (is_video_name(row["path"]) or is_picture(row)):
                    self._file_photo(row)
            except OSError as error:
                raise FoborError(
                    f"{row['path']} can't be filed in {self.root / _output_folder(row)} ({error.strerror}). "
                    "Mend that or choose another --sort-mode, then add --resume."
                ) from None

    def lacks_frame(self, row: Row) -> bool:
        """Whether a frame's picture is missing, or lies where fobor put it before the row was corrected."""
        folders = self._index.get(_frame_name(row), {})
        return _output_folder(row) not in folders and all(folders.values())

    def _file_frame(self, row: Row, pixels: np.ndarray) -> None:
        """A frame or a crop is saved as a JPEG, so that it can be checked and taught."""

        def save(target: Path) -> None:
            with replacing(target) as file:
                Image.fromarray(pixels).save(file, "JPEG", quality=95, subsampling=0)

        if self.lacks_frame(row):
            name = _frame_name(row)
            earlier = list(self._index.get(name, ()))
            what = part_of(row) or f"frame {row['frame']}"
            self._put(f"{what} of {row['path']}", _output_folder(row), name, save)
            for folder in earlier:
                self._withdraw(folder, name)

    def _file_photo(self, row: Row) -> None:
        """A photo that has changed since it was scored is not filed, because the verdict is not its own."""
        path, folder = row["path"], _output_folder(row)
        source, stamp = Path(os.path.realpath(path)), Stamp.of(row).file or stamp_of(path)
        if not (stamp_of(path) == stamp and source.is_file() and os.access(source, os.R_OK)):
            return

        def place(target: Path) -> None:
            self._place(source, target)
            if stamp_of(path) != stamp:
                target.unlink()

        names = _names(path)
        # Look for earlier copies under every name that it may have been given. Strays are those in other folders.
        used = [*islice(names, 2), *takewhile(self._index.__contains__, names)]
        places = [(at, name) for name in used for at in {folder, *self._index.get(name, ())}]
        copies = [(at, name) for at, name in places if _is_copy(self.root / at / name, source)]
        strays = [(at, name) for at, name in copies if not self._is_same_folder(at, folder)]
        if not all(self._index[name][at] for at, name in strays):
            return  # a person has moved it
        if strays == copies:  # none is in the right folder yet
            self._put(path, folder, next(name for name in _names(path) if self._is_free(folder, name)), place)
        for at, name in strays:
            if (self.root / at).resolve() / name not in (source, Path(path).parent.resolve() / Path(path).name):
                self._withdraw(at, name)  # otherwise the sorted folder is the input, and this is the original

    def _put(self, what: str, folder: str, name: str, write: Callable[[Path], None]) -> None:
        if self._dry_run:
            log.info("Would file %s as %s", what, self.root / folder / name)
        else:
            self._note(f"{folder}/{name}")
            (self.root / folder).mkdir(parents=True, exist_ok=True)
            write(self.root / folder / name)
        self._index[name] = self._index.get(name, {}) | {folder: True}
        if len(self._index.maps[0]) >= MOST_RECENT and not self._dry_run:
            self._index.maps[0].clear()
            self._shorten_mark()

    def _withdraw(self, folder: str, name: str) -> None:
        if self._dry_run:
            log.info("Would remove %s, which is filed under an earlier verdict", self.root / folder / name)
        else:
            (self.root / folder / name).unlink(missing_ok=True)
            self._note([f"{folder}/{name}"])

    def _note(self, entry: str | list[str]) -> None:
        """Add to the mark a file that is placed, or in a list one that is removed."""
        self.root.mkdir(parents=True, exist_ok=True)
        with self._mark.open("a", encoding="ascii") as mark:
            found = () if mark.tell() else (f"{at}/{name}" for name, folders in self._index.items() for at in folders)
            mark.writelines(f"{json.dumps(each)}\n" for each in (*found, entry))

    def _shorten_mark(self) -> None:
        """Drop the lines of files that have since been taken away."""
        with replacing(self._mark) as file:
            for path, is_placed in _read_mark(self._mark):
                if os.path.lexists(self.root / path):
                    file.write(f"{json.dumps(path if is_placed else [path])}\n".encode())

    def _is_free(self, folder: str, name: str) -> bool:
        return not (
            os.path.lexists(self.root / folder / name) or (self._dry_run and folder in self._index.get(name, ()))
        )

    def _is_same_folder(self, one: str, other: str) -> bool:
        """Some file systems take "Bolt" and "bolt" for one folder."""
        return one == other or ((self.root / other).exists() and (self.root / one).samefile(self.root / other))


def _read_index(mark: Path) -> dict[str, dict[str, bool]]:
    """Earlier releases left the mark empty, and then every file counts as fobor's."""
    placed, index = dict(_read_mark(mark) if mark.exists() else ()), dict[str, dict[str, bool]]()
    for path, _, names in mark.parent.walk():
        folder = path.relative_to(mark.parent).as_posix()
        for name in set(names) - {SORTED_MARK}:
            index.setdefault(name, {})[folder] = placed.get(f"{folder}/{name}", not placed)
    return index


def _read_mark(mark: Path) -> Iterator[tuple[str, bool]]:
    with mark.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, LookupError, TypeError):  # a kill can cut a line short
                entry = json.loads(line)
                yield (entry, True) if isinstance(entry, str) else (entry[0], False)


def _frame_name(row: Row) -> str:
    moment = frame_of(row) and frame_of(row).replace(":", "").zfill(6)
    name = folder_name("-".join(filter(None, (Path(row["path"]).stem, moment, part_of(row)))))
    return f"{name}-{short_hash(row['path'] + Stamp.of(row).file)}.jpg"


def _is_copy(target: Path, source: Path) -> bool:
    """Whether `target` is a link to `source`, or a copy of it."""
    if not target.is_file():
        return False
    return target.samefile(source) or (not target.is_symlink() and filecmp.cmp(source, target, shallow=False))


def _names(path: str) -> Iterator[str]:
    """The photo's own name; then one marked by where it came from, since cameras reuse names in every folder."""
    name = Path(path)
    yield name.name
    stem = os.fsdecode(os.fsencode(name.stem)[:MAX_NAME_BYTES])
    for number in count():
        yield f"{stem}-{short_hash(f'{os.path.abspath(path)}{number}')}{name.suffix[:10]}"
