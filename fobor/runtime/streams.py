"""Lazy, order-keeping steps that a pipeline is made of."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    source = iter(items)
    while batch := list(islice(source, size)):
        yield batch


def threaded_map(work: Callable[[T], U], items: Iterable[T], threads: int, ahead: int) -> Iterator[U]:
    """`map` on threads, never more than `ahead` items in front of its reader."""
    pending: deque[Future[U]] = deque()
    executor = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(executor.submit(work, item))
            while pending and (len(pending) > ahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
