"""The TensorRT engine's row in the table. Its work is in files that need CUDA's bindings, imported when it opens."""

from collections.abc import Sequence
from importlib.util import find_spec

from fobor.runtime.engines.base import Engine, EngineOptions, Graph, Outputs
from fobor.runtime.engines.tensorrt import build
from fobor.runtime.pixels import Pixels
from fobor.system.machine import Gpu


class TensorRtEngine(Engine):
    name = "tensorrt"
    devices = ("cuda",)

    @classmethod
    def why_unavailable(cls, device: str) -> str | None:
        if not (names := build.installed()):
            return build.NOT_INSTALLED
        if not (find_spec("cuda") and find_spec("cuda.bindings")):
            return "it needs: pip install cuda-bindings"
        return build.why_driver_is_too_old(names[0])

    @classmethod
    def why_refused(cls, graph: Graph) -> str | None:
        if graph.encoder.get("quantised") and graph.encoder.get("target") == "cpu":
            return (
                "this bundle's int8 is unsigned, for a CPU, and TensorRT would read it as signed. "
                "Export with --target gpu to use TensorRT"
            )
        return None

    def __init__(self, graph: Graph, gpu: Gpu | None, options: EngineOptions) -> None:
        from fobor.runtime.engines.tensorrt.execution import WORKERS, Execution
        from fobor.runtime.engines.tensorrt.loading import StageLoader
        from fobor.runtime.gpu.cuda import Context

        assert gpu
        super().__init__(graph, gpu, options)
        trt, cuda = build.import_tensorrt(gpu), Context(gpu.index)
        with cuda:
            loader = StageLoader(trt, gpu, cuda, options)
            stages = loader.chain(graph, self.batch_size)
            self.batch_size = min(self.batch_size, *(stage.largest_batch for stage in stages))
            self._execution = Execution(cuda, stages, self.batch_size)
        self._loader, self.version, self.workers = loader, loader.version, WORKERS

    def execute(self, photos: Sequence[Pixels]) -> Outputs:
        return self._execution.run(photos)
