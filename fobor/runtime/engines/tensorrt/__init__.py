"""The TensorRT engine's row in the table. Its work is in files that need CUDA's bindings, imported when it opens."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fobor.runtime.borrowing import Lender
from fobor.runtime.engines.base import Engine, EngineOptions, Graph, Outputs
from fobor.runtime.engines.tensorrt import build
from fobor.runtime.pixels import Pixels
from fobor.system.machine import Gpu, OutOfMemoryError

if TYPE_CHECKING:
    from fobor.runtime.engines.tensorrt.execution import Worker
    from fobor.runtime.gpu.cuda import Context


class TensorRtEngine(Engine):
    name = "tensorrt"
    devices = ("cuda",)

    @classmethod
    def why_unavailable(cls, device: str) -> str | None:
        if reason := build.why_unusable():
            return reason
        return None if find_spec("cuda") and find_spec("cuda.bindings") else "it needs: pip install cuda-bindings"

    @classmethod
    def why_refused(cls, graph: Graph) -> str | None:
        if graph.encoder.get("quantised") and graph.encoder.get("target") == "cpu":
            return (
                "this bundle's int8 is unsigned, for a CPU, and TensorRT would read it as signed. "
                "Export with --target gpu to use TensorRT"
            )
        return None

    def __init__(self, graph: Graph, gpu: Gpu | None, options: EngineOptions) -> None:
        from fobor.runtime.engines.tensorrt.loading import StageLoader
        from fobor.runtime.gpu.cuda import Context

        assert gpu
        super().__init__(graph, gpu, options)
        trt, cuda, has_failed = build.import_tensorrt(gpu), Context(gpu.index), False
        with cuda:
            self._loader = StageLoader(trt, gpu, options)
            while True:
                try:
                    # Scratch memory goes by the largest batch that an engine takes, so only a smaller one needs less.
                    self._workers = self._start(cuda, use_shipped=not has_failed)
                    break
                except OutOfMemoryError:
                    has_failed = True
                self._halve(self.batch_size)
        self.version = self._loader.version

    def _start(self, cuda: Context, use_shipped: bool) -> Lender[Worker]:
        from fobor.runtime.engines.tensorrt.execution import Worker

        stages = self._loader.chain(self.graph, self.batch_size, use_shipped)
        self.batch_size = min(self.batch_size, *(stage.largest_batch for stage in stages))
        return Lender(Worker(cuda, stages, self.batch_size) for _ in range(self.workers))

    def execute(self, photos: Sequence[Pixels]) -> Outputs:
        with self._workers.borrow() as worker:
            return worker.run(photos)
