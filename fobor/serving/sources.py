"""What serve-batch was given, as sources of captures: files and folders, a watched folder, or cameras."""

import math
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any

from fobor.errors import FoborError, check, require
from fobor.inputs.photos.boxes import side_for
from fobor.inputs.photos.walk import Walk, read_path_list
from fobor.inputs.video.cameras import Cameras
from fobor.inputs.video.files import read_items, read_video
from fobor.inputs.video.frames import Frame, Gap, Item
from fobor.inputs.video.sources import SUFFIXES, import_av, is_live, is_video_name
from fobor.serving import watching
from fobor.serving.captures import Capture, Region, Source
from fobor.serving.ledger import Ledger
from fobor.serving.regions import as_regions, region_at
from fobor.serving.rows import ITEM_COLUMNS
from fobor.serving.stamps import MISSING, stamp_of, video_stamp
from fobor.system.files import PathLike, as_paths

# Cameras that send nothing give an empty round this often, so that the sinks still run.
IDLE_SECONDS = 0.5


class Inputs:
    """A run's inputs. `has_frames` says that videos or cameras can be among them. Setting `stop` ends every source."""

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        lists: Iterable[PathLike],
        every: float | None,
        watch: bool,
        stop: threading.Event,
        items: bool = False,
        regions: Mapping[str, Any] | None = None,
    ) -> None:
        check(not (items and every), "--items follows things through every frame. Leave out --every.")
        self.items, self.regions = items, as_regions(regions or {}, items)
        check(every is None or 0 < every < math.inf, f"every is {every}. Use a number of seconds, such as 1 or 0.2.")
        named, listed = as_paths(paths), [path for listing in lists for path in read_path_list(listing)]
        check(bool(named or listed), "no photos were named. Give a folder or a file, or --list FILE.")
        self.every, self.watch, self.stop, self.camera_counts = every, watch, stop, Counter[str]()
        self.cameras = list(dict.fromkeys(filter(is_live, named + listed)))
        check(
            not (self.cameras and watch),
            "a camera is read until Ctrl-C, and --watch is for folders. Run one command for each.",
        )
        self.is_endless = watch or bool(self.cameras)
        # A video in a folder counts only with `every` or `items`, since phones put one beside each photo.
        self.walk = Walk([path for path in named if path not in self.cameras], also=SUFFIXES if every or items else ())
        self.walk.paths += [path for path in listed if path not in self.cameras]  # a missing one gets an error row
        self.has_frames = bool(self.cameras or every or items) or any(map(_is_video, self.walk.paths))
        check(
            not (every or items) or self.is_endless or any(map(_is_video, self.walk)),
            f"{'--items' if items else '--every'} is for videos and cameras, and there is none among the inputs. "
            "Leave it out.",
        )
        if self.has_frames:
            import_av()
        if items:
            require("video", "cv2")

    def check_not_empty(self) -> None:
        if not self.is_endless and next(iter(self.walk), None) is None:
            skipped = f" (skipped: {self.walk.describe_skipped()})" if self.walk.skipped else ""
            raise FoborError(f"there are no photos in {', '.join(self.walk.paths[:3])}{skipped}. Check the path.")

    @contextmanager
    def opened(self, side: float, ledger: Ledger) -> Iterator[Source]:
        """A source of all that has no row in the ledger. Frames are reduced to a little over `side` pixels."""
        side = side if self.items or not self.regions else side_for((box for _, box in self.regions), side)
        files = self._captures(((path, math.inf) for path in self.walk), side, ledger)
        if self.watch:
            yield (self._captures(offers, side, ledger) for offers in watching.watch(self.walk, self.stop))
        elif self.cameras:
            with Cameras(self.cameras, side, self.every, ledger.last_items if self.items else None) as cameras:
                self.camera_counts = cameras.counts
                yield self._camera_rounds(files, cameras)
        else:
            yield iter([files])

    def _captures(self, offers: Iterable[tuple[str, float]], side: float, ledger: Ledger) -> Iterator[Capture]:
        """Each offer is a path, and the seconds for which its file has stood still."""
        # A photo has a row for each region, or one for the whole of it, which None stands for.
        parts: Sequence[Region | None] = self.regions if self.regions and not self.items else [None]
        for path, still in self._until_stopped(offers):
            if self.has_frames and _is_video(path):
                yield from self._until_stopped(watching.settled_frames(self._of_video(path, side, ledger), still))
            elif due := [part for part in parts if not ledger.is_done(path, part)]:
                is_early, regions = still < watching.PATIENCE_SECONDS, [*filter(None, due)]
                yield Capture(path, stamp_of(path), is_early=is_early, regions=regions)

    def _of_video(self, path: str, side: float, ledger: Ledger) -> Iterator[Capture]:
        """Items are found again from the start, and only those that have no row are scored."""
        stamp = video_stamp(path)
        if self.items:
            is_wanted, found = ledger.wanted_frames(path), read_items(path, side, self.stop)
            yield from self._of_frames(
                (each for each in found if isinstance(each, Gap) or is_wanted(each.number)), stamp
            )
            return
        tests = {region: ledger.wanted_frames(path, region) for region in self.regions or [None]}
        frames = read_video(path, side, self.every, lambda number: any(test(number) for test in tests.values()))
        for capture in self._of_frames(frames, stamp):
            yield replace(capture, regions=[each for each in capture.regions if tests[each](capture.frame or 0)])

    def _of_frames(self, found: Iterable[Frame | Item | Gap], stamp: str) -> Iterator[Capture]:
        """With regions, an item counts only if it is in one."""
        for each in found:
            capture = Capture(each.path, stamp, seconds=each.seconds, time=each.time)
            if isinstance(each, Gap):
                yield replace(capture, error=each.message)
            elif isinstance(each, Frame):
                yield replace(capture, pixels=each.pixels, frame=each.number, regions=self.regions)
            elif (region := region_at(each.box, self.regions)) or not self.regions:
                values = (each.number, each.first_seen, each.last_seen, *each.box, region)
                columns = dict(zip((*ITEM_COLUMNS, "region"), values, strict=True))
                yield replace(capture, pixels=each.views[0], frame=each.frame, views=each.views, columns=columns)

    def _camera_rounds(self, files: Iterable[Capture], cameras: Cameras) -> Source:
        yield files
        while not self.stop.is_set():
            yield list(self._of_frames(cameras.take(IDLE_SECONDS), MISSING))
        if self.items:
            yield list(self._of_frames(cameras.take_last(), MISSING))

    def _until_stopped[T](self, items: Iterable[T]) -> Iterator[T]:
        return takewhile(lambda _: not self.stop.is_set(), items)


def _is_video(path: str) -> bool:
    return is_video_name(path) and not os.path.isdir(path)
