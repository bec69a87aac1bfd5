"""Result rows as Parquet."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from fobor.bundle.storage import replacing
from fobor.errors import FoborError, check, require
from fobor.serving.formats import NEEDED
from fobor.serving.rows import Row, columns, is_number, own_columns
from fobor.system.streams import batched

ROWS_A_GROUP = 16_384
# Parquet's strings are UTF-8, so this column holds the exact bytes of a path that is not.
RAW_PATH = "path_bytes"
# In place of the columns that a person added, a row that has something in them is read with its index under this name.
NOTES_ROW = "notes_row"


def is_parquet(path: Path) -> bool:
    if named := path.suffix.lower() == ".parquet":
        require("parquet", "pyarrow")
    return named


def write(rows: Iterable[Row], path: Path) -> None:
    """The columns that a person added to the file at `path` are carried over, with their types."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    groups = batched(rows, ROWS_A_GROUP)
    first = next(groups, [])
    names = own_columns(tuple(first[0])) if first else columns(1)
    own = pa.schema(
        [
            *(
                (name, pa.int64() if name == "frame" else pa.float64() if is_number(name) else pa.string())
                for name in names
            ),
            (RAW_PATH, pa.binary()),
        ]
    )
    added = _added(pq.read_schema(path).names) if path.exists() else []
    notes = pq.read_table(path, columns=added) if added else pa.table({})
    schema = pa.schema([*own, *notes.schema])
    with replacing(path) as file, pq.ParquetWriter(file, schema) as writer:
        for group in chain([first], groups):
            table = pa.Table.from_pylist([_storable(row) for row in group], own)
            sources = pa.array([row.get(NOTES_ROW) for row in group], pa.int64())
            arrays = [*table.columns, *(column.take(sources) for column in notes.columns)]
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


def _added(names: list[str]) -> list[str]:
    return [name for name in names if name not in own_columns(tuple(names)) and name != RAW_PATH]


def _storable(row: Row) -> Row:
    raw = os.fsencode(row["path"] or "")
    text = raw.decode(errors="backslashreplace")
    return row if text == (row["path"] or "") else row | {"path": text, RAW_PATH: raw}


def read(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    refusal = f"{path} is not a fobor result file. Choose another output."
    try:
        with pq.ParquetFile(path) as file:
            check(set(NEEDED) <= set(file.schema_arrow.names), refusal)
            added = _added(file.schema_arrow.names)
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(ROWS_A_GROUP))
            for index, row in enumerate(rows):
                if raw := row.pop(RAW_PATH, None):
                    row["path"] = os.fsdecode(raw)
                notes = [row.pop(name) for name in added]
                yield row | {NOTES_ROW: index} if any(note is not None for note in notes) else row
    except pa.ArrowException:
        raise FoborError(refusal) from None
