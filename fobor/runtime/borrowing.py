"""Lending objects that only one thread may use at a time, such as a CUDA stream with its buffers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue


class Lender[T]:
    """Lends its items in turn. A thread waits while all are in use."""

    def __init__(self, items: Iterable[T]) -> None:
        self._free: SimpleQueue[T] = SimpleQueue()
        for item in items:
            self._free.put(item)

    @contextmanager
    def borrow(self) -> Iterator[T]:
        item = self._free.get()
        try:
            yield item
        finally:
            self._free.put(item)
