"""The files behind what a site hands over unlabelled: photos, folders, clips and result files."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from fobor.errors import check
from fobor.inputs.datasets.crops import SECTION, box_photos, item_photos, saved
from fobor.inputs.photos.boxes import Box
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.walk import Walk, locate
from fobor.inputs.photos.worker import Failure
from fobor.inputs.video.files import read_video
from fobor.inputs.video.frames import Gap
from fobor.inputs.video.sources import is_video_name
from fobor.serving.result_file import read_rows
from fobor.serving.rows import box_of, frame_of
from fobor.system import cache
from fobor.system.files import PathLike
from fobor.system.progress import log, progress
from fobor.system.wording import counted

MOST_PHOTOS = 20_000
SECONDS_A_FRAME = 0.5
RESULT_SUFFIXES = (".csv", ".jsonl", ".parquet")


def site_photos(paths: PathLike | Iterable[PathLike], preprocessing: Preprocessing, items: bool = False) -> list[str]:
    """Paths of photos. The frames of a clip, or the best view of each of its `items`, are saved in the cache."""
    named, found = Walk(paths).paths, list[str]()
    check(bool(named), "no photos were named. Give a folder, a clip or a result file.")
    for path in named:
        if os.path.isfile(path) and path.lower().endswith(RESULT_SUFFIXES):
            found += _of_results(Path(path), preprocessing)
        elif os.path.isfile(path) and is_video_name(path):
            found += _items(path, preprocessing) if items else _frames(path, preprocessing)
        else:
            found += Walk(path)
    check(bool(found), f"there are no photos in {', '.join(named[:3])}. Check the path.")
    if len(found) > MOST_PHOTOS:
        log.info("Of those %s, an even sample of %s is used.", counted(len(found), "photo"), f"{MOST_PHOTOS:,}")
        return [found[number * len(found) // MOST_PHOTOS] for number in range(MOST_PHOTOS)]
    return found


def _of_results(results: Path, preprocessing: Preprocessing) -> Iterator[str]:
    """Every row counts, whatever its verdict, for the bundle may have changed since. An item or a region is cropped."""
    frames: defaultdict[str, dict[int, set[Box | None]]] = defaultdict(dict)
    photos, gone = dict[tuple[str, Box | None], None](), 0
    for row in read_rows(results):
        if row["verdict"] == "error":
            continue
        if not os.path.isfile(path := locate(row["path"], results.parent) or ""):
            gone += 1
        elif frame_of(row):
            frames[path].setdefault(int(float(row["frame"])), set()).add(box_of(row))
        else:
            photos[path, box_of(row)] = None
    if gone:
        log.warning("Left out %s of %s whose photo is not there, such as a camera's.", counted(gone, "row"), results)
    yield from (path for path, box in photos if not box)
    yield from box_photos(((path, box) for path, box in photos if box), preprocessing).values()
    for clip, boxes in frames.items():
        yield from _frames(clip, preprocessing, boxes)


def _items(clip: str, preprocessing: Preprocessing) -> list[str]:
    return [path for path in item_photos(clip, preprocessing) if path.endswith("-1.png")]


def _frames(clip: str, preprocessing: Preprocessing, boxes: dict[int, set[Box | None]] | None = None) -> Iterator[str]:
    """Those boxes of the frames with those numbers, or else two whole frames a second."""
    side = preprocessing.least_side()
    frames = read_video(clip, side, only=boxes.__contains__) if boxes else read_video(clip, side, SECONDS_A_FRAME)
    cache.prune(SECTION)
    for count, frame in enumerate(progress(frames, "Reading", "frames")):
        if isinstance(frame, Gap):
            log.warning("%s: %s", clip, frame.message)
            continue
        if count >= MOST_PHOTOS:
            log.warning("Only the first %s frames of %s are used.", f"{MOST_PHOTOS:,}", clip)
            return
        for box in sorted(boxes[frame.number], key=str) if boxes else [None]:
            if not isinstance(pixels := frame.crops([box], side)[0] if box else frame.pixels, Failure):
                yield saved(clip, f"{frame.number:06}", pixels, box)
