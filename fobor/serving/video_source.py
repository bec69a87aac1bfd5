"""Video files and cameras as sources of captures."""

import threading
from collections.abc import Callable, Iterator

from fobor.inputs.video.cameras import Cameras
from fobor.inputs.video.files import read_video
from fobor.inputs.video.frames import Frame, Gap
from fobor.serving.captures import Capture, Source
from fobor.serving.stamps import MISSING

IDLE_SECONDS = 0.5


def video_captures(
    path: str, stamp: str, side: float, every: float | None, is_done: Callable[[int], bool]
) -> Iterator[Capture]:
    return (_capture(item, stamp) for item in read_video(path, side, every, lambda number: not is_done(number)))


def camera_captures(cameras: Cameras, stop: threading.Event) -> Source:
    while not stop.is_set():
        yield [_capture(item, MISSING) for item in cameras.take(IDLE_SECONDS)]


def _capture(item: Frame | Gap, stamp: str) -> Capture:
    if isinstance(item, Gap):
        return Capture(item.path, stamp, seconds=item.seconds, time=item.time, error=item.message)
    return Capture(item.path, stamp, item.pixels, item.number, item.seconds, item.time)
