"""`--resume`: checking the rows of earlier runs, and replaying them into the ledger and the sinks."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from fobor.errors import FoborError
from fobor.serving.formats import Record
from fobor.serving.ledger import Ledger
from fobor.serving.rows import FRAME_COLUMNS, WHERE_COLUMNS, Row, is_live, is_picture
from fobor.serving.scoring import Batch, Outcome
from fobor.serving.stamps import Stamp, checksum, is_corrected, still_holds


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
        """Refuse a file that this run can't continue. It needs one row that the same bundle and options made."""
        needed, record = {*columns} & {*FRAME_COLUMNS, *WHERE_COLUMNS}, None
        for record in self._records():
            earlier, names = str(record.values["run"]).strip(), record.values.keys()
            # An endless run takes up a bundle that is taught, which changes the part of `run` after the hyphen.
            is_related = earlier.partition("-")[0] == run.partition("-")[0] and {*columns} <= names
            has_same_parts = all((name in columns) == (name in names) for name in ("item", "region"))
            if has_same_parts and ((earlier == run and needed <= names) or (endless and is_related)):
                return
        if record:
            raise FoborError(
                f"{record.file} was made with another bundle, threshold, --top, --review, --where, --items or "
                "--region, or with no video. Choose another output, or --overwrite."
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
            holds = not is_live(row) and still_holds(row["path"], Stamp.of(row).file)
            if holds and lacks_frame and is_picture(row) and lacks_frame(row):
                ledger.redo(row)
            elif holds or is_live(row) or not os.path.lexists(row["path"]):
                yield Batch([Outcome(row, is_new=False)])

    def _row(self, record: Record) -> Row:
        row = record.checked()
        stamp = Stamp.of(row)
        return row | {
            "path": row["path"] if is_live(row) else self._find(row["path"], stamp),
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
