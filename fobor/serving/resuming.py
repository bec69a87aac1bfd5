"""Which rows of an earlier run still hold. What a person wrote in the file is never dropped."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path

from fobor.errors import check
from fobor.serving.formats import Record
from fobor.serving.reading import bad_cell, checked
from fobor.serving.rows import FRAME_COLUMNS, WHERE_COLUMNS, Row, Stamp, checksum, frame_of, stamp_of

MOST_BASES = 64


class Places:
    """Finds the photo of a row, whose path may start from the working folder of an earlier run.

    That folder is looked for at and above the inputs and the output.
    """

    def __init__(self, near: Iterable[str] = ()) -> None:
        self.here = os.getcwd()
        self._real = lru_cache(maxsize=1024)(lambda folder: os.path.realpath(os.path.join(self.here, folder)))
        starts = [Path(form(path)) for path in islice(near, MOST_BASES) for form in (os.path.abspath, os.path.realpath)]
        above = (str(folder) for start in starts for folder in (start, *start.parents) if folder.is_dir())
        self._bases = list(dict.fromkeys([self.here, *above]))[:MOST_BASES]
        self._by_checksum = {checksum(base): base for base in reversed(self._bases)}

    def key(self, path: str, stamp: str = "") -> bytes:
        """The same for two spellings of one path, and small, since a run holds one for each row that it resumes."""
        folder, name = os.path.split(path.replace("\0", ""))
        text = f"{self._real(folder)}/{name}/{stamp}"
        return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).digest()

    def find(self, path: str, stamp: Stamp) -> tuple[str, bool]:
        """A path that opens from here, and whether it is certain to be the place that the row meant."""
        base = self._by_checksum.get(stamp.folder)
        if os.path.isabs(path) or base == self.here or (stamp_of(path) == stamp.file and not base):
            return path, True
        if base and os.path.lexists(found := os.path.normpath(os.path.join(base, path))):
            return found, True
        # "../photos/a.jpg" from any folder is "photos/a.jpg" from one above it.
        tail = Path(*(part for part in Path(os.path.normpath(path)).parts if part != os.pardir))
        places = [path, *(os.path.join(base, tail) for base in self._bases)]
        places = [place for place in places if os.path.lexists(place)]
        same = next((place for place in places if stamp_of(place) == stamp.file), None)
        if same or not places:
            return same or path, True
        return places[0], places[0] == path and not stamp.folder


class History:
    """What the file last said of some photos. A photo that scores exactly as it did needs no second row."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._last: dict[bytes, tuple[int, str, str | None]] = {}

    def add(self, row: Row) -> None:
        self._last[self._places.key(row["path"], frame_of(row))] = (_fingerprint(row), row["verdict"], row["label"])

    def repeated(self, row: Row) -> Row | None:
        """The row with the verdict and label that the file has for it, if its photo has only a new time."""
        last = self._last.get(self._places.key(row["path"], frame_of(row))) if self._last else None
        return row | {"verdict": last[1], "label": last[2]} if last and last[0] == _fingerprint(row) else None


def _fingerprint(row: Row) -> int:
    return hash((Stamp.of(row).file.partition("@")[0], row["error"], f"{row['score'] or 0:.6g}"))


@dataclass
class Plan:
    """`done` has the keys of the photos to skip, with their stamps. The others name records by their numbers."""

    done: set[bytes] = field(default_factory=set)
    dropped: set[int] = field(default_factory=set)
    mended: dict[int, Row] = field(default_factory=dict)


@dataclass
class Resumer:
    """A changed photo's row makes way for a new one, unless a person has edited it or it is part of a history.

    A watched folder has a history, since it may use one name for photo after photo. With `sorting`, each known
    photo's label must be a class.
    """

    run: str
    names: Sequence[str]
    classes: Sequence[str]
    places: Places
    history: History
    watching: bool = False
    sorting: bool = False

    def __post_init__(self) -> None:
        self._alike: dict[str | float, list[str]] = {}
        for name in self.classes:
            self._alike.setdefault(_as_a_spreadsheet_sees(name), []).append(name)

    def plan(self, records: Iterable[Record], file: Path) -> Plan:
        plan, is_empty, continues = Plan(), True, False
        outdated: dict[bytes, list[tuple[Row, int | None]]] = {}  # each row, and its number if it may go
        for record in records:
            if not record.row:
                continue
            is_empty, continues = False, continues or self._continues(record.row)
            row = checked(record, file)
            stamp = Stamp.of(row)
            row["label"] = self._class_of(row, stamp, record, file)
            if frame_of(row) and row["time"]:  # a camera's frame is never scored again
                continue
            path, certain = self.places.find(row["path"], stamp)
            row["path"] = path if certain else row["path"]
            if changes := {name: row[name] for name in ("path", "verdict", "label") if row[name] != record.row[name]}:
                plan.mended[record.number] = changes
            is_ours = not record.has_notes and stamp.vouches_for(row["verdict"], row["label"])
            is_ours = is_ours and (row["run"] == self.run or not stamp.file)
            now = stamp_of(path)
            key = self.places.key(path, f"{now} {frame}" if (frame := frame_of(row)) else now)
            if now != stamp.file and os.path.lexists(path):
                if is_ours and not stamp.file:  # an error that may pass
                    plan.dropped.add(record.number)
                else:
                    may_go = is_ours and certain and not self.watching
                    outdated.setdefault(key, []).append((row | {"path": path}, record.number if may_go else None))
                continue
            if key in plan.done and is_ours and now == stamp.file:
                plan.dropped.add(record.number)
            plan.done.add(key)
            if self.watching:
                self.history.add(row)
        check(
            is_empty or continues,
            f"{file} was made with another bundle, threshold, --top, --review or --where, or with no video. "
            "Choose another output, or --overwrite.",
        )
        for key, rows in outdated.items():
            row, number = rows[-1]
            if key in plan.done:
                continue
            if len(rows) == 1 and number:
                plan.dropped.add(number)
            else:
                self.history.add(row)
        return plan

    def _continues(self, row: Row) -> bool:
        """A watched bundle can be taught or calibrated, so one row of this run or its lineage vouches for a file."""
        is_kin = str(row["run"]).partition("-")[0] == self.run.partition("-")[0] and set(self.names) <= set(row)
        has_room = set(self.names) & {*FRAME_COLUMNS, *WHERE_COLUMNS} <= set(row)
        return (row["run"] == self.run and has_room) or (self.watching and is_kin)

    def _class_of(self, row: Row, stamp: Stamp, record: Record, file: Path) -> str | None:
        """A spreadsheet saves the label 001 as 1, and true as TRUE."""
        label = row["label"]
        alike = self._alike.get(_as_a_spreadsheet_sees(label), []) if label else []
        if len(alike) > 1:
            written = [name for name in alike if stamp.answer and stamp.vouches_for(row["verdict"], name)]
            alike = written or [name for name in alike if name == label]
        # Another run's label may be a class that has since been forgotten.
        is_as_written = row["run"] != self.run and stamp.vouches_for(row["verdict"], label)
        if len(alike) != 1 and self.sorting and row["verdict"] == "known" and not is_as_written:
            raise bad_cell(record, "label", file, f'To sort it, use one of the classes, such as "{self.classes[0]}".')
        return alike[0] if len(alike) == 1 else label


def _as_a_spreadsheet_sees(label: str) -> str | float:
    if any(map(str.isdigit, label)):
        with suppress(ValueError):
            return float(label.replace(",", "."))
    return label.strip().casefold()
