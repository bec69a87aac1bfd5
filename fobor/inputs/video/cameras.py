"""Live sources. Each is read on threads of its own, and only its newest frame, or its items, wait to be scored."""

import queue
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import count
from typing import Any, Self

from fobor.errors import FoborError, check
from fobor.inputs.video.files import TRACKING_SIDE, item_finder
from fobor.inputs.video.frames import Frame, Gap, Item, cause_in, starts_period
from fobor.inputs.video.sources import DEVICE, import_av, public_name
from fobor.system.progress import log

# A camera that gives no new picture for this many seconds has broken. The first may have to wait for a keyframe.
TIMEOUT_SECONDS, FIRST_TIMEOUT_SECONDS = 10.0, 30.0
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 10.0
# Following skips frames while it is further behind than this, and an item that finds this many waiting is an error.
MOST_FRAMES_BEHIND, MOST_ITEMS_WAITING = 25, 100
REMEDY = "Check its address, user and password, and that no other program holds it."
TLS_REMEDY = " A certificate that the camera made itself is refused, unless the variable SSL_CERT_FILE names a copy."


class Cameras:
    """Reads some cameras, and connects again to any that breaks off.

    `counts` has the frames that were `dropped` for coming faster than they were taken, and the `reconnections`. A
    source that gives no picture at first is an error, since its address is the likely cause.

    With `last_items`, which has each camera's last item number so far, it gives items in place of frames.
    """

    def __init__(
        self, sources: Sequence[str], side: float, every: float | None, last_items: Counter[str] | None = None
    ) -> None:
        self.side, self.every, self.counts, self._last_items = side, every, Counter[str](), last_items
        self._newest, self._events = dict[str, Callable[[], Frame]](), list[Item | Gap]()
        self._arrived, self._closed = threading.Condition(), threading.Event()
        self._opened = {source: Future[None]() for source in sources}
        self._threads = [threading.Thread(target=self._follow, args=(source,), daemon=True) for source in sources]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        try:
            for opened in self._opened.values():
                opened.result()
        except BaseException:
            self._closed.set()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(1)

    def take(self, timeout: float) -> list[Frame | Item | Gap]:
        """The newest frame of each source, and any new items and gaps. Only these frames are converted to RGB."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._newest or self._events, timeout)
            newest, events, self._newest, self._events = self._newest, self._events, {}, []
        taken: list[Frame | Item | Gap] = [*(convert() for convert in newest.values()), *events]
        return sorted(taken, key=lambda each: each.last_seen if isinstance(each, Item) else each.seconds)

    def take_last(self) -> list[Frame | Item | Gap]:
        """Stop reading, and give what still waits, with the items that are in view."""
        self.__exit__()
        return self.take(0)

    def _follow(self, source: str) -> None:
        """Connect again and again until closed. Each break gives one gap, however many tries it lasts."""
        name, opened, numbers = public_name(source), self._opened[source], count()
        started, before, pause, frozen = 0.0, -1.0, FIRST_PAUSE, set[int]()
        finder = None if self._last_items is None else item_finder(self.side)
        while not self._closed.is_set():
            try:
                with closing(_receive(source, self._closed, frozen)) as received:
                    for raw, aspect, backlog in received:
                        if not opened.done():
                            started = time.monotonic()
                            opened.set_result(None)
                        seconds, number, now = time.monotonic() - started, next(numbers), _now()
                        if pause > FIRST_PAUSE:
                            log.warning("%s is connected again, after %.1f s.", name, seconds - before)
                            self.counts["reconnections"] += 1
                        frame = partial(Frame.of, name, number, seconds, now, raw, aspect)
                        if finder and backlog > MOST_FRAMES_BEHIND:
                            self.counts["dropped"] += 1
                        elif finder:
                            self._queue(finder.see(frame(TRACKING_SIDE)))
                        elif starts_period(seconds, before, self.every):
                            self._offer(source, partial(frame, self.side))
                        before, pause = seconds, FIRST_PAUSE
            except FoborError as cause:
                if not opened.done():
                    remedy = REMEDY + TLS_REMEDY * source.lower().startswith(("rtsps", "https"))
                    opened.set_exception(FoborError(f"{name} can't be opened ({cause}). {remedy}"))
                    return
                if pause == FIRST_PAUSE:
                    log.warning("%s has broken off (%s). Trying to connect again.", name, cause)
                    self._queue([Gap(name, round(before, 3), f"the camera has broken off: {cause}", now)])
                self._closed.wait(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
        self._queue(finder.end() if finder else ())

    def _queue(self, events: Iterable[Item | Gap]) -> None:
        with self._arrived:
            for event in events:
                if isinstance(event, Item):
                    number = event.number + (self._last_items[event.path] if self._last_items else 0)
                    late = Gap(
                        event.path, event.seconds, f"item {number} came faster than it could be scored", event.time
                    )
                    event = event._replace(number=number) if len(self._events) < MOST_ITEMS_WAITING else late
                self._events.append(event)
                self._arrived.notify()

    def _offer(self, source: str, frame: Callable[[], Frame]) -> None:
        with self._arrived:
            self.counts["dropped"] += source in self._newest
            self._newest[source] = frame
            self._arrived.notify()


def _receive(source: str, closed: threading.Event, frozen: set[int]) -> Generator[tuple[Any, Any, int]]:
    """The frames of one connection, each with its pixels' aspect and how many more wait. A break raises its cause.

    FFmpeg's own timeout misses a stalled device, and a camera that still sends sound. So it runs on a thread that can
    be left behind. `frozen` holds the checksum of a picture that stands still, which is reported only once.
    """
    news, abandoned = queue.SimpleQueue[Any](), threading.Event()
    threading.Thread(target=_decode, args=(source, news.put, abandoned), daemon=True).start()
    timeout, checksum, changed = FIRST_TIMEOUT_SECONDS, None, 0.0
    try:
        while not closed.is_set():
            if isinstance(item := news.get(timeout=timeout), FoborError):
                raise item
            timeout, last, checksum = TIMEOUT_SECONDS, checksum, item[2]
            if checksum != last:
                changed = time.monotonic()
                frozen &= {checksum}
            elif time.monotonic() - changed > timeout and checksum not in frozen:
                frozen.add(checksum)
                raise FoborError(f"it has sent the very same picture for {timeout:g} s")
            yield item[0], item[1], news.qsize()
    except queue.Empty:
        raise FoborError(f"it has sent no picture for {timeout:g} s") from None
    finally:
        abandoned.set()


def _decode(source: str, tell: Callable[[Any], None], abandoned: threading.Event) -> None:
    av, cause = import_av(), "its stream ended"
    try:
        with av.open(source, timeout=TIMEOUT_SECONDS, **_how_to_open(source)) as container:
            check((container.size or 0) <= 0, "it is a file and not a live stream, so download it first")
            check(bool(container.streams.video), "it has no video track")
            stream = container.streams.video[0]
            for packet in container.demux():
                if abandoned.is_set():
                    break
                # One bad packet is no reason to lose the seconds that a new connection takes.
                with suppress(av.InvalidDataError):
                    for frame in packet.decode() if packet.stream_index == stream.index else ():
                        tell((frame, stream.sample_aspect_ratio, zlib.crc32(frame.planes[0])))
    except av.ExitError:
        cause = f"it has sent nothing for {TIMEOUT_SECONDS:g} s"
    except Exception as error:  # FFmpeg raises every kind of error, and a camera must outlast them all.
        cause = cause_in(error)
    tell(FoborError(cause))


def _how_to_open(source: str) -> dict[str, Any]:
    scheme = source.partition(":")[0].lower()
    import ssl  # This is slow to import, and a run with no camera does not need it.

    options = {"fpsprobesize": "0"}  # Measuring the frame rate would hold up a slow camera's start.
    if scheme.startswith("rtsp"):
        options["rtsp_transport"] = "tcp"  # Over UDP, lost packets would smear the picture.
    if scheme in ("rtsps", "https") and (certificates := ssl.get_default_verify_paths().cafile):
        options["ca_file"] = certificates
    return {"format": "v4l2" if DEVICE.fullmatch(source) else None, "container_options": options}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
