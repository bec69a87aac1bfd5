"""One loaded TensorRT engine: its tensors, its execution contexts, and TensorRT-RTX's cache of its kernels."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fobor.bundle.storage import replacing
from fobor.errors import check
from fobor.runtime.engines.tensorrt.build import is_rtx
from fobor.runtime.engines.tensorrt.messages import messages
from fobor.runtime.gpu.cuda import Context, Memory


class Row(NamedTuple):
    """One photo's part of a tensor."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Stage:
    """`kernels` is the file in which TensorRT-RTX keeps what it compiles for this engine on this GPU."""

    def __init__(self, trt: Any, engine: Any, cuda: Context, kernels: Path) -> None:
        self._engine = engine
        self.inputs: dict[str, Row] = {}
        self.outputs: dict[str, Row] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape = tuple(engine.get_tensor_shape(name))[1:]
            check(min(shape, default=1) >= 0, f"TensorRT can't tell the shape of {name} before it runs.")
            side = self.inputs if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT else self.outputs
            side[name] = Row(shape, np.dtype(trt.nptype(engine.get_tensor_dtype(name))))
        self.largest_batch: int = engine.get_tensor_profile_shape(next(iter(self.inputs)), 0)[2][0]
        # `set_device_memory` asks for this much whatever the batch size.
        self.scratch_bytes: int = engine.device_memory_size_v2
        self.captures_itself = is_rtx(trt)
        self._setup = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._unsaved: partial[None] | None = None
        if is_rtx(trt):
            self._setup = self._runtime_config(trt, cuda, kernels)

    def new_context(self, scratch: Memory, tensors: Mapping[str, Memory]) -> Any:
        if (context := self._engine.create_execution_context(self._setup)) is None:
            raise messages.failure("make an execution context")
        if self._unsaved:  # most kernels are compiled with the first context, and the process may not end tidily
            self._unsaved()
            self._unsaved = None
        context.set_device_memory(scratch.address, scratch.size)
        if not all(context.set_tensor_address(name, tensors[name].address) for name in self.inputs | self.outputs):
            raise messages.failure("bind its tensors")
        return context

    def _runtime_config(self, trt: Any, cuda: Context, kernels: Path) -> Any:
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        compiled = config.create_runtime_cache()
        # A cache that is damaged, or from another driver or GPU, is refused and leaves this one empty.
        if not (kernels.exists() and compiled.deserialize(kernels.read_bytes())):
            self._unsaved = partial(_save, kernels, compiled)
        if not config.set_runtime_cache(compiled):
            raise messages.failure("use a runtime cache")
        # Kernels for each batch size that is met are compiled later, so the cache is saved again at the end.
        cuda.owned(self, compiled, partial(_save, kernels), at_exit=True)
        return config


def _save(path: Path, compiled: Any) -> None:
    if (data := compiled.serialize()) is not None:
        with suppress(OSError), replacing(path) as file:  # without the cache, the next start is only slower
            file.write(memoryview(data))
