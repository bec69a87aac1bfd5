"""Reading a result file that a person may have edited."""

from collections.abc import Iterator
from pathlib import Path

from fobor.errors import FoborError, check
from fobor.serving import parquet
from fobor.serving.formats import FORMATS, VERDICTS, ForeignFileError, Format, Record, json_record
from fobor.serving.rows import Row, Stamp, is_number, own_columns

STANDARD_OUTPUT = Path("-")


def format_of(path: Path, names: tuple[str, ...] = ()) -> Format:
    suffix = ".csv" if path == STANDARD_OUTPUT else path.suffix.lower()
    check(suffix in FORMATS, f"{path} must end in .csv, .jsonl or .parquet.")
    return FORMATS[suffix](names)


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def read_records(path: Path, form: Format | None = None) -> Iterator[Record]:
    """All that the file holds. `form` takes on its layout."""
    number = 0
    try:
        if parquet.is_parquet(path):
            yield from (json_record(number, "", row) for number, row in enumerate(parquet.read(path), 1))
            return
        form = form or format_of(path)
        with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
            for record in form.read(file):
                number = record.number
                yield record
    except ForeignFileError as error:
        lack = f": {error}" if error.args else ""
        raise FoborError(f"{path} is not a fobor result file{lack}. Choose another output.") from None
    except ValueError as error:
        raise FoborError(
            f"row {number + 1} of {path} can't be read ({error}). Mend it, or choose another output."
        ) from None


def read_rows(path: Path) -> Iterator[Row]:
    """The whole rows of a result file that fobor wrote, with a person's corrections."""
    return (checked(record, path) for record in read_records(path) if record.row)


def checked(record: Record, path: Path) -> Row:
    """The record's row, with numbers as numbers and the verdict as fobor spells it."""
    row = dict(record.row or {})
    verdict = str(row["verdict"] or "").strip().lower()
    if verdict not in VERDICTS:
        raise bad_cell(
            record, "verdict", path, f"Use one of {', '.join(VERDICTS)}, and put notes in a column of your own."
        )
    row["verdict"], row["path"] = verdict, str(row["path"])
    if row["label"] is not None:
        row["label"] = str(row["label"])
    for name in own_columns(tuple(row)):
        if (value := row[name]) is not None and is_number(name) and not isinstance(value, float):
            try:
                row[name] = float(str(value).replace(",", "."))
            except ValueError:
                raise bad_cell(record, name, path, "It must be a number.") from None
    return row


def bad_cell(record: Record, column: str, path: Path, remedy: str) -> FoborError:
    value = (record.row or {})[column]
    return FoborError(f'the {column} in row {record.number} of {path} is "{"" if value is None else value}". {remedy}')


def is_edited(path: Path) -> bool:
    """Whether the file holds anything that fobor did not write."""
    try:
        return any(
            record.has_notes
            or (record.row and not Stamp.of(record.row).vouches_for(record.row["verdict"], record.row["label"]))
            for record in read_records(path)
        )
    except FoborError:
        return True
