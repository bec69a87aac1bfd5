"""What serve-batch was given, as sources of captures: files and folders, a watched folder, or cameras."""

import math
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, takewhile

from fobor.errors import FoborError, check
from fobor.inputs.photos.walk import Walk, read_path_list
from fobor.inputs.video.cameras import Cameras
from fobor.inputs.video.files import read_video
from fobor.inputs.video.frames import Frame, Gap
from fobor.inputs.video.sources import SUFFIXES, import_av, is_live, is_video_name
from fobor.serving import watching
from fobor.serving.captures import Capture, Source
from fobor.serving.ledger import Ledger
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
    ) -> None:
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
        # A video in a folder counts only with `every`, since phones put one beside each photo.
        self.walk = Walk([path for path in named if path not in self.cameras], also=SUFFIXES if every else ())
        self.walk.paths += [path for path in listed if path not in self.cameras]  # a missing one gets an error row
        self.has_frames = bool(self.cameras or every) or any(map(_is_video, self.walk.paths))
        check(
            not every or self.is_endless or any(map(_is_video, self.walk)),
            "--every is for videos and cameras, and there is none among the inputs. Leave it out.",
        )
        if self.has_frames:
            import_av()

    def check_not_empty(self) -> None:
        if not self.is_endless and next(iter(self.walk), None) is None:
            skipped = f" (skipped: {self.walk.describe_skipped()})" if self.walk.skipped else ""
            raise FoborError(f"there are no photos in {', '.join(self.walk.paths[:3])}{skipped}. Check the path.")

    @contextmanager
    def opened(self, side: float, ledger: Ledger) -> Iterator[Source]:
        """A source of all that has no row in the ledger. Frames are reduced to a little over `side` pixels."""
        files = self._captures(((path, math.inf) for path in self.walk), side, ledger)
        if self.watch:
            yield (self._captures(offers, side, ledger) for offers in watching.watch(self.walk, self.stop))
        elif self.cameras:
            with Cameras(self.cameras, side, self.every) as cameras:
                self.camera_counts = cameras.counts
                yield chain([files], self._camera_rounds(cameras))
        else:
            yield iter([files])

    def _captures(self, offers: Iterable[tuple[str, float]], side: float, ledger: Ledger) -> Iterator[Capture]:
        """Each offer is a path, and the seconds for which its file has stood still."""
        for path, still in self._until_stopped(offers):
            if self.has_frames and _is_video(path):
                stamp, items = video_stamp(path), read_video(path, side, self.every, ledger.wanted_frames(path))
                frames = (_capture(item, stamp) for item in items)
                yield from self._until_stopped(watching.settled_frames(frames, still))
            elif not ledger.is_done(path):
                yield Capture(path, stamp_of(path), is_early=still < watching.PATIENCE_SECONDS)

    def _camera_rounds(self, cameras: Cameras) -> Source:
        while not self.stop.is_set():
            yield [_capture(item, MISSING) for item in cameras.take(IDLE_SECONDS)]

    def _until_stopped[T](self, items: Iterable[T]) -> Iterator[T]:
        return takewhile(lambda _: not self.stop.is_set(), items)


def _is_video(path: str) -> bool:
    return is_video_name(path) and not os.path.isdir(path)


def _capture(item: Frame | Gap, stamp: str) -> Capture:
    if isinstance(item, Gap):
        return Capture(item.path, stamp, seconds=item.seconds, time=item.time, error=item.message)
    return Capture(item.path, stamp, item.pixels, item.number, item.seconds, item.time)
