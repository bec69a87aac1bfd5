"""Boxes, items and frames as photos in the cache, so that all that reads photos can read them.

A crop's name says which picture or item it is of. The name goes with it into a model and a bundle, whose fit takes the
crops of one origin as one observation.
"""

import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from fobor.inputs.photos.boxes import Box, cut_out
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.worker import Failure
from fobor.inputs.video.files import read_items
from fobor.inputs.video.frames import Gap
from fobor.system import cache
from fobor.system.files import digest, replacing
from fobor.system.progress import log, progress
from fobor.system.streams import threaded_map
from fobor.system.wording import counted

SECTION = "crops"
ORIGIN = re.compile(r"-([0-9a-f]{8}#(?:item\d+|box))-\d+\.png$")


def origin_of(name: str, otherwise: str = "") -> str:
    """The same text for the crops of one picture or one item. Any other photo gets `otherwise`."""
    return found[1] if (found := ORIGIN.search(name)) else otherwise


def item_of(name: str) -> str:
    return origin if "#item" in (origin := origin_of(name)) else ""


def saved(source: str, part: str, pixels: np.ndarray, box: Box | None = None) -> str:
    """The path of a new file with that part of a photo or a clip."""
    status, part = os.stat(source), f"{part}-{zlib.crc32(repr(box).encode())}" if box else part
    mark = digest(os.fsencode(os.path.realpath(source)), status.st_size, status.st_mtime_ns)[:8]
    # Bundles that take other sizes must not write over one another's files.
    with replacing(
        path := cache.section(SECTION) / f"{Path(source).stem[:40]}-{len(pixels)}-{mark}#{part}.png"
    ) as file:
        Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return str(path)


def item_photos(clip: str, preprocessing: Preprocessing) -> list[str]:
    """The views of each item that passes in a clip, which are those that serve-batch would score."""
    cache.prune(SECTION)
    paths, count = list[str](), 0
    for item in progress(read_items(clip, preprocessing.least_side()), Path(clip).name, "items"):
        if isinstance(item, Gap):
            log.warning("%s: %s", clip, item.message)
        else:
            paths += [saved(clip, f"item{item.number}-{n}", view) for n, view in enumerate(item.views, 1)]
            count += 1
    (log.info if count else log.warning)("Found %s in %s.", counted(count, "item"), clip)
    return paths


def box_photos(boxes: Iterable[tuple[str, Box]], preprocessing: Preprocessing) -> dict[tuple[str, Box], str]:
    """The crop of each box of a photo. One that can't be had gets a warning."""
    by_photo: dict[str, list[Box]] = {}
    for photo, box in dict.fromkeys(boxes):
        by_photo.setdefault(photo, []).append(box)
    return dict(_cut(by_photo, preprocessing)) if by_photo else {}


def _cut(by_photo: dict[str, list[Box]], preprocessing: Preprocessing) -> Iterator[tuple[tuple[str, Box], str]]:
    cache.prune(SECTION)
    with DecodePool() as pool:
        cut = threaded_map(lambda photo: cut_out(photo, by_photo[photo], preprocessing, pool), by_photo, pool.size, 4)
        for photo, parts in zip(by_photo, progress(cut, "Cropping", "photos", len(by_photo)), strict=True):
            for box, part in zip(by_photo[photo], parts, strict=True):
                if isinstance(part, Failure):
                    log.warning("Left out a box of %s: %s", photo, part.cause)
                else:
                    yield (photo, box), saved(photo, "box", part, box)
