"""Lazy, order-keeping steps that a pipeline is made of."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any


def in_order[T, U](submit: Callable[[T], Future[U]], items: Iterable[T], ahead: int) -> Iterator[U]:
    """The results for some items, with never more than `ahead` of them submitted in front of the reader."""
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(submit(item))
            while pending and (len(pending) > ahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def as_they_come[T, U](submit: Callable[[T], Future[U]], items: Iterable[T], ahead: int) -> Iterator[U]:
    """As `in_order`, but a thread waits for the next item, so that no result waits for it."""
    pending: SimpleQueue[Any] = SimpleQueue()
    room, abandoned = threading.Semaphore(ahead), threading.Event()

    def read() -> None:
        try:
            for item in items:
                if abandoned.is_set():
                    break
                pending.put(submit(item))
                room.acquire()
                if abandoned.is_set():
                    break
            pending.put(None)
        except BaseException as error:
            pending.put(error)

    threading.Thread(target=read, name="fobor-stream", daemon=True).start()
    try:
        for next_up in iter(pending.get, None):
            if isinstance(next_up, BaseException):
                raise next_up
            yield next_up.result()
            room.release()
    finally:
        abandoned.set()
        room.release()


def threaded_map[T, U](work: Callable[[T], U], items: Iterable[T], threads: int, ahead: int) -> Iterator[U]:
    """`map` on threads of its own, which stay at most `ahead` items in front of the reader."""
    with ThreadPoolExecutor(threads) as executor:
        yield from executor.map(work, items, buffersize=ahead)
