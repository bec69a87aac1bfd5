"""A bundle's engines and loader, kept right when the process forks or the bundle is replaced."""

import ctypes
import os
import threading
import weakref
from typing import NamedTuple

from fobor.bundle.bundle import BUNDLES, SERVED, Bundle
from fobor.errors import FoborError, check
from fobor.inputs.photos.pool import DecodePool
from fobor.runtime.batcher import Batcher
from fobor.runtime.engines.base import EngineOptions
from fobor.runtime.engines.pool import ServingPool
from fobor.runtime.loader import Loader


class EngineChoice(NamedTuple):
    device: str
    engine: str
    options: EngineOptions
    outputs: tuple[str, ...] = SERVED


class ReplacedError(FoborError):
    """Another command replaced the bundle after it was checked."""


class Runner:
    def __init__(self, bundle: Bundle, pool: DecodePool, choice: EngineChoice) -> None:
        self.bundle, self.loader, self._choice = bundle, Loader(bundle.manifest.preprocessing, pool), choice
        self._starting = threading.Lock()
        self._batcher: Batcher | None = self._start()
        self._restarts = all(not engine.gpu and engine.name != "pytorch" for engine in self.engines.engines)
        _running.add(self)

    def computes_as(self, other: Bundle) -> bool:
        """Whether these engines can serve `other`, as they can after a change of threshold."""
        own = self.bundle
        return (own.graph_id, own.manifest.preprocessing) == (other.graph_id, other.manifest.preprocessing)

    @property
    def is_abandoned(self) -> bool:
        return self._batcher is None and self._restarts

    @property
    def engines(self) -> ServingPool:
        return self.batcher.engines

    @property
    def batcher(self) -> Batcher:
        """In a forked process it and its engines are started again, when they are first needed."""
        with self._starting:
            if self._batcher is None:
                check(
                    self._restarts,
                    "this detector was loaded before the process forked, which CUDA and PyTorch do not survive. "
                    "Call Detector.load in each worker process instead.",
                )
                self._batcher = self._start()
            return self._batcher

    def abandon(self) -> None:
        """A fork copies the engines without their threads. Using one would hang, and so would freeing it at exit."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._batcher, self.loader)))
        self._batcher, self._starting = None, threading.Lock()

    def _start(self) -> Batcher:
        """Engines read the bundle's files themselves, so those must still be the ones that its manifest describes."""
        try:
            device, engine, options, outputs = self._choice
            return Batcher(self.loader, ServingPool(self.bundle, device, engine, options, self.loader, outputs))
        finally:
            if BUNDLES.listed(self.bundle.folder) != self.bundle.files:
                raise ReplacedError(f"the bundle {self.bundle.folder} has been replaced or removed. Load it again.")


_running: weakref.WeakSet[Runner] = weakref.WeakSet()


def _abandon_all() -> None:
    for runner in _running:
        runner.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
