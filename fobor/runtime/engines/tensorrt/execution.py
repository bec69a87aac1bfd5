"""Running a chain of TensorRT engines, each of which takes the outputs of the one before."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fobor.bundle.bundle import INPUT
from fobor.errors import check
from fobor.runtime.engines.base import Outputs
from fobor.runtime.engines.tensorrt.build import is_rtx
from fobor.runtime.engines.tensorrt.messages import messages
from fobor.runtime.gpu.cuda import Context, Memory, Stream
from fobor.runtime.pixels import Pixels
from fobor.system.files import replacing


class Stage:
    """One loaded engine. `inputs` and `outputs` give the shape of one photo's part of each tensor.

    `kernels` is the file in which TensorRT-RTX keeps what it compiles for this engine on this GPU.
    """

    def __init__(self, trt: Any, engine: Any, kernels: Path) -> None:
        self._trt, self._engine, self._kernels = trt, engine, kernels
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        shapes = {name: tuple(engine.get_tensor_shape(name))[1:] for name in names}
        check(all(min(shape, default=1) >= 0 for shape in shapes.values()), "TensorRT can't tell a tensor's shape.")
        self.inputs = {name: shapes[name] for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT}
        self.outputs = {name: shapes[name] for name in names if name not in self.inputs}
        self.dtypes = {name: np.dtype(trt.nptype(engine.get_tensor_dtype(name))) for name in names}
        self.largest_batch: int = engine.get_tensor_profile_shape(next(iter(self.inputs)), 0)[2][0]
        self._keep_alive: list[Any] = []

    def new_context(self, tensors: dict[str, Memory]) -> Any:
        """An execution context, with scratch memory of its own, that reads and writes these tensors."""
        context = self._compiled_context() if is_rtx(self._trt) else self._engine.create_execution_context()
        if context is None:
            raise messages.failure("make an execution context")
        if not all(context.set_tensor_address(name, tensors[name].address) for name in self.dtypes):
            raise messages.failure("bind its tensors")
        return context

    def _compiled_context(self) -> Any:
        """TensorRT-RTX compiles its kernels when it makes a context, unless they are in its runtime cache."""
        config = self._engine.create_runtime_config()
        self._keep_alive += [compiled := config.create_runtime_cache(), config]
        # A cache that is damaged, or from another driver or GPU, is refused and leaves this one empty.
        is_cached = self._kernels.exists() and compiled.deserialize(self._kernels.read_bytes())
        config.set_runtime_cache(compiled)
        context = self._engine.create_execution_context(config)
        if not is_cached and (data := compiled.serialize()) is not None:
            with suppress(OSError), replacing(self._kernels) as file:  # without it, the next start is only slower
                file.write(memoryview(data))
        return context


class Worker:
    """All that one batch needs: a stream, device memory for every tensor, and a context for each engine."""

    def __init__(self, cuda: Context, stages: Sequence[Stage], batch: int) -> None:
        self._cuda, self._stages, self._stream = cuda, stages, Stream(cuda)
        sizes = {
            name: math.prod(shape) * stage.dtypes[name].itemsize
            for stage in stages
            for name, shape in (stage.inputs | stage.outputs).items()
        }
        self._tensors = {name: Memory(cuda, batch * size) for name, size in sizes.items()}
        self._contexts = [stage.new_context(self._tensors) for stage in stages]

    def run(self, photos: Sequence[Pixels]) -> Outputs:
        rows, stream, first, last = len(photos), self._stream, self._stages[0], self._stages[-1]
        with self._cuda:
            stream.gather(photos, first.inputs[INPUT][0], self._tensors[INPUT].address)
            for stage, context in zip(self._stages, self._contexts, strict=True):
                shaped = all(context.set_input_shape(name, (rows, *shape)) for name, shape in stage.inputs.items())
                if not (shaped and context.execute_async_v3(int(stream.handle))):
                    error = messages.failure("run a batch")
                    stream.wait()  # work that is already queued still reads the photos
                    raise error
            return {
                name: stream.download(self._tensors[name].address, (rows, *shape), last.dtypes[name])
                for name, shape in last.outputs.items()
            }
