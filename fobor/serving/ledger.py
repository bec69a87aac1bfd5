"""Which files and frames have a row already. It is learned from the rows themselves, and none of them is changed."""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from fobor.serving.rows import Row, frame_of, is_live
from fobor.serving.scoring import Batch, Outcome
from fobor.serving.stamps import Stamp, is_corrected, still_holds

# A watch forgets the files that have gone once it knows this many more than twice those that were there last time.
PRUNE_FILES = 1000


class _FileState(NamedTuple):
    """What the rows last said of a file. A photo's `fingerprint` covers its size and score, but not its time.

    For a video, `frames` has a bit for each frame with a row, and `gaps` has the seconds of its error rows.
    """

    stamp: str
    fingerprint: int = 0
    answer: Row | None = None
    is_corrected: bool = False
    frames: int = 0
    gaps: tuple[float, ...] = ()


class Ledger:
    """The files and frames that have rows. Cameras' frames never come again, so they are not kept."""

    def __init__(self, watching: bool) -> None:
        self._watching, self._entries, self._prune_at = watching, dict[str, _FileState](), PRUNE_FILES
        self._redone: dict[tuple[str, int], Row] = {}
        self._real_folder = lru_cache(maxsize=1024)(os.path.realpath)

    def is_done(self, path: str) -> bool:
        return self._entry(path) is not None

    def wanted_frames(self, path: str) -> Callable[[int], bool]:
        """A test of whether the frame with some number must be decoded, for a row or for its picture."""
        key, frames = self._key(path), entry.frames if (entry := self._entry(path)) else 0
        bits = f"{frames:b}"[::-1]
        return lambda frame: bits[frame : frame + 1] != "1" or (key, frame) in self._redone

    def add(self, row: Row) -> None:
        if is_live(row):
            return
        key, stamp = self._key(row["path"]), Stamp.of(row).file
        entry = self._entries.get(key) or _FileState(stamp)
        if entry.stamp != stamp:
            if not still_holds(key, entry.stamp):
                entry = _FileState(stamp)
            elif (entry.frames or entry.is_corrected) and not still_holds(key, stamp):
                return  # a spreadsheet has sorted an outdated row below the current one
        if frame_of(row):
            entry = entry._replace(stamp=stamp, frames=entry.frames | 1 << row["frame"])
        elif _is_gap(row):
            entry = entry._replace(stamp=stamp, gaps=(*entry.gaps, row["seconds"]))
        else:
            entry = _FileState(stamp, _fingerprint(row), _shared(row["verdict"], row["label"]), is_corrected(row))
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
            elif entry.answer and entry.fingerprint == _fingerprint(row):
                # Only the file's time is new, as after a copy to another disk.
                earlier = row | entry.answer
                self._entries[key] = entry._replace(stamp=row["stamp"] or "")
        return Outcome(earlier, outcome.pixels, is_new=False) if earlier else outcome

    def _has_gap(self, row: Row) -> bool:
        """A video gives its gaps again each time that it is read."""
        return _is_gap(row) and (entry := self._entry(row["path"])) is not None and row["seconds"] in entry.gaps

    def _entry(self, path: str) -> _FileState | None:
        entry = self._entries.get(self._key(path)) if self._entries else None
        return entry if entry and still_holds(path, entry.stamp) else None

    def _key(self, path: str) -> str:
        """The same for two spellings of one path."""
        folder, name = os.path.split(path.replace("\0", ""))
        return os.path.join(self._real_folder(folder), name)


def _is_gap(row: Row) -> bool:
    """Whether it is the error row of a stretch of video."""
    return row.get("seconds") is not None and row["frame"] is None


@lru_cache(maxsize=4096)
def _shared(verdict: str, label: str | None) -> Row:
    """Entries share their answers, since there can be millions of them."""
    return {"verdict": verdict, "label": label}


def _fingerprint(row: Row) -> int:
    return hash((Stamp.of(row).file.partition("@")[0], row["error"], f"{row['score'] or 0:.6g}"))
