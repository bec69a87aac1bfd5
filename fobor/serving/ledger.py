"""Which files and frames have a row already. It is learned from the rows themselves, and none of them is changed."""

import os
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from fobor.serving.captures import Region
from fobor.serving.rows import Row, box_of, frame_of, is_live
from fobor.serving.scoring import Batch, Outcome
from fobor.serving.stamps import Stamp, is_corrected, still_holds

# A watch forgets the files that have gone once it knows this many more than twice those that were there last time.
PRUNE_FILES = 1000


class _FileState(NamedTuple):
    """What the rows last said of a file. A photo's `fingerprint` covers its size and score, but not its time.

    For a video, `frames` has a bit for each frame or item with a row, and `gaps` has the seconds of its error rows.
    """

    stamp: str
    fingerprint: int = 0
    answer: Row | None = None
    is_corrected: bool = False
    frames: int = 0
    gaps: tuple[float, ...] = ()


# A file, and the region of it that has rows of its own.
type _Key = tuple[str, Region | None]


class Ledger:
    """The files and frames that have rows. Cameras' frames never come again, so only their `last_items` are kept."""

    def __init__(self, watching: bool) -> None:
        self._watching, self._entries, self._prune_at = watching, dict[_Key, _FileState](), PRUNE_FILES
        self._redone: dict[tuple[_Key, int], Row] = {}
        self._real_folder, self.last_items = lru_cache(maxsize=1024)(os.path.realpath), Counter[str]()

    def is_done(self, path: str, region: Region | None = None) -> bool:
        return self._entry(path, region) is not None and (self._key(path, region), 0) not in self._redone

    def wanted_frames(self, path: str, region: Region | None = None) -> Callable[[int], bool]:
        """A test of whether the frame or item with some number is needed, for a row or for its picture."""
        key, frames = self._key(path, region), entry.frames if (entry := self._entry(path, region)) else 0
        bits = f"{frames:b}"[::-1]
        return lambda frame: bits[frame : frame + 1] != "1" or (key, frame) in self._redone

    def add(self, row: Row) -> None:
        if is_live(row):
            self.last_items[row["path"]] = max(self.last_items[row["path"]], row.get("item") or 0)
            return
        key, stamp = self._key(row["path"], _region(row)), Stamp.of(row).file
        entry = self._entries.get(key) or _FileState(stamp)
        if entry.stamp != stamp:
            if not still_holds(key[0], entry.stamp):
                entry = _FileState(stamp)
            elif (entry.frames or entry.is_corrected) and not still_holds(key[0], stamp):
                return  # a spreadsheet has sorted an outdated row below the current one
        if frame_of(row):
            entry = entry._replace(stamp=stamp, frames=entry.frames | 1 << _number(row))
        elif _is_gap(row):
            entry = entry._replace(stamp=stamp, gaps=(*entry.gaps, row["seconds"]))
        else:
            entry = _FileState(stamp, _fingerprint(row), _shared(row["verdict"], row["label"]), is_corrected(row))
        self._entries[key] = entry

    def redo(self, row: Row) -> None:
        """Have a frame, an item or a region decoded again for its pixels, though it keeps its row."""
        self._redone[self._key(row["path"], _region(row)), _number(row)] = row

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
                self._entries = {key: entry for key, entry in self._entries.items() if os.path.lexists(key[0])}
                self._prune_at = PRUNE_FILES + 2 * len(self._entries)
        return batch

    def _compare(self, outcome: Outcome) -> Outcome:
        row, earlier = outcome.row, None
        if entry := self._entries.get(key := self._key(row["path"], _region(row))):
            earlier = self._redone.pop((key, _number(row)), None)
            if not (earlier or frame_of(row)) and entry.answer and entry.fingerprint == _fingerprint(row):
                # Only the file's time is new, as after a copy to another disk.
                earlier = row | entry.answer
                self._entries[key] = entry._replace(stamp=row["stamp"] or "")
        return Outcome(earlier, outcome.pixels, is_new=False) if earlier else outcome

    def _has_gap(self, row: Row) -> bool:
        """A video gives its gaps again each time that it is read."""
        return _is_gap(row) and (entry := self._entry(row["path"])) is not None and row["seconds"] in entry.gaps

    def _entry(self, path: str, region: Region | None = None) -> _FileState | None:
        entry = self._entries.get(self._key(path, region)) if self._entries else None
        return entry if entry and still_holds(path, entry.stamp) else None

    def _key(self, path: str, region: Region | None) -> _Key:
        """The same for two spellings of one path."""
        folder, name = os.path.split(path.replace("\0", ""))
        return os.path.join(self._real_folder(folder), name), region


def _region(row: Row) -> Region | None:
    """A region that has been moved since is another one. An item's region only says where it was."""
    return Region(row["region"], box) if row.get("region") and not row.get("item") and (box := box_of(row)) else None


def _number(row: Row) -> int:
    return row.get("item") or row.get("frame") or 0


def _is_gap(row: Row) -> bool:
    """Whether it is the error row of a stretch of video."""
    return row.get("seconds") is not None and row["frame"] is None


@lru_cache(maxsize=4096)
def _shared(verdict: str, label: str | None) -> Row:
    """Entries share their answers, since there can be millions of them."""
    return {"verdict": verdict, "label": label}


def _fingerprint(row: Row) -> int:
    return hash((Stamp.of(row).file.partition("@")[0], row["error"], f"{row['score'] or 0:.6g}"))
