"""The one way from photos to a graph's outputs. Folders, streams and requests all go through it.

Photos come in groups of up to a batch. A full group goes through as it is, so a folder's batches are always the same.
Smaller ones that wait together are joined, and one that is alone goes at once.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from fobor.inputs.photos.pool import PHOTOS_A_JOB
from fobor.inputs.photos.worker import Failure
from fobor.runtime.engines.base import Outputs
from fobor.runtime.engines.pool import ServingPool
from fobor.runtime.loader import Loader
from fobor.runtime.pixels import Pixels

# A batch that is not full waits this long at most, and only for photos that are being decoded.
DEADLINE_SECONDS = 0.01

# Takes why each photo could not be read, or None, and then the outputs and the pixels of those that could.
type Finish[T] = Callable[[list[Failure | None], Outputs | None, list[Pixels]], T]


@dataclass
class _Group:
    """Photos that were submitted together. They are sources at first, and pixels once they have been decoded."""

    photos: Sequence[Any]
    finish: Finish[Any]
    future: Future[Any] = field(default_factory=Future)


class _Stage:
    """Threads that each take as many waiting groups as fit in a batch.

    `unfinished` counts the groups that wait here or are being worked on.
    """

    def __init__(self, threads: int, before: _Stage | None = None) -> None:
        self.unfinished, self._before = 0, before
        self._changed: threading.Condition = before._changed if before else threading.Condition()
        self._waiting: deque[_Group] = deque()
        self._threads = ThreadPoolExecutor(threads, "fobor")

    def put(self, groups: list[_Group], work: Callable[[list[_Group]], None], size: int) -> None:
        with self._changed:
            self._waiting.extend(groups)
            self.unfinished += len(groups)
            self._changed.notify_all()
        for _ in groups:
            self._threads.submit(self._turn, work, size)

    def _turn(self, work: Callable[[list[_Group]], None], size: int) -> None:
        groups = self._take(size)
        try:
            if groups:
                work(groups)
        except BaseException as error:
            for group in groups:
                if not group.future.done():
                    group.future.set_exception(error)
        finally:
            with self._changed:
                self.unfinished -= len(groups)
                self._changed.notify_all()

    def _take(self, size: int) -> list[_Group]:
        def is_ready() -> bool:
            held = sum(len(group.photos) for group in islice(self._waiting, size))
            return not (0 < held < size and self._before and self._before.unfinished)

        groups: list[_Group] = []
        with self._changed:
            self._changed.wait_for(is_ready, DEADLINE_SECONDS)
            while self._waiting and (not groups or len(self._waiting[0].photos) <= size):
                groups.append(self._waiting.popleft())
                size -= len(groups[-1].photos)
        return groups


class Batcher:
    """Decodes groups of photos and runs them on the engines, in two stages that overlap.

    `window` is how many photos a caller should have under way to keep every decode worker and engine busy.
    """

    def __init__(self, loader: Loader, engines: ServingPool) -> None:
        self.loader, self.engines = loader, engines
        size, workers = engines.batch_size, loader.pool.size
        decoders = max(2, -(-workers * min(size, PHOTOS_A_JOB) // size)) + (
            loader.decoder.workers if loader.decoder else 0
        )
        self.window = size * (decoders + engines.count + 2)
        self._decoding = _Stage(decoders)
        self._running = _Stage(engines.count, self._decoding)

    def submit[T](self, sources: Sequence[Any], finish: Finish[T]) -> Future[T]:
        """Start on up to a batch of photos. Cancelling the future spares them, if their decoding has not begun."""
        group = _Group(sources, finish)
        self._decoding.put([group], self._decode, self.engines.batch_size)
        return group.future

    def _decode(self, groups: list[_Group]) -> None:
        wanted = [group for group in groups if group.future.set_running_or_notify_cancel()]
        pixels = iter(self.loader.load([source for group in wanted for source in group.photos]))
        for group in wanted:
            group.photos = list(islice(pixels, len(group.photos)))
        self._running.put(wanted, self._run, self.engines.batch_size)

    def _run(self, groups: list[_Group]) -> None:
        pixels = [photo for group in groups for photo in group.photos if not isinstance(photo, Failure)]
        outputs, start = self.engines.run(pixels) if pixels else {}, 0
        for group in groups:
            failures = [photo if isinstance(photo, Failure) else None for photo in group.photos]
            rows = slice(start, start := start + failures.count(None))
            own = {name: values[rows] for name, values in outputs.items()} if None in failures else None
            group.photos = ()
            group.future.set_result(group.finish(failures, own, pixels[rows]))
