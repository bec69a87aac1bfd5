"""A loaded bundle that names photos or calls them unknown."""

import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from typing_extensions import Self

from fobor.errors import FoborError, check
from fobor.runtime.bundle import BUNDLES, Bundle
from fobor.runtime.engines.base import Engine, EngineOptions, Outputs
from fobor.runtime.engines.pool import ServingPool
from fobor.runtime.photos.decode import Source
from fobor.runtime.photos.loader import Loader
from fobor.runtime.photos.pool import DecodePool
from fobor.runtime.photos.sources import as_many, captured, path_of
from fobor.runtime.photos.worker import Failure
from fobor.runtime.results import DecisionRule, Result
from fobor.runtime.streams import batched, threaded_map
from fobor.storage import PathLike


@dataclass(frozen=True)
class Scored:
    """A batch of photos: why each could not be read, or None, and the graph's outputs for those that could."""

    paths: list[str | None]
    failures: list[Failure | None]
    outputs: Outputs | None


class Detector:
    """Use `Detector.load`. One detector can be shared by threads, and on a CPU by forked processes."""

    def __init__(
        self, bundle: Bundle, pool: DecodePool, rule: DecisionRule, start: Callable[[Loader], ServingPool]
    ) -> None:
        self.bundle, self.pool, self.rule = bundle, pool, rule
        self.loader = Loader(bundle.manifest.preprocessing, pool)
        self._start, self._starting = start, threading.Lock()
        self._serving: ServingPool | None = start(self.loader)
        self._restarts = all(not engine.gpu and engine.name != "pytorch" for engine in self.engines)
        _loaded.add(self)

    @classmethod
    def load(
        cls,
        bundle: PathLike,
        *,
        device: str = "auto",
        engine: str = "auto",
        batch_size: int | None = None,
        workers: int | None = None,
        threads: int | None = None,
        throughput: bool = False,
        trust_engine: bool = False,
        top: int = 1,
        review: float = 0.0,
    ) -> Self:
        """Check the bundle, start an engine on each device, and check those against the bundle's probe.

        `throughput` sets the engine and the loader up for many photos, where the default answers a single one soonest.
        """
        options = EngineOptions(batch_size, throughput, threads, trust_engine)
        while True:
            opened = Bundle.open(bundle)
            rule, pool = DecisionRule(opened.manifest, top, review), DecodePool(workers)
            pool.start(pool.size if throughput else 1)
            with suppress(_ReplacedError):
                return cls(opened, pool, rule, partial(_start_engines, opened, device, engine, options))

    @property
    def engines(self) -> list[Engine]:
        return self._engine_pool.engines

    @property
    def _engine_pool(self) -> ServingPool:
        """In a forked process the engines are started again, when they are first needed."""
        with self._starting:
            if self._serving is None:
                check(
                    self._restarts,
                    "this detector was loaded before the process forked, which CUDA and PyTorch do not survive. "
                    "Call Detector.load in each worker process instead.",
                )
                self._serving = self._start(self.loader)
            return self._serving

    @property
    def classes(self) -> tuple[str, ...]:
        return self.bundle.manifest.classes

    @property
    def threshold(self) -> float:
        return self.bundle.manifest.calibration.threshold

    def describe(self) -> dict[str, str]:
        """The engine, device and precision really used."""
        first = self.engines[0]
        return {"engine": first.name, "device": ", ".join(e.device for e in self.engines), "precision": first.precision}

    def predict(self, photos: "Source | Iterable[Source]") -> list[Result]:
        """A result for each photo: a path, encoded bytes, an open file, a PIL image, an array or a torch tensor.

        A photo that can't be read gets the verdict "error"; nothing is raised.
        """
        return list(self.stream(photos))

    def stream(self, photos: "Source | Iterable[Source]") -> Iterator[Result]:
        """As `predict`, lazily, in memory that does not grow with the number of photos."""
        for scored in self.score(photos):
            yield from self.results(scored)

    def score(self, photos: "Source | Iterable[Source]", settled: bool = False) -> Iterator[Scored]:
        """The graph's own outputs, a batch at a time.

        An iterator's photos are copied as they come, unless the caller knows that they are `settled` and won't change.
        """
        many, engines = as_many(photos), self._engine_pool
        paths: deque[str | None] = deque()

        def named() -> Iterator[Source]:
            for source in many:
                paths.append(path_of(source))
                yield source

        sources = named() if settled or isinstance(many, list | tuple) else captured(named())
        decoded = ((paths.popleft(), pixels) for pixels in self.loader.map(sources, engines.batch_size))
        return threaded_map(self._score, batched(decoded, engines.batch_size), engines.count, engines.count + 1)

    def results(self, scored: Scored) -> list[Result]:
        rows = list(zip(scored.paths, scored.failures, strict=True))
        judged = iter(
            self.rule([path for path, failure in rows if not failure], scored.outputs) if scored.outputs else ()
        )
        return [Result(path, "error", error=failure.cause) if failure else next(judged) for path, failure in rows]

    def warm_up(self) -> None:
        """Compile and allocate now, so that no later batch waits. For servers and benchmarks."""
        self.pool.start(self.pool.size)
        self._engine_pool.warm_up()

    def close(self) -> None:
        """Stop the decode workers. Dropping the detector does too."""
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _score(self, batch: list[tuple[str | None, Any]]) -> Scored:
        pixels = [item for _, item in batch if not isinstance(item, Failure)]
        failures = [item if isinstance(item, Failure) else None for _, item in batch]
        return Scored([path for path, _ in batch], failures, self._engine_pool.run(pixels) if pixels else None)


class _ReplacedError(FoborError):
    """Another command replaced the bundle after it was checked."""


def _start_engines(bundle: Bundle, device: str, engine: str, options: EngineOptions, loader: Loader) -> ServingPool:
    """Engines read the bundle's files themselves, so those must still be the ones that its manifest describes."""
    try:
        return ServingPool(bundle, device, engine, options, loader)
    finally:
        if BUNDLES.listed(bundle.folder) != bundle.files:
            raise _ReplacedError(f"the bundle {bundle.folder} has been replaced or removed. Load it again.")


_loaded: "weakref.WeakSet[Detector]" = weakref.WeakSet()


def _abandon_engines() -> None:
    """A fork copies the engines without their threads. Using one would hang, and so would freeing it, even at exit."""
    for detector in _loaded:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((detector._serving, detector.loader)))
        detector._serving, detector._starting = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_engines)
