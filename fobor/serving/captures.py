"""What a source hands to the detector."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fobor.inputs.photos.boxes import Box
from fobor.serving.rows import Row
from fobor.serving.stamps import MISSING


class Region(NamedTuple):
    name: str
    box: Box


@dataclass(frozen=True, slots=True)
class Capture:
    """A photo's file or a frame's `pixels`, with where it came from. Each capture becomes one row.

    `stamp` is the file's size and time from before it was read. A frame has its number and its `seconds` from the
    start, and a camera's has the `time` in UTC. A capture with an `error` is not scored, and becomes an error row.
    One that `is_early` may still be being written. It will be offered again, so it gets no error row yet.

    An item has several `views`, of which `pixels` is the best. A capture with `regions` is still to be cut into one
    for each. Both kinds have `columns` of their own.
    """

    path: str
    stamp: str = MISSING
    pixels: np.ndarray | None = None
    frame: int | None = None
    seconds: float | None = None
    time: str | None = None
    error: str | None = None
    is_early: bool = False
    views: Sequence[np.ndarray] = ()
    regions: Sequence[Region] = ()
    columns: Row = field(default_factory=dict)


# A source gives its captures in rounds. All rows of a round are written before the next round is asked for, and a
# taught bundle is taken up between rounds. A folder is one round; an idle camera or watch gives empty ones.
type Source = Iterator[Iterable[Capture]]
