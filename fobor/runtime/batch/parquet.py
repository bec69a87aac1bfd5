"""Result rows as Parquet."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from fobor.errors import FoborError, check, require
from fobor.runtime.batch.rows import FIRST_COLUMNS, Row, is_number
from fobor.runtime.streams import batched
from fobor.storage import replacing

ROWS_A_GROUP = 16_384
# Parquet's strings are UTF-8, so this column holds the exact bytes of a path that is not.
RAW_PATH = "path_bytes"


def is_parquet(path: Path) -> bool:
    if named := path.suffix.lower() == ".parquet":
        require("parquet", "pyarrow")
    return named


def write(rows: Iterable[Row], path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    groups = batched(rows, ROWS_A_GROUP)
    first = next(groups, [])
    fields = [
        (name, pa.float64() if is_number(name) else pa.string()) for name in (first[0] if first else FIRST_COLUMNS)
    ]
    schema = pa.schema([*fields, (RAW_PATH, pa.binary())])
    with replacing(path) as file, pq.ParquetWriter(file, schema) as writer:
        for group in chain([first], groups):
            writer.write_table(pa.Table.from_pylist([_storable(row) for row in group], schema))


def _storable(row: Row) -> Row:
    raw = os.fsencode(row["path"])
    text = raw.decode(errors="backslashreplace")
    return row if text == row["path"] else row | {"path": text, RAW_PATH: raw}


def read(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    refusal = f"{path} is not a fobor result file. Choose another output."
    try:
        with pq.ParquetFile(path) as file:
            check({*FIRST_COLUMNS, RAW_PATH} <= set(file.schema_arrow.names), refusal)
            for row in chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(ROWS_A_GROUP)):
                raw = row.pop(RAW_PATH)
                yield row | {"path": os.fsdecode(raw)} if raw else row
    except pa.ArrowException:
        raise FoborError(refusal) from None
