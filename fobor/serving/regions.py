"""--region: fixed places in every photo or frame, which get a row each."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from fobor.errors import check
from fobor.inputs.photos.boxes import Box, as_box, in_shares
from fobor.inputs.photos.worker import Failure
from fobor.runtime.detector import Detector
from fobor.serving.captures import Capture, Region
from fobor.serving.rows import BOX_COLUMNS
from fobor.system.streams import threaded_map


def as_regions(boxes: Mapping[str, Any], items: bool) -> tuple[Region, ...]:
    regions = tuple(Region(str(name).strip(), as_box(box)) for name, box in boxes.items())
    check(all(name for name, _ in regions), "a region has no name. Use NAME=LEFT,TOP,RIGHT,BOTTOM.")
    check(
        not items or all(in_shares(box) for _, box in regions),
        "with --items, give each region as shares of the frame, such as lane=0,0.5,1,1.",
    )
    return regions


def region_at(box: Box, regions: Iterable[Region]) -> str | None:
    """The name of the first region that holds the middle of the box."""
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return next(
        (name for name, (left, top, right, bottom) in regions if left <= x <= right and top <= y <= bottom), None
    )


def cut_up(captures: Iterable[Capture], detector: Detector) -> Iterator[Capture]:
    """A capture for each of a capture's `regions`. Several photos are decoded at a time."""

    def parts(whole: Capture) -> Iterator[Capture]:
        if not whole.regions:
            return iter([whole])
        crops = detector.crops(whole.path if whole.pixels is None else whole.pixels, [box for _, box in whole.regions])
        return map(partial(_part, whole), whole.regions, crops, strict=True)

    return chain.from_iterable(threaded_map(parts, captures, detector.pool.size, detector.pool.size))


def _part(whole: Capture, region: Region, crop: Any) -> Capture:
    whole = replace(
        whole, regions=(), columns={"region": region.name} | dict(zip(BOX_COLUMNS, region.box, strict=True))
    )
    if isinstance(crop, Failure):
        return replace(whole, pixels=None, error=crop.cause, stamp=whole.stamp if crop.lasting else "")
    return replace(whole, pixels=crop)
