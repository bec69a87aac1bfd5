"""What has a row already. All of this is learned from the rows themselves, and none of them is changed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fobor.errors import FoborError
from fobor.serving.formats import Record
from fobor.serving.rows import FRAME_COLUMNS, WHERE_COLUMNS, Row, frame_of
from fobor.serving.scoring import Batch, Outcome
from fobor.serving.stamps import Stamp, checksum, is_corrected, still_holds

# A watch forgets the files that have gone once it knows this many more than twice those that were there last time.
PRUNE_FILES = 1000


class _Entry(NamedTuple):
    """What the rows last said of a file. For a video, `frames` has a bit for each frame with a row."""

    stamp: str
    fingerprint: int = 0
    answer: Row | None = None
    is_corrected: bool = False
    frames: int = 0
    gaps: tuple[float, ...] = ()


class Ledger:
    """The files and frames that have rows. Cameras' frames never come again, so they are not kept."""

    def __init__(self, watching: bool) -> None:
        self._watching, self._entries, self._prune_at = watching, dict[str, _Entry](), PRUNE_FILES
        self._redone: dict[tuple[str, int], Row] = {}
        self._real_folder = lru_cache(maxsize=1024)(os.path.realpath)

    def is_done(self, path: str) -> bool:
        return self._entry(path) is not None

    def done_frames(self, path: str) -> Callable[[int], bool]:
        key, frames = self._key(path), entry.frames if (entry := self._entry(path)) else 0
        bits = f"{frames:b}"[::-1]
        return lambda frame: bits[frame : frame + 1] == "1" and (key, frame) not in self._redone

    def add(self, row: Row) -> None:
        if _is_live(row):
            return
        key, stamp = self._key(row["path"]), Stamp.of(row).file
        entry = self._entries.get(key) or _Entry(stamp)
        if entry.stamp != stamp:
            if not still_holds(key, entry.stamp):
                entry = _Entry(stamp)
            elif (entry.frames or entry.is_corrected) and not still_holds(key, stamp):
                return  # a spreadsheet has sorted an outdated row below the current one
        if frame_of(row):
            entry = entry._replace(stamp=stamp, frames=entry.frames | 1 << row["frame"])
        elif _is_gap(row):
            entry = entry._replace(stamp=stamp, gaps=(*entry.gaps, row["seconds"]))
        else:
            entry = _Entry(stamp, _fingerprint(row), _shared(row["verdict"], row["label"]), is_corrected(row))
        self._entries[key] = entry

    def redo(self, row: Row) -> None:
        """Have a frame decoded again for its pixels, though it keeps its row."""
        self._redone[self._key(row["path"]), row["frame"]] = row

    def compare(self, batch: Batch) -> Batch:
        """The batch, with the rows that the file has already in place of their repeats."""
        if self._entries:
            batch = batch._replace(
                outcomes=[self._compare(each) for each in batch.outcomes if not self._has_gap(each.row)]
            )
        if self._watching:
            for row in batch.new_rows:
                self.add(row)
            if len(self._entries) > self._prune_at:  # so that memory follows what the folder holds now
                self._entries = {key: entry for key, entry in self._entries.items() if os.path.lexists(key)}
                self._prune_at = PRUNE_FILES + 2 * len(self._entries)
        return batch

    def _compare(self, outcome: Outcome) -> Outcome:
        row, earlier = outcome.row, None
        if entry := self._entries.get(key := self._key(row["path"])):
            if frame_of(row):
                earlier = self._redone.pop((key, row["frame"]), None)
            elif entry.answer and entry.fingerprint == _fingerprint(
                row
            ):  # only its time is new, as after a copy to another disk
                earlier = row | entry.answer
                self._entries[key] = entry._replace(stamp=row["stamp"] or "")
        return Outcome(earlier, outcome.pixels, is_new=False) if earlier else outcome

    def _has_gap(self, row: Row) -> bool:
        """A video gives its gaps again each time that it is read."""
        return _is_gap(row) and (entry := self._entry(row["path"])) is not None and row["seconds"] in entry.gaps

    def _entry(self, path: str) -> _Entry | None:
        entry = self._entries.get(self._key(path)) if self._entries else None
        return entry if entry and still_holds(path, entry.stamp) else None

    def _key(self, path: str) -> str:
        """The same for two spellings of one path."""
        folder, name = os.path.split(path.replace("\0", ""))
        return os.path.join(self._real_folder(folder), name)


def _is_live(row: Row) -> bool:
    return bool(row.get("time"))


