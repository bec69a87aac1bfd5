"""A labels table, which has a row for each photo with its file and its class."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from fobor.errors import FoborError, check
from fobor.inputs.datasets.index import LabelRow, Labels, PhotoIndex
from fobor.inputs.datasets.naming import split_of, words_in
from fobor.inputs.photos.walk import forbidden, is_photo_name

DELIMITERS = ",;\t| "
SAMPLE_ROWS = 2000
# Headings, with their words run together. The first kind of label heading that a table has wins.
LABEL_HEADINGS = (
    r"labels?(name)?|class(es)?(name|label)?|category(name)?|choice",
    r"(label|class|category)(id|idx|index)|target|species|breed|diagnosis|dx|defect(type)?|tag|type|y",
)
FILE_HEADING = r"(file|image|img|photo|picture)?(file)?(name|path|id)?"
SPLIT_HEADING = r"(data)?(split|set)|subset|partition|usage"
# A fraction, a date, coordinates or a checksum.
MEASUREMENT = r"-?\d+[.,]\d*[1-9]\d*|\d{1,4}[-/.]\d\d?[-/.]\d{2,4}.*|(-?[\d.]+[, ]+){3}.*|[0-9a-f]{32,}"
# A column with no telling heading holds no labels if it has more rows than this and no value twice.
MOST_LONE_LABELS = 20

type Cells = list[str]
# Rows that are not empty, each with its number in the file.
type Sheet = list[tuple[int, Cells]]


def sheet_of(data: Any, path: Path, index: PhotoIndex) -> Sheet:
    """The rows of a file, by its suffix. `data` is its text, or for JSON its parsed content."""
    if path.suffix.lower() == ".json":
        return sheet_of_json(data)
    is_lines = path.suffix.lower() == ".jsonl"
    return _sheet_of_json_lines(data, path) if is_lines else _sheet_of_text(data, path, index)


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading a labels file into an error that names the file."""
    try:
        yield
    except PermissionError as error:
        raise forbidden(error.filename or path) from None
    except csv.Error as error:
        raise FoborError(f"{path} can't be read as a table ({error}). Look for a quote that is not closed.") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, SyntaxError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise FoborError(f"{path} can't be read as labels ({cause}). Mend it, or export it again.") from None


def _sheet_of_text(text: str, path: Path, index: PhotoIndex) -> Sheet:
    """Split the text at whichever delimiter gives the headings of a result file, or else the best column of photos."""
    samples = {}
    for mark in DELIMITERS:
        try:
            samples[mark] = _split(text, mark, SAMPLE_ROWS)
        except csv.Error:
            continue  # another delimiter may suit it
        if result_headings(samples[mark]):
            return _split(text, mark)
    mark = max(samples, key=lambda mark: _photo_column(samples[mark], path, index)[0], default=",")
    return _split(text, mark)


def _split(text: str, delimiter: str, limit: int | None = None) -> Sheet:
    rows = islice(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), limit)
    return [(number, [cell.strip() for cell in cells]) for number, cells in enumerate(rows, 1) if any(cells)]


def _sheet_of_json_lines(text: str, path: Path) -> Sheet:
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records[number] = json.loads(line) if line.strip() else {}
        except json.JSONDecodeError as error:
            raise FoborError(f"line {number} of {path} is not JSON ({error.msg}). Mend or remove it.") from None
        check(isinstance(records[number], dict), f"line {number} of {path} is not a JSON object. Mend or remove it.")
    return sheet_of_json(list(records.values()))


def sheet_of_json(data: Any) -> Sheet:
    """From a list with an object for each photo, or from one object that maps files to labels."""
    if isinstance(data, dict):
        data = [{"file": file, "label": label} for file, label in data.items()]
    numbered = enumerate(data if isinstance(data, list) else (), 1)
    records = {number: record for number, record in numbered if isinstance(record, dict) and record}
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    return [(0, names), *((number, [_text(record.get(name)) for name in names]) for number, record in records.items())]


