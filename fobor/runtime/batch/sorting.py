"""Filing photos by verdict and class. An original is only ever read, and no file is overwritten."""

import filecmp
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from fobor.errors import FoborError, check, choose
from fobor.progress import log
from fobor.runtime.batch.rows import Row
from fobor.runtime.photos.walk import SORTED_MARK
from fobor.storage import LITTER

# Classes go under "known", so that one called "unknown" stays distinct.
FOLDERS = {"known": "known", "unknown": "unknown", "review": "review", "error": "errors"}
MAX_NAME_BYTES = 200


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
    safe = re.sub(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$', "_", label).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return label if label and safe == label else f"{safe}-{_short_hash(label)}"


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


class Sorter:
    """Filing a photo twice changes nothing, so a resumed run files its earlier rows again."""

    def __init__(self, folder: Path, mode: str, dry_run: bool) -> None:
        self.folder, self.place, self.dry_run = folder, choose(MODES, mode, "sort mode"), dry_run
        self._planned: set[Path] = set()
        if folder.exists() and not (folder / SORTED_MARK).exists():
            check(
                folder.is_dir() and all(path.name.startswith(LITTER) for path in folder.iterdir()),
                f"{folder} holds files that fobor did not sort. Give --sort-into a new or empty folder.",
            )

    def file(self, row: Row) -> None:
        source = Path(os.path.realpath(row["path"]))
        if not (source.is_file() and os.access(source, os.R_OK)):
            return
        folder = (
            self.folder / FOLDERS[row["verdict"]] / (folder_name(row["label"]) if row["verdict"] == "known" else "")
        )
        for target in _names(folder, row["path"]):
            if target.is_file() and (target.samefile(source) or _is_copy(source, target)):
                return
            if not os.path.lexists(target) and target not in self._planned:
                break
        if self.dry_run:
            self._planned.add(target)
            log.info("Would file %s as %s", row["path"], target)
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / SORTED_MARK).touch()
            folder.mkdir(parents=True, exist_ok=True)
            self.place(source, target)
        except OSError as error:
            raise FoborError(
                f"{row['path']} can't be filed as {target} ({error.strerror}). "
                "Mend that or choose another --sort-mode, then add --resume."
            ) from None


def _is_copy(source: Path, target: Path) -> bool:
    return not target.is_symlink() and filecmp.cmp(source, target, shallow=False)


def _names(folder: Path, path: str) -> Iterator[Path]:
    """The photo's own name; then one marked by where it came from, since cameras reuse names in every folder."""
    name = Path(path)
    yield folder / name.name
    stem = os.fsdecode(os.fsencode(name.stem)[:MAX_NAME_BYTES])
    for number in count():
        yield folder / f"{stem}-{_short_hash(f'{os.path.abspath(path)}{number}')}{name.suffix[:10]}"
