"""The files behind what a site hands over unlabelled: photos, folders, clips and result files."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

from fobor.errors import check
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.walk import Walk, locate
from fobor.inputs.video.files import read_video
from fobor.inputs.video.frames import Gap
from fobor.inputs.video.sources import is_video_name
from fobor.serving.result_file import read_rows
from fobor.serving.rows import frame_of
from fobor.serving.stamps import stamp_of
from fobor.system import cache
from fobor.system.files import PathLike, digest, replacing
from fobor.system.progress import log, progress
from fobor.system.wording import counted

MOST_PHOTOS = 20_000
SECONDS_A_FRAME = 0.5
RESULT_SUFFIXES = (".csv", ".jsonl", ".parquet")
FRAMES = "frames"


def site_photos(paths: PathLike | Iterable[PathLike], preprocessing: Preprocessing) -> list[str]:
    """Paths of photos. The frames of a clip are saved as photos in the cache."""
    named, found = Walk(paths).paths, list[str]()
    check(bool(named), "no photos were named. Give a folder, a clip or a result file.")
    for path in named:
        if os.path.isfile(path) and path.lower().endswith(RESULT_SUFFIXES):
            found += _of_results(Path(path), preprocessing)
        elif os.path.isfile(path) and is_video_name(path):
            found += _frames(path, preprocessing)
        else:
            found += Walk(path)
    check(bool(found), f"there are no photos in {', '.join(named[:3])}. Check the path.")
    if len(found) > MOST_PHOTOS:
        log.info("Of those %s, an even sample of %s is used.", counted(len(found), "photo"), f"{MOST_PHOTOS:,}")
        return [found[number * len(found) // MOST_PHOTOS] for number in range(MOST_PHOTOS)]
    return found


def _of_results(results: Path, preprocessing: Preprocessing) -> Iterator[str]:
    """Every row counts, whatever its verdict, for the bundle may have changed since."""
    frames: defaultdict[str, set[int]] = defaultdict(set)
    photos, gone = dict[str, None](), 0
    for row in read_rows(results):
        if row["verdict"] == "error":
            continue
        if not os.path.isfile(path := locate(row["path"], results.parent) or ""):
            gone += 1
        elif frame_of(row):
            frames[path].add(int(float(row["frame"])))
        else:
            photos[path] = None
    if gone:
        log.warning("Left out %s of %s whose photo is not there, such as a camera's.", counted(gone, "row"), results)
    yield from photos
    for clip, numbers in frames.items():
        yield from _frames(clip, preprocessing, numbers)


def _frames(clip: str, preprocessing: Preprocessing, numbers: set[int] | None = None) -> Iterator[str]:
    """The frames with those numbers, or else two a second."""
    side = preprocessing.least_side()
    stem = f"{Path(clip).stem[:40]}-{digest(os.path.realpath(clip).encode(errors='replace'), stamp_of(clip), side)[:8]}"
    items = read_video(clip, side, only=numbers.__contains__) if numbers else read_video(clip, side, SECONDS_A_FRAME)
    cache.prune(FRAMES)
    for count, item in enumerate(progress(items, "Reading", "frames")):
        if isinstance(item, Gap):
            log.warning("%s: %s", clip, item.message)
            continue
        if count >= MOST_PHOTOS:
            log.warning("Only the first %s frames of %s are used.", f"{MOST_PHOTOS:,}", clip)
            return
        with replacing(path := cache.section(FRAMES) / f"{stem}-{item.number:06}.png") as file:
            Image.fromarray(item.pixels).save(file, "PNG", compress_level=1)
        yield str(path)
