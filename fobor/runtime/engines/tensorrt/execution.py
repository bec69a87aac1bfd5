"""Running a chain of TensorRT engines: two workers of pinned buffers around one stream of compute."""

import math
import threading
from collections.abc import Sequence
from queue import LifoQueue
from typing import Any

from fobor.bundle.bundle import INPUT
from fobor.runtime.engines.base import Outputs
from fobor.runtime.engines.tensorrt.messages import messages
from fobor.runtime.engines.tensorrt.stage import Stage
from fobor.runtime.gpu.cuda import Buffer, Context, Memory, Stream
from fobor.runtime.pixels import Pixels

WORKERS = 2
# Up to this batch size, launching the kernels costs more than running them, so they are replayed as a CUDA graph.
LARGEST_GRAPHED = 8


def bytes_needed(stage: Stage, batch: int) -> int:
    """The most device memory that running an engine takes, beyond its weights."""
    tensors = (*stage.inputs.values(), *stage.outputs.values())
    return stage.scratch_bytes + WORKERS * batch * sum(math.prod(row.shape) * row.dtype.itemsize for row in tensors)


class _Worker:
    """Buffers for one batch, and execution contexts for each batch size that gets a CUDA graph.

    A graph is valid only while its contexts keep the shapes and addresses that it was captured with.
    """

    def __init__(self, cuda: Context, stages: Sequence[Stage], batch: int) -> None:
        self.stream = Stream(cuda)
        ends = stages[0].inputs | stages[-1].outputs
        self.buffers = {name: Buffer(cuda, (batch, *row.shape), row.dtype) for name, row in ends.items()}
        self.contexts: dict[int, list[Any]] = {}
        self.graphs: dict[int, Any] = {}


class Execution:
    """Each engine's outputs are the next one's inputs of the same name, and never leave the device.

    Only one worker computes at a time, while the other copies. So all share those tensors and one scratch memory.
    """

    def __init__(self, cuda: Context, stages: Sequence[Stage], batch: int) -> None:
        self.cuda, self.stages = cuda, stages
        self._computing = threading.Lock()
        self._scratch = Memory(cuda, max(stage.scratch_bytes for stage in stages))
        self._between = {
            name: Memory(cuda, batch * math.prod(row.shape) * row.dtype.itemsize)
            for stage in stages[:-1]
            for name, row in stage.outputs.items()
        }
        self._workers: LifoQueue[_Worker] = LifoQueue()
        for _ in range(WORKERS):
            self._workers.put(_Worker(cuda, stages, batch))

    def run(self, photos: Sequence[Pixels]) -> Outputs:
        worker, rows, outputs = self._workers.get(), len(photos), self.stages[-1].outputs
        try:
            with self.cuda:
                worker.stream.gather(photos, worker.buffers[INPUT])
                with self._computing:
                    try:
                        self._compute(worker, rows)
                    finally:  # an engine that started before a later one failed is still using the scratch memory
                        worker.stream.wait()
                for name in outputs:
                    worker.stream.download(worker.buffers[name], rows)
                worker.stream.wait()
            return {name: worker.buffers[name].host[:rows].copy() for name in outputs}
        finally:
            self._workers.put(worker)

    def _compute(self, worker: _Worker, rows: int) -> None:
        if worker.graphs.get(rows) is not None:
            worker.stream.replay(worker.graphs[rows])
            return
        messages.clear()
        graphed = rows <= LARGEST_GRAPHED and not self.stages[0].captures_itself
        contexts = self._contexts(worker, rows if graphed else 0)
        for stage, context in zip(self.stages, contexts, strict=True):
            if not all(context.set_input_shape(name, (rows, *row.shape)) for name, row in stage.inputs.items()):
                raise messages.failure(f"take a batch of {rows}")

        def enqueue() -> bool:
            return all(context.execute_async_v3(int(worker.stream.handle)) for context in contexts)

        if not enqueue():
            raise messages.failure("run a batch")
        if graphed and rows not in worker.graphs:
            worker.stream.wait()  # the first run after a change of shape does work that must not be captured
            worker.graphs[rows] = worker.stream.record(enqueue)

    def _contexts(self, worker: _Worker, key: int) -> list[Any]:
        if key not in worker.contexts:
            memories = self._between | {name: buffer.device for name, buffer in worker.buffers.items()}
            worker.contexts[key] = [stage.new_context(self._scratch, memories) for stage in self.stages]
        return worker.contexts[key]
