"""The frames of a video file, and the items that pass in it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import Event
from typing import TYPE_CHECKING

from fobor.errors import FoborError, require
from fobor.inputs.video.clip import Clip, open_file
from fobor.inputs.video.frames import Frame, Gap, Item, cause_in, starts_period
from fobor.inputs.video.sampling import UnforeseenError, decode_wanted
from fobor.inputs.video.sources import import_av

if TYPE_CHECKING:
    from fobor.inputs.video.items import ItemFinder

# Items are followed in frames that are reduced to a little over this many pixels on their short edge.
TRACKING_SIDE = 96


def read_video(
    path: str, side: float, every: float | None = None, only: Callable[[int], bool] | None = None
) -> Iterator[Frame | Gap]:
    """Each frame, or the first in each period of `every` seconds, of those whose number `only` accepts.

    A bad file raises nothing. It gives a `Gap` for each damaged stretch, and one if it ends early or can't be read.
    """
    av, latest = import_av(), (-1, 0.0)

    def is_wanted(number: int, seconds: float, before: float) -> bool:
        return number > latest[0] and starts_period(seconds, before, every) and (not only or only(number))

    try:
        # If the decoder disagrees with the shortcut, the rest is read by decoding every frame.
        for decode in (decode_wanted, Clip.decode_all) if every or only else (Clip.decode_all,):
            with suppress(UnforeseenError), open_file(path) as container:
                for item in decode(Clip(path, container, side, is_wanted)):
                    latest = (item.number, item.seconds) if isinstance(item, Frame) else latest
                    yield item
                return
    except (av.FFmpegError, OSError, FoborError) as error:
        yield Gap(path, latest[1], f"the video can't be read: {cause_in(error)}")


def item_finder(side: float) -> ItemFinder:
    """OpenCV is slow to import, so it is loaded only once there are items to find."""
    require("video", "av", "cv2")
    from fobor.inputs.video.items import ItemFinder

    return ItemFinder(side)


def read_items(path: str, side: float, stop: Event | None = None) -> Iterator[Item | Gap]:
    """Each item as soon as it is decided, with views of a little over `side` pixels."""
    finder = item_finder(side)
    for frame in read_video(path, TRACKING_SIDE):
        if stop and stop.is_set():
            return
        yield from [frame] if isinstance(frame, Gap) else finder.see(frame)
    yield from finder.end()
