"""The engines of one graph, shared among the threads that have batches for them."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from fobor.bundle.bundle import SERVED, Bundle
from fobor.errors import FoborError
from fobor.runtime.engines import Candidates
from fobor.runtime.engines.base import Engine, EngineOptions, Graph, Outputs
from fobor.runtime.loader import Loader
from fobor.runtime.pixels import DevicePhoto, Pixels, device_of, on_host
from fobor.runtime.probe import Probe, disagreement
from fobor.system.machine import cause_of
from fobor.system.progress import log
from fobor.system.streams import batched, threaded_map

T = TypeVar("T")


class EnginePool:
    """All the lanes of some engines. A batch goes to whichever is free, or if it lies on a GPU, to that GPU's."""

    def __init__(self, engines: list[Engine]) -> None:
        self.engines = engines
        self.count = sum(engine.lanes for engine in engines)
        self.batch_size = max(engine.batch_size for engine in engines)
        self._free = [engine for lane in range(self.count) for engine in engines if lane < engine.lanes]
        self._freed = threading.Condition()

    def run(self, photos: Sequence[Pixels]) -> Outputs:
        device = device_of(photos)
        suited = [engine for engine in self.engines if engine.gpu and engine.gpu.index == device] or self.engines
        with self._freed:
            while not (engine := next((free for free in reversed(self._free) if free in suited), None)):
                self._freed.wait()
            self._free.remove(engine)
        try:
            return engine.run(photos)
        finally:
            with self._freed:
                self._free.append(engine)
                self._freed.notify_all()

    def warm_up(self) -> None:
        for engine in self.engines:
            engine.warm_up()

    def map(self, photos: Iterable[np.ndarray]) -> Iterator[Outputs]:
        """The outputs of each batch, in order."""
        return threaded_map(self.run, batched(photos, self.batch_size), self.count, self.count + 1)


class ServingPool:
    """The engines that serve a bundle, once they have passed its probe, with `loader` set up to feed them.

    If an engine that `auto` chose fails later, the next takes over and runs the batch again. So `engines`, `count`
    and `batch_size` can change.
    """

    def __init__(
        self,
        bundle: Bundle,
        device: str,
        engine: str,
        options: EngineOptions,
        loader: Loader,
        outputs: tuple[str, ...] = SERVED,
    ) -> None:
        self._candidates, self._probe = Candidates(Graph.of(bundle, outputs), device, engine), Probe(bundle)
        self._options, self._loader = options, loader
        self._changing = threading.Lock()
        self._generation, self._failure = 0, ""
        self._pool: EnginePool | None = self._open(options)
        target = "gpu" if self.engines[0].gpu else "cpu"
        if bundle.manifest.target != target:
            log.info(
                "This bundle was made for a %s. One exported with --target %s is faster here.",
                bundle.manifest.target,
                target,
            )

    @property
    def engines(self) -> list[Engine]:
        return self._current()[1].engines

    @property
    def count(self) -> int:
        return self._current()[1].count

    @property
    def batch_size(self) -> int:
        return self._current()[1].batch_size

    def run(self, photos: Sequence[Pixels]) -> Outputs:
        return self._with_fallback(EnginePool.run, photos)

    def warm_up(self) -> None:
        self._with_fallback(lambda pool, _: pool.warm_up(), [])

    def _open(self, options: EngineOptions) -> EnginePool:
        pool = EnginePool(self._candidates.open_next(options, self._probe.verify))
        if self._options.throughput:
            gpus = [engine.gpu for engine in pool.engines if engine.gpu]
            self._loader.use_gpus(gpus, partial(self._verify_feeding, pool))
        return pool

    def _verify_feeding(self, pool: EnginePool, photos: list[DevicePhoto], pixels: np.ndarray) -> None:
        """An engine must give the same for photos that lie on its GPU as for copies on the host."""
        if fault := disagreement(pool.run(photos), pool.run(list(pixels)), self._probe.tolerance):
            raise FoborError(f"when {pool.engines[0].name} is given photos on the GPU, {fault}.")

    def _current(self) -> tuple[int, EnginePool]:
        with self._changing:
            if self._pool is None:
                raise FoborError(self._failure)
            return self._generation, self._pool

    def _with_fallback(self, work: Callable[[EnginePool, Sequence[Pixels]], T], photos: Sequence[Pixels]) -> T:
        while True:
            generation, pool = self._current()
            if not self._loader.decoder:  # it has stopped since these were decoded, or this engine is not on a GPU
                photos = on_host(photos)
            try:
                return work(pool, photos)
            except Exception as error:  # native libraries raise every kind of error
                if not self._candidates.auto:
                    self._candidates.give_up(error)
                failure = FoborError(cause_of(error))  # which has no traceback to keep the failed engine alive
            del pool
            self._replace(generation, failure)

    def _replace(self, generation: int, failure: FoborError) -> None:
        """Several threads may see one engine fail, and the first of them replaces it."""
        with self._changing:
            if generation != self._generation:
                return
            self._candidates.give_up(failure)
            self._generation, self._pool, self._failure = generation + 1, None, str(failure)
            self._loader.decoder = None
            gc.collect()
            try:
                # The run keeps the threads that it has, which may be too few to fill an engine's one-core lanes.
                self._pool = self._open(replace(self._options, throughput=False))
            except FoborError as error:
                self._failure = str(error)
