"""Ending tidily when the system asks a program to stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Only the main thread can handle signals, so on any other this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, lambda caught, _: handler(caught)) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


@contextmanager
def unwinding() -> Iterator[None]:
    """A signal that would end the process at once still ends it, but after the block has cleaned up."""
    caught: list[int] = []

    def unwind(number: int) -> None:
        caught.append(number)
        if len(caught) == 1:  # a second must not cut the cleaning short
            raise SystemExit(128 + number)

    try:
        with handling([number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL], unwind):
            yield
    finally:
        if caught:
            signal.raise_signal(caught[0])
