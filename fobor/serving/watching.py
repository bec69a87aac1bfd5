"""Drop folders. They are polled, since network shares send no change events."""

import os
import threading
import time
from collections.abc import Iterator

from fobor.inputs.photos.walk import Walk
from fobor.serving.rows import stamp_of

POLL_SECONDS = 0.5
SETTLE_SECONDS = 1.0
# A file that stands still but can't be read may be a stalled upload, so its error row waits this long.
PATIENCE_SECONDS = 30.0


class Watcher:
    """Offers each photo once it has stopped changing, and again if it changes later."""

    def __init__(self, walk: Walk, stop: threading.Event) -> None:
        self.walk, self.stop = walk, stop
        self._offered: dict[str, str] = {}
        self._waiting: dict[str, tuple[str, float]] = {}  # path -> its stamp, and when to offer it
        self._retrying: dict[str, str] = {}

    def rounds(self) -> Iterator[list[str]]:
        """Until stopped. Looking through a large folder is kept to a fifth of the time."""
        while not self.stop.is_set():
            started = time.monotonic()
            ready = self._look()
            spent = time.monotonic() - started
            yield ready
            self.stop.wait(max(POLL_SECONDS, 4 * spent))

    def retry_later(self, path: str) -> bool:
        """Whether an unreadable photo gets more time. It is offered again when it changes or the time is up."""
        stamp = stamp_of(path)
        if self._retrying.pop(path, None) == stamp or not os.path.isfile(path):
            return False
        self._retrying[path] = stamp
        self._offered.pop(path, None)
        self._waiting[path] = (stamp, time.monotonic() + PATIENCE_SECONDS)
        return True

    def _look(self) -> list[str]:
        now, ready = time.monotonic(), []
        offered, waiting = {}, {}
        for path in self.walk:
            stamp = stamp_of(path)
            seen, due = self._waiting.get(path, ("", 0.0))
            if self._offered.get(path) == stamp:
                offered[path] = stamp
            elif seen == stamp and due <= now:
                offered[path] = stamp
                ready.append(path)
            else:
                waiting[path] = (stamp, due if seen == stamp else now + SETTLE_SECONDS)
        self._offered, self._waiting = offered, waiting
        return ready
