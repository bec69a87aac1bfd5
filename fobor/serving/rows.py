"""Result rows and their columns."""

import re
from functools import lru_cache
from typing import Any

from fobor.inputs.photos.boxes import Box
from fobor.runtime.results import Result

type Row = dict[str, Any]

FIRST_COLUMNS = ("path", "verdict", "label", "score", "percentile", "error")
# People add columns with such names to their results, so these are fobor's only where the whole set is there.
FRAME_COLUMNS = ("frame", "seconds", "time")
WHERE_COLUMNS = ("box_left", "box_top", "box_right", "box_bottom", "map")
BOX_COLUMNS = ("left", "top", "right", "bottom")
ITEM_COLUMNS, REGION_COLUMNS = ("item", "first_seen", "last_seen", *BOX_COLUMNS), ("region", *BOX_COLUMNS)
COLUMN_SETS = (FRAME_COLUMNS, ITEM_COLUMNS, REGION_COLUMNS, WHERE_COLUMNS)
WHOLE_NUMBERS = ("frame", "item")
_OWN_COLUMN = re.compile("|".join([*FIRST_COLUMNS, "run", "stamp", r"label_\d+", r"probability(_\d+)?"]))


def columns(
    top: int, frames: bool = False, where: bool = False, items: bool = False, regions: bool = False
) -> tuple[str, ...]:
    """`run` names the bundle and options that made the row, and `stamp` the file as it then was, for resuming."""
    ranked = [name for rank in range(2, top + 1) for name in (f"label_{rank}", f"probability_{rank}")]
    return (
        *FIRST_COLUMNS,
        *(["probability", *ranked] if ranked else []),
        *FRAME_COLUMNS * frames,
        *dict.fromkeys((*ITEM_COLUMNS * items, *REGION_COLUMNS * regions)),
        *WHERE_COLUMNS * where,
        "run",
        "stamp",
    )


@lru_cache(maxsize=64)
def own_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    """Those of a file's columns that fobor writes."""
    sets = [name for group in COLUMN_SETS if set(group) <= set(names) for name in group]
    return tuple(name for name in names if name in sets or _OWN_COLUMN.fullmatch(name))


def frame_of(row: Row) -> str:
    """What tells a row from the others of its video or camera. Empty for a photo."""
    if row.get("frame") is None:
        return ""
    return str(row["time"] or row["frame"]).removesuffix(".0")


def part_of(row: Row) -> str:
    """What tells a row from the others of its photo or frame. Empty unless it is an item's or a region's."""
    return f"item{row['item']}".removesuffix(".0") if row.get("item") else str(row.get("region") or "")


def is_picture(row: Row) -> bool:
    """Whether the row is of a frame or a crop, which has no file of its own."""
    return bool(frame_of(row) or (part_of(row) and not row["error"]))


def box_of(row: Row) -> Box | None:
    """Where in its photo or frame an item or a region is."""
    return None if row.get("left") is None else (row["left"], row["top"], row["right"], row["bottom"])


def is_live(row: Row) -> bool:
    """Whether the row is a camera's."""
    return bool(row.get("time"))


def to_row(result: Result, run: str, stamp: str | None) -> Row:
    row: Row = {name: getattr(result, name) for name in FIRST_COLUMNS}
    for rank, (label, probability) in enumerate(result.top, 1):
        row |= (
            {f"label_{rank}": label, f"probability_{rank}": probability} if rank > 1 else {"probability": probability}
        )
    if result.box and result.map:
        row |= zip(WHERE_COLUMNS, (*result.box, " ".join(f"{x:g}" for line in result.map for x in line)), strict=True)
    return row | {"run": run, "stamp": stamp}


@lru_cache(maxsize=256)
def is_number(column: str) -> bool:
    return column in ("score", "percentile", "seconds", *ITEM_COLUMNS[1:], *WHERE_COLUMNS[:4]) or column.startswith(
        "probability"
    )
