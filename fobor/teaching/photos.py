"""Reading photos for a support set, exactly as training reads its own, so that one photo always has one key."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fobor.errors import check
from fobor.inputs.photos.decode import Source
from fobor.inputs.photos.jobs import keyed_pixels
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing, inside_margin
from fobor.inputs.photos.worker import Failure
from fobor.system.progress import log, progress


class Photo(NamedTuple):
    """`number` is its place among the sources that were asked for."""

    number: int
    key: str
    pixels: np.ndarray


def read_photos(
    sources: Sequence[Source], preprocessing: Preprocessing, workers: int | None = None, doing: str = "Reading"
) -> Iterator[Photo]:
    """The readable ones, as `preprocessing` frames them. Each of the others gets a warning. `doing` names the bar."""
    wide = preprocessing.with_margin()
    inner = inside_margin(preprocessing.side, wide.margin - preprocessing.margin)
    with DecodePool(workers) as pool:
        loaded = pool.map(partial(keyed_pixels, wide), sources)
        for number, result in enumerate(progress(loaded, doing, "photos", len(sources))):
            if isinstance(result, Failure):
                source = sources[number]
                log.warning("Left out %s: %s", source if isinstance(source, str) else f"photo {number}", result.cause)
            else:
                yield Photo(number, result[0], result[1][inner, inner])


def short_name(path: str) -> str:
    """A file's folder and name, which say where it came from without giving the machine's paths away."""
    return "/".join(Path(os.path.abspath(path)).parts[1:][-2:]).encode(errors="backslashreplace").decode()


def apart(known: list[str], unknown: list[str]) -> tuple[list[str], list[str]]:
    """The two lists with each photo on one side. One that is on both stays in the shorter, which was named for it."""
    both = set(map(os.path.realpath, known)) & set(map(os.path.realpath, unknown))
    if not both:
        return known, unknown
    only_known, only_unknown = ([p for p in paths if os.path.realpath(p) not in both] for paths in (known, unknown))
    check(bool(only_known or only_unknown), "the known and the unknown photos are the same ones. Check the paths.")
    as_known = not only_known or (bool(only_unknown) and len(known) <= len(unknown))
    side = "known" if as_known else "unknown"
    log.warning("%d photos were named as both known and unknown, and count only as %s.", len(both), side)
    return (known, only_unknown) if as_known else (only_known, unknown)