def _is_gap(row: Row) -> bool:
    """Whether it is the error row of a stretch of video."""
    return row.get("seconds") is not None and row["frame"] is None


@lru_cache(maxsize=4096)
def _shared(verdict: str, label: str | None) -> Row:
    """Entries share their answers, since there can be millions of them."""
    return {"verdict": verdict, "label": label}


def _fingerprint(row: Row) -> int:
    return hash((Stamp.of(row).file.partition("@")[0], row["error"], f"{row['score'] or 0:.6g}"))


class EarlierRows:
    """The rows of earlier runs, with paths that open from here and labels as the bundle spells its classes."""

    def __init__(self, records: Callable[[], Iterator[Record]], near: Sequence[str], classes: Sequence[str]) -> None:
        """An earlier run's working folder is looked for at and above the paths in `near`."""
        self._records, self._here = records, checksum(os.getcwd())
        starts = [Path(form(path)) for path in near[:64] for form in (os.path.abspath, os.path.realpath)]
        self._bases = list(dict.fromkeys(str(at) for start in starts for at in (start, *start.parents) if at.is_dir()))
        self._classes, self._alike = classes, dict[str | float, list[str]]()
        for name in classes:
            self._alike.setdefault(_as_a_spreadsheet_sees(name), []).append(name)

    def check_run(self, run: str, columns: Sequence[str], endless: bool) -> None:
        """Refuse a file that this run can't continue. One row of the same bundle and options vouches for it."""
        needed, record = {*columns} & {*FRAME_COLUMNS, *WHERE_COLUMNS}, None
        for record in self._records():
            earlier, names = str(record.values["run"]).strip(), record.values.keys()
            # An endless run takes up a bundle that is taught, which changes the part of `run` after the hyphen.
            is_related = earlier.partition("-")[0] == run.partition("-")[0] and {*columns} <= names
            if (earlier == run and needed <= names) or (endless and is_related):
                return
        if record:
            raise FoborError(
                f"{record.file} was made with another bundle, threshold, --top, --review or --where, or with no video. "
                "Choose another output, or --overwrite."
            )

    def check_labels(self, run: str) -> None:
        """Refuse a label that can't be sorted. One that another run wrote may be a class that is forgotten since."""
        for record in self._records():
            row = self._row(record)
            is_class = row["label"] in self._classes
            if row["verdict"] == "known" and not is_class and (row["run"] == run or is_corrected(row)):
                raise record.bad_cell("label", f'To sort it, use one of the classes, such as "{self._classes[0]}".')

    def replay(self, ledger: Ledger, lacks_frame: Callable[[Row], bool] | None) -> Iterator[Batch]:
        """Add the rows to the ledger, and give those that still hold. A frame that is not filed yet is read again."""
        for row in map(self._row, self._records()):
            ledger.add(row)
            holds = not _is_live(row) and still_holds(row["path"], Stamp.of(row).file)
            if holds and lacks_frame and frame_of(row) and lacks_frame(row):
                ledger.redo(row)
            elif holds or _is_live(row) or not os.path.lexists(row["path"]):
                yield Batch([Outcome(row, is_new=False)])

    def _row(self, record: Record) -> Row:
        row = record.checked()
        stamp = Stamp.of(row)
        return row | {
            "path": row["path"] if _is_live(row) else self._find(row["path"], stamp),
            "label": self._spell(row),
        }

    def _find(self, path: str, stamp: Stamp) -> str:
        if os.path.isabs(path) or stamp.folder == self._here or still_holds(path, stamp.file):
            return path
        # "../photos/a.jpg" from any folder is "photos/a.jpg" from one above it.
        tail = Path(*(part for part in Path(os.path.normpath(path)).parts if part != os.pardir))
        places = list(filter(os.path.lexists, [path, *(os.path.join(base, tail) for base in self._bases)]))
        return next((place for place in places if still_holds(place, stamp.file)), places[0] if places else path)

    def _spell(self, row: Row) -> str | None:
        """A spreadsheet saves the label 001 as 1, and true as TRUE."""
        alike = self._alike.get(_as_a_spreadsheet_sees(row["label"] or ""), [])
        if len(alike) > 1:
            alike = [name for name in alike if not is_corrected(row | {"label": name})]
        return alike[0] if len(alike) == 1 else row["label"]


@lru_cache(maxsize=4096)
def _as_a_spreadsheet_sees(label: str) -> str | float:
    if any(map(str.isdigit, label)):
        with suppress(ValueError):
            return float(label.replace(",", "."))
    return label.strip().casefold()
