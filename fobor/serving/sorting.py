"""Filing photos by verdict and class. An original is only ever read, and only what fobor filed is ever moved."""

import filecmp
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice, takewhile
from pathlib import Path

import numpy as np
from PIL import Image

from fobor.bundle.storage import LITTER, replacing
from fobor.errors import FoborError, check, choose
from fobor.inputs.photos.walk import SORTED_MARK
from fobor.inputs.video.sources import is_video_name
from fobor.serving.rows import Row, Stamp, frame_of, stamp_of
from fobor.system.progress import log

# Classes go under "known", so that one called "unknown" stays distinct.
FOLDERS = {"known": "known", "unknown": "unknown", "review": "review", "error": "errors"}
MAX_NAME_BYTES = 200
# Windows takes these for devices, whatever follows a dot.
DEVICE = r"^(?=(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$))"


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


def folder_name(label: str) -> str:
    """A label as one folder name that any system takes. One that had to change gets a checksum, to stay distinct."""
    safe = re.sub(rf'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$|{DEVICE}', "_", label, flags=re.IGNORECASE)
    safe = safe.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return label if label and safe == label else f"{safe}-{_short_hash(label)}"


def _pile_of(row: Row) -> str:
    return FOLDERS[row["verdict"]] + (f"/{folder_name(row['label'])}" if row["verdict"] == "known" else "")


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


class Sorter:
    """Filing a photo twice changes nothing, so a resumed run files its earlier rows again.

    A photo whose verdict has changed leaves its old folder. The mark lists the files that fobor placed, so that one
    that a person has moved is left where they put it.
    """

    def __init__(self, folder: Path, mode: str, dry_run: bool) -> None:
        self.folder, self.place, self.dry_run = folder, choose(MODES, mode, "sort mode"), dry_run
        self._mark = folder / SORTED_MARK
        if folder.exists() and not self._mark.exists():
            check(
                folder.is_dir() and all(path.name.startswith(LITTER) for path in folder.iterdir()),
                f"{folder} holds files that fobor did not sort. Give --sort-into a new or empty folder.",
            )
        self._piles: dict[str, tuple[str, ...]] = {}  # a file's name -> the folders that hold one of that name
        for pile, _, names in os.walk(folder):
            for name in set(names) - {SORTED_MARK}:
                self._add(Path(pile).relative_to(folder).as_posix(), name)
        self._placed = _listed(self._mark) if self._mark.exists() else set()
        # The mark of an older version is empty, and all that lies beside it counts as fobor's.
        self._unlisted = (
            [] if self._placed else [f"{pile}/{name}" for name, piles in self._piles.items() for pile in piles]
        )
        self._placed.update(self._unlisted)

    def file(self, row: Row) -> None:
        """A photo that has changed since it was scored is not filed: the verdict is not its own."""
        if is_video_name(row["path"]) or frame_of(row):
            return
        source, stamp = Path(os.path.realpath(row["path"])), Stamp.of(row).file or stamp_of(row["path"])
        if not (stamp_of(row["path"]) == stamp and source.is_file() and os.access(source, os.R_OK)):
            return
        pile, names = _pile_of(row), _names(row["path"])
        used = [*islice(names, 2), *takewhile(self._piles.__contains__, names)]
        filed = [
            (at, name) for name in used for at in self._piles.get(name, ()) if _holds(self.folder / at / name, source)
        ]
        strays = [(at, name) for at, name in filed if not self._is_same_pile(at, pile)]
        if any(f"{at}/{name}" not in self._placed for at, name in strays):
            return
        try:
            if len(strays) == len(filed) and not self._put(row["path"], stamp, pile):
                return
            for at, name in strays:
                self._withdraw(at, name, row["path"])
        except OSError as error:
            raise FoborError(
                f"{row['path']} can't be filed in {self.folder / pile} ({error.strerror}). "
                "Mend that or choose another --sort-mode, then add --resume."
            ) from None

    def file_frame(self, row: Row, pixels: np.ndarray) -> None:
        """A video's or camera's frame is saved as a photo, so that it can be checked and taught."""
        name = folder_name(f"{Path(row['path']).stem}-{frame_of(row).replace(':', '').zfill(6)}")
        pile, name = _pile_of(row), f"{name}-{_short_hash(row['path'] + row['stamp'])}.jpg"
        if self.dry_run:
            log.info("Would file frame %d of %s as %s", row["frame"], row["path"], self.folder / pile / name)
        elif name not in self._piles:
            self._list(f"{pile}/{name}")
            (self.folder / pile).mkdir(parents=True, exist_ok=True)
            with replacing(self.folder / pile / name) as file:
                Image.fromarray(pixels).save(file, "JPEG", quality=95, subsampling=0)

    def _put(self, path: str, stamp: str, pile: str) -> bool:
        """False if the photo changed meanwhile."""
        free = (name for name in _names(path) if not os.path.lexists(self.folder / pile / name))
        name = next(name for name in free if not (self.dry_run and pile in self._piles.get(name, ())))
        target = self.folder / pile / name
        if self.dry_run:
            log.info("Would file %s as %s", path, target)
        else:
            self._list(f"{pile}/{name}")
            self._placed.add(f"{pile}/{name}")
            target.parent.mkdir(parents=True, exist_ok=True)
            self.place(Path(os.path.realpath(path)), target)
            if stamp_of(path) != stamp:
                target.unlink()
                return False
        self._add(pile, name)
        return True

    def _withdraw(self, pile: str, name: str, original: str) -> None:
        stray = self.folder / pile / name
        if str(stray.parent.resolve() / name) in (os.path.realpath(original), _unresolved(original)):
            return  # the sorted folder is the input
        if self.dry_run:
            log.info("Would remove %s, which is filed under an earlier verdict", stray)
            return
        stray.unlink()
        self._placed.discard(f"{pile}/{name}")
        self._list([f"{pile}/{name}"])

    def _list(self, entry: str | list[str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._mark.open("a", encoding="ascii") as mark:
            mark.writelines(f"{json.dumps(each)}\n" for each in (*self._unlisted, entry))
        self._unlisted.clear()

    def _add(self, pile: str, name: str) -> None:
        if pile not in (piles := self._piles.get(name, ())):
            self._piles[name] = (*piles, sys.intern(pile))

    def _is_same_pile(self, one: str, other: str) -> bool:
        """Some file systems take "Bolt" and "bolt" for one folder."""
        return one == other or ((self.folder / other).exists() and (self.folder / one).samefile(self.folder / other))


def _listed(mark: Path) -> set[str]:
    """A line of the mark names a file that was placed, or in brackets one that was removed again."""
    placed: set[str] = set()
    with mark.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, TypeError):  # a kill can cut a line short
                entry = json.loads(line)
                if isinstance(entry, str):
                    placed.add(entry)
                else:
                    placed.difference_update(entry)
    return placed


def _unresolved(path: str) -> str:
    """Where the entry itself lies, though it be a link."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _holds(target: Path, source: Path) -> bool:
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
        yield f"{stem}-{_short_hash(f'{os.path.abspath(path)}{number}')}{name.suffix[:10]}"
