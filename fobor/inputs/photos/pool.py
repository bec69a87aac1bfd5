"""Decode workers. They are plain subprocesses: multiprocessing would run the caller's script again in each."""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from queue import LifoQueue
from typing import Any, Self, TypeVar

from fobor.errors import check
from fobor.inputs.photos.decode import Source
from fobor.inputs.photos.sources import plain
from fobor.inputs.photos.worker import Failure, attempt
from fobor.system.machine import usable_cores
from fobor.system.streams import batched, in_order

T = TypeVar("T")

TIMEOUT_SECONDS = 60.0
PHOTOS_A_JOB = 8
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
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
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
    if os.getpid() == owner:
        for worker in workers:
            worker.stop()


class DecodePool:
    """Runs a job on many photos, in order. A photo that fails, crashes its worker or hangs gives a Failure.

    Where no Python can be started, the jobs run on this process's threads, with no guard against a crash or a hang.
    """

    def __init__(self, workers: int | None = None, timeout: float = TIMEOUT_SECONDS) -> None:
        check(workers is None or 1 <= workers <= 256, f"workers is {workers}. Use 1 to 256.")
        self.size, self.timeout = workers or min(usable_cores(), 32), timeout
        self._isolated = _can_start_python()
        self._create_workers()

    def _create_workers(self) -> None:
        self._owner = os.getpid()
        self._workers = [_Worker() for _ in range(self.size)]
        self._threads = ThreadPoolExecutor(self.size, "fobor-decode")
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in reversed(self._workers):
            self._idle.put(worker)
        weakref.finalize(self, _stop_all, self._workers, self._owner)

    def _own_workers(self) -> None:
        if self._owner != os.getpid():  # after a fork, the pipes are the parent's
            self._create_workers()

    def start(self, count: int) -> None:
        """Start some workers ahead of their first job."""
        self._own_workers()
        for worker in self._workers[: count if self._isolated else 0]:
            worker.start()

    def map(
        self, job: Callable[[Any], T], sources: Iterable[Source], at_once: int = PHOTOS_A_JOB
    ) -> Iterator[T | Failure]:
        """`job` must be picklable. The workers run two jobs each in front."""
        self._own_workers()
        if isinstance(sources, list) and len(sources) <= at_once:  # one job gains nothing from another thread
            return iter(self._run(job, list(map(plain, sources))))
        jobs, work = batched(map(plain, sources), at_once), partial(self._run, job)
        return chain.from_iterable(in_order(lambda some: self._threads.submit(work, some), jobs, 2 * self.size))

    def close(self) -> None:
        _stop_all(self._workers, self._owner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, job: Callable[[Any], T], sources: list[Source]) -> list[T | Failure]:
        if not self._isolated:
            return [attempt(job, source) for source in sources]
        here = os.getcwd()
        encoded = [
            source if isinstance(source, bytes) else os.path.join(here, source)
            for source in sources
            if isinstance(source, str | bytes | os.PathLike)
        ]
        decoded = iter(self._in_worker(job, encoded) if encoded else ())
        return [next(decoded) if isinstance(s, str | bytes | os.PathLike) else attempt(job, s) for s in sources]

    def _in_worker(self, job: Callable[[Any], T], sources: list[Any]) -> list[T | Failure]:
        worker = self._idle.get()
        try:
            results = worker.ask((job, sources, self.timeout))
        finally:
            self._idle.put(worker)
        if results is not None:
            return results
        if len(sources) == 1:
            return [Failure(f"the decoder crashed, or took over {self.timeout:g} s", lasting=False)]
        return [self._in_worker(job, [source])[0] for source in sources]