def _text(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 1:
        return _text(value[0]) if value else ""
    return "" if value is None else str(value)


def result_headings(sheet: Sheet) -> tuple[int, Cells] | None:
    """The row of headings, if serve-batch wrote this table. A person may have typed a title above it."""
    rows = ((number, [cell.lower() for cell in cells]) for number, cells in sheet[:20])
    return next((row for row in rows if {"path", "verdict"} <= set(row[1]) and {"label", "score"} & set(row[1])), None)


def read_table(sheet: Sheet, path: Path, index: PhotoIndex) -> Labels | None:
    """None for a table with no column of these photos, or with nothing beside that."""
    (count, _), at = _photo_column(sheet[:SAMPLE_ROWS], path, index)
    if not count:
        return None
    above = takewhile(lambda row: not index.find(_cell(row[1], at), path), sheet)
    titles = [row for row in above if sum(map(bool, row[1])) > 1 and not is_photo_name(_cell(row[1], at))]
    worded = [row for row in titles if any(_is_heading(cell, FILE_HEADING, *LABEL_HEADINGS) for cell in row[1])]
    start, headings = next(reversed(worded or titles), (-1, []))
    body = [
        (number, cells)
        for number, cells in sheet
        if number > start and (is_photo_name(_cell(cells, at)) or index.find(_cell(cells, at), path))
    ]
    width = max(len(cells) for _, cells in [*body, (start, headings)])
    columns = {column: [_cell(cells, column) for _, cells in body] for column in range(width)}
    files = columns.pop(at)
    split_at = next((column for column in columns if _is_heading(_cell(headings, column), SPLIT_HEADING)), -1)
    splits = columns.pop(split_at, [""] * len(body))
    labels = _label_column([(_cell(headings, column), cells) for column, cells in columns.items()])
    check(any(labels), f'it is not clear which column of {path} holds the classes. Fill one headed "label".')
    for (number, _), label in zip(body, labels, strict=True):
        check(
            not re.search(r"""^[\[{].*['"]|\n""", label),
            f"the label in row {number} of {path} is not one name: {label[:60]!r}. Give each photo one class, "
            "and close any quote.",
        )
    rows = zip(files, labels, (f"row {number}" for number, _ in body), map(split_of, splits), strict=True)
    is_stated = any(_is_heading(heading, LABEL_HEADINGS[0]) for heading in headings)
    return Labels(path, [LabelRow(*row) for row in rows], is_stated)


def _photo_column(sheet: Sheet, path: Path, index: PhotoIndex) -> tuple[tuple[int, bool], int]:
    """How well the best column names the photos, and which column that is."""
    rows, ranks = [cells for _, cells in sheet if sum(map(bool, cells)) > 1], []
    for at in range(max(map(len, rows), default=0)):
        found = {paths[0]: cell for row in rows if (paths := index.find(cell := _cell(row, at), path))}
        # Row numbers can match names without their suffixes, so a column of whole names counts for more.
        count = len(found) * (10 if any(map(is_photo_name, found.values())) else 1)
        ranks.append(((count, bool(count) and _is_heading(_cell(rows[0], at), FILE_HEADING)), at))
    return max(ranks, key=lambda rank: rank[0], default=((0, False), 0))


def _label_column(columns: list[tuple[str, Cells]]) -> Cells:
    """The labels among these headed columns, or none if that is in doubt."""
    filled = [(heading, cells) for heading, cells in columns if any(cells)]
    by_kind = ([column for column in filled if _is_heading(column[0], kind)] for kind in LABEL_HEADINGS)
    if not (candidates := next(filter(None, by_kind), [])):
        flags = [column for column in filled if column[0] and set(column[1]) <= {"0", "1", "0.0", "1.0"}]
        if len(flags) > 1:  # a column for each class, with a 1 in one of them
            rows = zip(*(cells for _, cells in flags), strict=True)
            marked = [[flag[0] for flag, cell in zip(flags, row, strict=True) if float(cell)] for row in rows]
            return ["".join(names) for names in marked] if max(map(len, marked)) == 1 else []
        if not any(_is_heading(heading, LABEL_HEADINGS[0]) for heading, _ in columns):
            candidates = [column for column in filled if _may_be_labels(column[1], is_alone=len(filled) == 1)]
    # Several columns will do if they group the photos alike, as a class's number and its name do.
    groups = len(set(zip(*(cells for _, cells in candidates), strict=True)))
    if any(len(set(cells)) != groups for _, cells in candidates):
        candidates = [column for column in candidates if column[0].lower() == "label"]
    return min((cells for _, cells in candidates), key=lambda cells: "".join(cells).isdigit(), default=[])


def _may_be_labels(cells: Cells, is_alone: bool) -> bool:
    """Whether a column with no telling heading could hold labels. Measurements and row numbers could not."""
    is_row_number = not is_alone and all(map(str.isdigit, cells))
    if len(set(cells)) == len(cells) and (is_row_number or len(cells) > MOST_LONE_LABELS):
        return False
    return not all(re.fullmatch(MEASUREMENT, cell) for cell in filter(None, cells))


def _cell(cells: Cells, at: int) -> str:
    return cells[at] if at < len(cells) else ""


def _is_heading(cell: str, *patterns: str) -> bool:
    return bool(name := "".join(words_in(cell))) and any(re.fullmatch(pattern, name) for pattern in patterns)
