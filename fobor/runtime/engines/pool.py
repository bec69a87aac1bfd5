"""The engines of one graph, shared among the threads that have batches for them."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np

from fobor.bundle.bundle import SERVED, Bundle
from fobor.errors import FoborError, check
from fobor.runtime.engines import Candidates
from fobor.runtime.engines.base import Engine, EngineOptions, Graph, Outputs
from fobor.runtime.loader import Loader
from fobor.runtime.pixels import DevicePhoto, Pixels, device_of, on_host
from fobor.runtime.self_test import SelfTest, disagreement
from fobor.system.machine import cause_of
from fobor.system.progress import log
from fobor.system.streams import threaded_map


class EnginePool:
    """Gives each batch to an engine that is free, or if the batch lies on a GPU, to that GPU's engine.

    `count` is how many batches the engines can run at once.
    """

    def __init__(self, engines: list[Engine]) -> None:
        self._freed = threading.Condition()
        self._use(engines)

    def _use(self, engines: list[Engine]) -> None:
        with self._freed:
            self.engines = engines
            self.count = sum(engine.workers for engine in engines)
            self.batch_size = max(engine.batch_size for engine in engines)
            # An engine is listed once for each batch that it could start now.
            self._free = [engine for turn in range(self.count) for engine in engines if turn < engine.workers]

    def run(self, photos: Sequence[Pixels]) -> Outputs:
        with self._freed:
            while not (engine := self._take(device_of(photos))):
                self._freed.wait()
        try:
            return engine.run(photos)
        finally:
            with self._freed:
                if engine in self.engines:
                    self._free.append(engine)
                self._freed.notify_all()

    def _take(self, device: int | None) -> Engine | None:
        check(bool(self.engines), "the engine has been stopped.")
        suited = [engine for engine in self.engines if engine.gpu and engine.gpu.index == device] or self.engines
        if engine := next((free for free in reversed(self._free) if free in suited), None):
            self._free.remove(engine)
        return engine

    def warm_up(self) -> None:
        for engine in self.engines:
            engine.warm_up()

    def map(self, photos: Iterable[np.ndarray]) -> Iterator[Outputs]:
        """The outputs of each batch, in order."""
        return threaded_map(self.run, batched(photos, self.batch_size, strict=False), self.count, self.count + 1)


class ServingPool(EnginePool):
    """The engines that serve a bundle, once they have passed its self-test, with `loader` set up to feed them.

    An engine that fails is started again. If it fails twice on one batch, `auto` moves on to the next engine, and when
    none is left, the next batch begins again with the first. `failure` says why no engine is running, if none is.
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
        self._graph, self._self_test = Graph.of(bundle, outputs), SelfTest(bundle)
        self._device, self._engine, self._options, self._loader = device, engine, options, loader
        self._starting = threading.Lock()
        self._generation, self.failure = 0, ""
        self._candidates = Candidates(self._graph, device, engine)
        super().__init__(self._open(self._candidates, options))
        target = "gpu" if self.engines[0].gpu else "cpu"
        if bundle.manifest.target != target:
            log.info(
                "This bundle was made for a %s. One exported with --target %s is faster here.",
                bundle.manifest.target,
                target,
            )

    def run(self, photos: Sequence[Pixels]) -> Outputs:
        # The photos may lie on a GPU whose decoder has stopped since.
        return self._recovering(lambda: EnginePool.run(self, photos if self._loader.decoder else on_host(photos)))

    def warm_up(self) -> None:
        self._recovering(super().warm_up)

    def _open(self, candidates: Candidates, options: EngineOptions) -> list[Engine]:
        engines = candidates.open_next(options, self._self_test.verify)
        if self._options.throughput:
            gpus = [engine.gpu for engine in engines if engine.gpu]
            self._loader.use_gpus(gpus, partial(self._verify_feeding, EnginePool(engines)))
        devices = ", ".join(engine.device for engine in engines)
        self.description = {"engine": engines[0].name, "device": devices, "precision": engines[0].precision}
        self.failure = ""
        return engines

    def _verify_feeding(self, pool: EnginePool, photos: list[DevicePhoto], pixels: np.ndarray) -> None:
        """An engine must give the same for photos that lie on its GPU as for copies on the host."""
        if fault := disagreement(pool.run(photos), pool.run(list(pixels)), self._self_test.tolerance):
            raise FoborError(f"when {pool.engines[0].name} is given photos on the GPU, {fault}.")

    def _recovering[T](self, work: Callable[[], T]) -> T:
        failed_on = None
        while True:
            with self._starting:
                if not self.engines:
                    self._candidates = Candidates(self._graph, self._device, self._engine)
                    self._use(self._open(self._candidates, self._options))
                generation, description = self._generation, self.description
            try:
                return work()
            except Exception as error:  # native libraries raise every kind of error
                cause = cause_of(error)  # as text, since a traceback would keep the failed engine alive
            with self._starting:
                if generation == self._generation:  # of the threads that see one failure, the first deals with it
                    self._replace(cause, for_good=failed_on == description)
            failed_on = description

    def _replace(self, cause: str, for_good: bool) -> None:
        name, device = self.engines[0].name, self._device if self.engines[0].gpu else "cpu"
        with self._freed:
            self.engines, self._free = [], []
        self._generation, self.failure, self._loader.decoder = self._generation + 1, cause, None
        gc.collect()  # the new engines need the memory of the old
        if not for_good:
            with suppress(FoborError):
                self._use(self._open(Candidates(self._graph, device, name), self._options))
                log.warning("%s failed, and has been started again: %s.", name, cause)
                return
        self._candidates.give_up(FoborError(cause))
        # The run keeps the threads that it has, which may be too few for an engine that takes one batch a core.
        self._use(self._open(self._candidates, replace(self._options, throughput=False)))
