"""Drop folders. They are polled, since network shares send no change events."""

import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fobor.inputs.video.sampling import REORDERING
from fobor.serving.captures import Capture
from fobor.serving.stamps import stamp_of

POLL_SECONDS = 0.5
# A file is read once it has stood still for SETTLE_SECONDS, but its writer may only have paused. So a video's last
# frames wait until TAIL_SECONDS, and error rows until PATIENCE_SECONDS.
SETTLE_SECONDS, TAIL_SECONDS, PATIENCE_SECONDS = 1.0, 10.0, 30.0


def watch(files: Iterable[str], stop: threading.Event) -> Iterator[list[tuple[str, float]]]:
    """Until stopped, the files that have just reached one of those times, with how long each has stood still."""
    times = (SETTLE_SECONDS, TAIL_SECONDS, PATIENCE_SECONDS)
    seen: dict[str, tuple[str, float, int]] = {}  # each file's stamp, since when it has had it, and the times reached
    while not stop.is_set():
        now, before, seen, offers = time.monotonic(), seen, {}, []
        for path in files:
            stamp, last = stamp_of(path), before.get(path)
            _, since, reached = last if last and last[0] == stamp else (stamp, now, 0)
            seen[path] = (stamp, since, bisect_right(times, now - since))
            if seen[path][2] > reached:
                offers.append((path, now - since))
        spent = time.monotonic() - now
        yield offers
        stop.wait(max(POLL_SECONDS, 4 * spent))  # looking through a large folder takes at most a fifth of the time


def settled_frames(captures: Iterable[Capture], still: float) -> Iterator[Capture]:
    """Those captures of a video that more writing can't change, if it has stood `still` for that many seconds.

    At the end of an unfinished video, a frame may be half written, or have others still to come before it.
    """
    held: deque[Capture] = deque()
    for capture in captures:
        held.append(replace(capture, is_early=True) if still < PATIENCE_SECONDS else capture)
        while held and (still >= TAIL_SECONDS or (capture.frame or 0) - (held[0].frame or 0) >= REORDERING):
            yield held.popleft()
