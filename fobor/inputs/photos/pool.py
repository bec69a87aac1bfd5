"""A pool of processes that decode photos.

They are plain subprocesses, because the usual executors do not fit. ProcessPoolExecutor runs the caller's script again
in each process. loky does not, but in both one crash fails every job in the pool, and both need named semaphores, which
some containers lack. Threads and subinterpreters do not survive a decoder's crash at all.
"""

import math
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import batched, chain
from queue import LifoQueue
from typing import Any, Self

from fobor.errors import check
from fobor.inputs.photos.decode import Source
from fobor.inputs.photos.memory import allowance, default_limit
from fobor.inputs.photos.sources import plain
from fobor.inputs.photos.worker import Failure, attempt
from fobor.system.machine import usable_cores

TIMEOUT_SECONDS = 60.0
PHOTOS_A_JOB = 8
# glibc's allocator keeps this many bytes for the next photo, which would otherwise pay to have them mapped again.
# It is less than Pillow's blocks of 16 MB, so that a large photo's memory goes back to the system.
KEPT_BYTES = str(10 * 2**20)
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": KEPT_BYTES, "MALLOC_MMAP_THRESHOLD_": KEPT_BYTES}
START = "import sys; sys.path[:] = sys.argv[1:]; from fobor.inputs.photos.worker import main; main()"


class _Worker:
    """One process, started when first needed and again after it dies."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self.process is None or self.process.poll() is not None:
            self.stop()
            self.process = subprocess.Popen(
                [sys.executable, "-c", START, *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | ENVIRONMENT,
                stderr=subprocess.DEVNULL if sys.stderr is None else None,
                **_detached(),
            )
            _widen(self.process)
        return self.process

    def ask(self, request: tuple[Any, ...]) -> list[Any] | None:
        """The reply, or None if the process died."""
        process = self.start()
        assert process.stdin and process.stdout
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except EOFError, OSError, ValueError, pickle.UnpicklingError:
            self.stop()
            return None

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            with suppress(OSError), process:
                process.kill()


def _detached() -> dict[str, Any]:
    """Keeps Ctrl-C from a worker, and on Windows keeps a console window from opening for it."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    return {"start_new_session": True}


def _can_start_python() -> bool:
    """In a frozen app, or a server that embeds Python, `sys.executable` would start that program again."""
    name = os.path.basename(sys.executable or "").lower()
    return not getattr(sys, "frozen", False) and "__compiled__" not in globals() and "python" in name


def _widen(process: subprocess.Popen[bytes]) -> None:
    """A wide pipe takes a reply in one write. Linux may refuse, which only costs speed."""
    if sys.platform == "linux":
        import fcntl

        assert process.stdout
        with suppress(OSError):
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 2**20)


def _stop_all(workers: list[_Worker], owner: int) -> None:
    if os.getpid() == owner:  # a forked process must leave its parent's workers running
        for worker in workers:
            worker.stop()


class DecodePool:
    """Runs a job on many photos, in order. A photo that fails, crashes its worker or hangs gives a Failure.

    `memory_limit` is the most bytes that the photos being decoded may take together. It can be set at any time.
    Each worker has an equal share. A photo that needs several shares keeps that many workers idle while it is decoded.
    Where no Python can be started, the jobs run on this process's threads, with no guard against a crash or a hang.
    A forked process needs a pool of its own.
    """

    def __init__(self, workers: int | None = None, timeout: float = TIMEOUT_SECONDS) -> None:
        check(workers is None or 1 <= workers <= 256, f"workers is {workers}. Use 1 to 256.")
        self.size, self.timeout = workers or min(usable_cores(), 32), timeout
        self.memory_limit = default_limit()
        self._isolated = _can_start_python()
        self._workers = [_Worker() for _ in range(self.size)]
        self._threads = ThreadPoolExecutor(self.size, "fobor-decode")
        self._taking = threading.Lock()
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in reversed(self._workers):
            self._idle.put(worker)
        self._owner = os.getpid()
        weakref.finalize(self, _stop_all, self._workers, self._owner)

    def start(self, count: int) -> None:
        """Start some workers ahead of their first job."""
        for worker in self._workers[: count if self._isolated else 0]:
            worker.start()

    def map[T](
        self, job: Callable[[Any], T], sources: Iterable[Source], at_once: int = PHOTOS_A_JOB
    ) -> Iterator[T | Failure]:
        """`job` must be picklable. Each worker stays up to two jobs ahead of the reader."""
        if isinstance(sources, list) and len(sources) <= at_once:  # one job gains nothing from another thread
            return iter(self._run(job, list(map(plain, sources))))
        jobs = batched(map(plain, sources), at_once, strict=False)
        return chain.from_iterable(self._threads.map(partial(self._run, job), jobs, buffersize=2 * self.size))

    def close(self) -> None:
        _stop_all(self._workers, self._owner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run[T](self, job: Callable[[Any], T], sources: Sequence[Source]) -> list[T | Failure]:
        here = os.getcwd()
        encoded = [
            source if isinstance(source, bytes) else os.path.join(here, source)
            for source in sources
            if isinstance(source, str | bytes | os.PathLike)
        ]
        decoded = iter(self._in_worker(job, encoded) if encoded else ())
        return [next(decoded) if isinstance(s, str | bytes | os.PathLike) else attempt(job, s) for s in sources]

    def _in_worker[T](self, job: Callable[[Any], T], sources: list[Any], shares: int = 1) -> list[T | Failure]:
        allowed = math.ceil(self.memory_limit * shares / self.size)
        with self._taking:  # two jobs that each held part of their workers would wait for each other
            workers = [self._idle.get() for _ in range(shares)]
        try:
            if self._isolated:
                results = workers[0].ask((job, sources, self.timeout, allowed, self.memory_limit))
            else:
                with allowance.set(allowed):
                    results = [attempt(job, source) for source in sources]
        finally:
            for worker in reversed(workers):
                self._idle.put(worker)
        if results is None and len(sources) == 1:
            return [Failure(f"the decoder crashed, or took over {self.timeout:g} s", lasting=False)]
        if results is None:
            return [self._in_worker(job, [source])[0] for source in sources]
        return [
            self._with_more_memory(job, source, result) if isinstance(result, Failure) and result.needed else result
            for source, result in zip(sources, results, strict=True)
        ]

    def _with_more_memory[T](self, job: Callable[[Any], T], source: Any, refusal: Failure) -> T | Failure:
        if refusal.needed > self.memory_limit:
            advice = f", and the limit is {self.memory_limit / 10**6:.0f} MB. Shrink the photo, or save it as JPEG."
            return Failure(refusal.cause + advice, lasting=False)
        return self._in_worker(job, [source], math.ceil(refusal.needed * self.size / self.memory_limit))[0]
