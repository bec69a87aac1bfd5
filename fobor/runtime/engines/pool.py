"""The engines of one graph, shared among the threads that have batches for them."""

from collections.abc import Iterable, Iterator
from queue import LifoQueue

import numpy as np

from fobor.runtime.engines.base import Engine, Outputs
from fobor.runtime.streams import batched, threaded_map


class EnginePool:
    """All the lanes of some engines. A batch goes to whichever is free, which shares a run among GPUs."""

    def __init__(self, engines: list[Engine]) -> None:
        self.count = sum(engine.lanes for engine in engines)
        self.batch_size = max(engine.batch_size for engine in engines)
        self._free: LifoQueue[Engine] = LifoQueue()
        for lane in range(max(engine.lanes for engine in engines)):
            for engine in engines:
                if lane < engine.lanes:
                    self._free.put(engine)

    def run(self, photos: list[np.ndarray]) -> Outputs:
        engine = self._free.get()
        try:
            return engine.run(photos)
        finally:
            self._free.put(engine)

    def map(self, photos: Iterable[np.ndarray]) -> Iterator[Outputs]:
        """The outputs of each batch, in order."""
        return threaded_map(self.run, batched(photos, self.batch_size), self.count, self.count + 1)
