"""The frames of a video file."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from fobor.errors import FoborError
from fobor.inputs.video.clip import Clip, open_file
from fobor.inputs.video.frames import Frame, Gap, cause_in, starts_period
from fobor.inputs.video.sampling import UnforeseenError, decode_wanted
from fobor.inputs.video.sources import import_av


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
