"""Live sources. Each is read on a thread of its own, and only its newest frame waits to be scored."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import count
from typing import Any, Self

from fobor.errors import FoborError, check
from fobor.inputs.video.files import starts_period
from fobor.inputs.video.frames import DEVICE, Frame, cause_in, import_av, picture, public_name
from fobor.system.progress import log

# A source that sends nothing for this long has broken.
TIMEOUT_SECONDS = 10.0
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 10.0


class Cameras:
    """`counts` has the frames that were `dropped` for coming faster than they were taken, and the `reconnections`.

    A source that does not open at first is an error, since its address is the likely cause.
    """

    def __init__(self, sources: Sequence[str], side: float, every: float | None) -> None:
        self.side, self.every, self.counts = side, every, Counter[str]()
        self._newest: dict[str, Callable[[], Frame]] = {}
        self._arrived, self._closed = threading.Condition(), threading.Event()
        self._threads = []
        for source in sources:
            try:
                container = _open(source)
            except (import_av().FFmpegError, OSError, FoborError) as error:
                remedy = "Check its address, user and password, and that no other program holds it."
                raise FoborError(f"{public_name(source)} can't be opened ({cause_in(error)}). {remedy}") from None
            self._threads.append(threading.Thread(target=self._read, args=(source, container), daemon=True))

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(1)

    def take(self, timeout: float) -> list[Frame]:
        """The newest frame of each source that has one. Only these are converted to RGB."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._newest, timeout)
            taken, self._newest = self._newest, {}
        return [convert() for convert in taken.values()]

    def _read(self, source: str, container: Any) -> None:
        name, numbers, started = public_name(source), count(), time.monotonic()
        pause, before = FIRST_PAUSE, -1.0
        while not self._closed.is_set():
            cause = "it ended"
            try:
                with container or _open(source) as opened:
                    if not container:
                        log.warning("%s is connected again.", name)
                        self.counts["reconnections"] += 1
                    aspect = opened.streams.video[0].sample_aspect_ratio
                    for raw in opened.decode(video=0):
                        if self._closed.is_set():
                            return
                        number, seconds, pause = next(numbers), time.monotonic() - started, FIRST_PAUSE
                        if starts_period(seconds, before, self.every):
                            self._offer(source, partial(self._frame, name, number, seconds, _now(), raw, aspect))
                        before = seconds
            except Exception as error:  # FFmpeg raises every kind of error, and a camera must outlast them all
                cause = cause_in(error)
            if pause == FIRST_PAUSE:
                log.warning("%s has broken off (%s). Trying to connect again.", name, cause)
            self._closed.wait(pause)
            container, pause = None, min(2 * pause, LONGEST_PAUSE)

    def _frame(self, name: str, number: int, seconds: float, now: str, raw: Any, aspect: Any) -> Frame:
        return Frame(name, number, round(seconds, 3), picture(raw, aspect, self.side), now)

    def _offer(self, source: str, frame: Callable[[], Frame]) -> None:
        with self._arrived:
            self.counts["dropped"] += source in self._newest
            self._newest[source] = frame
            self._arrived.notify()


def _open(source: str) -> Any:
    # Over UDP, lost packets would smear the picture.
    how = {"format": "v4l2"} if DEVICE.fullmatch(source) else {"options": {"rtsp_transport": "tcp"}}
    container = import_av().open(source, timeout=TIMEOUT_SECONDS, **how)
    check(bool(container.streams.video), "it has no video track")
    return container


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
