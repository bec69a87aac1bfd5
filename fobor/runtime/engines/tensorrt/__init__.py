"""The TensorRT engine. It uses the bundle's compiled engine where that is valid and trusted, or else builds its own."""

import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fobor import cache
from fobor.progress import log
from fobor.runtime.bundle import INPUT
from fobor.runtime.engines.base import Engine, EngineOptions, Graph, Outputs
from fobor.runtime.engines.tensorrt import build
from fobor.runtime.machine import Gpu
from fobor.storage import digest

if TYPE_CHECKING:
    from fobor.runtime.engines.tensorrt.execution import Execution


class TensorRtEngine(Engine):
    name = "tensorrt"
    devices = ("cuda",)

    @classmethod
    def why_unavailable(cls, device: str) -> str | None:
        if not build.installed():
            return build.NOT_INSTALLED
        return None if find_spec("cuda") and find_spec("cuda.bindings") else "it needs: pip install cuda-bindings"

    def __init__(self, graph: Graph, gpu: Gpu | None, options: EngineOptions) -> None:
        from fobor.runtime.engines.tensorrt.cuda import Context
        from fobor.runtime.engines.tensorrt.execution import LANES

        assert gpu
        super().__init__(graph, gpu, options)
        self.cuda, self.lanes = Context(gpu.index), LANES
        self.trt = build.import_tensorrt(gpu)
        self.version = build.built_for(self.trt, gpu)
        self.runtime = self.trt.Runtime(build.logger(self.trt))
        self.engine = self._load(gpu, options)
        self.batch_size = min(self.batch_size, self.engine.get_tensor_profile_shape(INPUT, 0)[2][0])
        self._execution: Execution | None = None
        self._resizing = threading.Lock()

    def _load(self, gpu: Gpu, options: EngineOptions) -> Any:
        graph, usual = self.graph, self.graph.default_batch(on_gpu=True)
        largest = max(self.batch_size, usual)
        rebuilt = cache.section(build.SECTION) / f"{digest(graph.id, graph.outputs, self.version, largest)}.engine"
        if rebuilt.exists() and (engine := self._deserialise(rebuilt)) is not None:
            rebuilt.touch()
            return engine
        if graph.engine_file is None:
            reason = "This bundle has no TensorRT engine"
        elif largest > usual:
            reason = f"The bundle's engine takes batches of up to {usual}"
        elif graph.engine_built_for not in (self.version, build.built_for(self.trt, gpu, "any")):
            reason = f"The bundle's engine is for {graph.engine_built_for}"
        elif not (options.trust_engine or build.is_own(graph.engine_file)):
            reason = "The bundle's engine was compiled elsewhere, and --trust-engine was not given"
        elif (engine := self._deserialise(graph.engine_file)) is not None:
            return engine
        else:
            reason = "The bundle's engine does not load here"
        log.warning("%s. Building one for %s from its ONNX, once; this can take minutes.", reason, self.version)
        build.build(self.trt, graph, rebuilt, gpu, gpu.capability, largest)
        cache.prune(build.SECTION)
        if (engine := self._deserialise(rebuilt)) is None:
            raise build.failure(self.trt, "load the engine that it built")
        return engine

    def _deserialise(self, path: Path) -> Any:
        return self.runtime.deserialize_cuda_engine(path.read_bytes())

    def execute(self, photos: Sequence[np.ndarray]) -> Outputs:
        from fobor.runtime.engines.tensorrt.execution import Execution

        with self._resizing:
            if self._execution is None or self._execution.batch < len(photos):
                self.cuda.enter()
                self._execution = None  # frees its memory first
                batch = min(1 << (len(photos) - 1).bit_length(), max(self.batch_size, len(photos)))
                self._execution = Execution(self.trt, self.engine, self.cuda, self.graph.outputs, batch)
            execution = self._execution
        return execution.run(photos)
