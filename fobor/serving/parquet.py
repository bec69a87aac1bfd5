"""Result rows as Parquet."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

from fobor.errors import require
from fobor.serving.formats import NEEDED, Record, foreign
from fobor.serving.rows import WHOLE_NUMBERS, Row, is_number, own_columns
from fobor.system.files import replacing

ROWS_A_GROUP = 16_384
# Parquet's strings are UTF-8, so this column holds the exact bytes of a path that is not.
RAW_PATH = "path_bytes"


def is_parquet(path: Path) -> bool:
    if named := path.suffix.lower() == ".parquet":
        require("parquet", "pyarrow")
    return named


def extend(path: Path, names: Sequence[str], rows: Iterable[Row]) -> None:
    """Replace the file with one that has all that it had, and then the rows. A person's columns keep their types."""
    import pyarrow as pa
    import pyarrow.dataset as ds
    import pyarrow.parquet as pq

    earlier = pq.read_schema(path) if path.exists() else pa.schema([])
    types = {
        name: pa.int64() if name in WHOLE_NUMBERS else pa.float64() if is_number(name) else pa.string()
        for name in (*own_columns(tuple(earlier.names)), *names)
    }
    schema = pa.schema({field.name: field.type for field in earlier} | types | {RAW_PATH: pa.binary()})
    with replacing(path) as file, pq.ParquetWriter(file, schema) as writer:
        for batch in ds.dataset(path, schema).to_batches(use_threads=False) if path.exists() else ():
            writer.write_batch(batch)
        for group in batched(map(_storable, rows), ROWS_A_GROUP, strict=False):
            writer.write_table(pa.Table.from_pylist(group, schema))


def _storable(row: Row) -> Row:
    raw = os.fsencode(row["path"])
    text = raw.decode(errors="backslashreplace")
    return row if text == row["path"] else row | {"path": text, RAW_PATH: raw}


def read(path: Path) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            if not set(NEEDED) <= set(file.schema_arrow.names):
                raise foreign(path)
            rows = (row for batch in file.iter_batches(ROWS_A_GROUP) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if raw := row.pop(RAW_PATH, None):
                    row["path"] = os.fsdecode(raw)
                yield Record.of(path, number, row)
    except pa.ArrowException:
        raise foreign(path) from None
