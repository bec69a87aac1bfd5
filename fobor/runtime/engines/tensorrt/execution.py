"""Running a TensorRT engine: two lanes of pinned buffers around one stream of compute."""

import threading
from collections.abc import Sequence
from queue import LifoQueue
from typing import Any

import numpy as np

from fobor.runtime.bundle import INPUT
from fobor.runtime.engines.base import Outputs
from fobor.runtime.engines.tensorrt.build import failure, is_rtx
from fobor.runtime.engines.tensorrt.cuda import Buffer, Context, Memory, Stream

LANES = 2
# Up to this batch size, launching the kernels costs more than running them, so they are replayed as a CUDA graph.
LARGEST_GRAPHED = 8


class _Lane:
    """Buffers for one batch, and an execution context for each batch size that gets a CUDA graph.

    A graph is valid only while its context keeps the shapes and addresses that it was captured with.
    """

    def __init__(self, cuda: Context, engine: Any, outputs: Sequence[str], batch: int) -> None:
        self.stream = Stream(cuda)
        self.buffers = {
            name: Buffer(
                cuda, (batch, *tuple(engine.get_tensor_shape(name))[1:]), np.uint8 if name == INPUT else np.float32
            )
            for name in (INPUT, *outputs)
        }
        self.contexts: dict[int, Any] = {}
        self.graphs: dict[int, Any] = {}


class Execution:
    """Only one lane computes at a time, so all share one scratch memory, while the other copies."""

    def __init__(self, trt: Any, engine: Any, cuda: Context, outputs: Sequence[str], batch: int) -> None:
        self.trt, self.engine, self.cuda, self.outputs, self.batch = trt, engine, cuda, outputs, batch
        self._computing = threading.Lock()
        self._configs: list[Any] = []  # kept alive for their contexts
        sizing = self._new_context()
        sizing.set_input_shape(INPUT, self._shape(batch))
        self._scratch = Memory(cuda, sizing.update_device_memory_size_for_shapes())
        self._lanes: LifoQueue[_Lane] = LifoQueue()
        for _ in range(LANES):
            self._lanes.put(_Lane(cuda, engine, outputs, batch))

    def run(self, photos: Sequence[np.ndarray]) -> Outputs:
        self.cuda.enter()
        lane, rows = self._lanes.get(), len(photos)
        try:
            np.stack(photos, out=lane.buffers[INPUT].host[:rows])
            lane.stream.upload(lane.buffers[INPUT], rows)
            with self._computing:
                self._compute(lane, rows)
                lane.stream.wait()
            for name in self.outputs:
                lane.stream.download(lane.buffers[name], rows)
            lane.stream.wait()
            return {name: lane.buffers[name].host[:rows].copy() for name in self.outputs}
        finally:
            self._lanes.put(lane)

    def _compute(self, lane: _Lane, rows: int) -> None:
        if lane.graphs.get(rows) is not None:
            lane.stream.replay(lane.graphs[rows])
            return
        graphed = rows <= LARGEST_GRAPHED and not is_rtx(self.trt)  # TensorRT-RTX captures its own
        context = self._context(lane, rows if graphed else 0)
        if not (
            context.set_input_shape(INPUT, self._shape(rows)) and context.execute_async_v3(int(lane.stream.handle))
        ):
            raise failure(self.trt, "run a batch")
        if graphed and rows not in lane.graphs:
            lane.stream.wait()  # the first run after a change of shape does work that must not be captured
            lane.graphs[rows] = lane.stream.record(lambda: context.execute_async_v3(int(lane.stream.handle)))

    def _context(self, lane: _Lane, key: int) -> Any:
        if key not in lane.contexts:
            context = self._new_context()
            context.set_device_memory(self._scratch.address, self._scratch.size)
            for name, buffer in lane.buffers.items():
                context.set_tensor_address(name, buffer.device.address)
            lane.contexts[key] = context
        return lane.contexts[key]

    def _new_context(self) -> Any:
        choice = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if is_rtx(self.trt):
            config = self.engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(choice)
            config.cuda_graph_strategy = self.trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            self._configs.append(choice := config)
        if (context := self.engine.create_execution_context(choice)) is None:
            raise failure(self.trt, "make an execution context")
        return context

    def _shape(self, rows: int) -> tuple[int, ...]:
        return (rows, *tuple(self.engine.get_tensor_shape(INPUT))[1:])
