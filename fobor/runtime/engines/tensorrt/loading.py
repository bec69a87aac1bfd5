"""Finding an engine for a graph: in the cache, in the bundle where that one is valid and trusted, or by building."""

from pathlib import Path
from typing import Any

from fobor.runtime.engines.base import EngineOptions, Graph
from fobor.runtime.engines.tensorrt import build
from fobor.runtime.engines.tensorrt.execution import Stage
from fobor.runtime.engines.tensorrt.messages import create, messages
from fobor.system import cache
from fobor.system.files import digest
from fobor.system.machine import Gpu
from fobor.system.progress import log


class StageLoader:
    """It is used inside the GPU's context, and must outlive its stages, since it holds their runtime."""

    def __init__(self, trt: Any, gpu: Gpu, options: EngineOptions) -> None:
        self.trt, self.gpu, self.options = trt, gpu, options
        self.version = build.built_for(trt, gpu)
        self._runtime = create(trt, "Runtime")

    def chain(self, graph: Graph, batch: int, use_shipped: bool) -> list[Stage]:
        """The engines that run `graph` in turn, for batches of up to `batch` or of as many as could be built."""
        stages: list[Stage] = []
        for part in graph.parts or (graph,):
            path = cache.section(build.SECTION) / f"{digest(part.id, part.outputs, self.version, batch)}.engine"
            stage = self._load(path) or (self._shipped(part, batch) if use_shipped else None)
            stages.append(stage or self._built(part, path, batch, stages[-1].outputs if stages else None))
            batch = min(batch, stages[-1].largest_batch)
        return stages

    def _shipped(self, graph: Graph, batch: int) -> Stage | None:
        if graph.engine_file is None:
            return None
        if graph.engine_built_for not in (self.version, build.built_for(self.trt, self.gpu, "any")):
            reason = f"is for {graph.engine_built_for}"
        elif not (self.options.trust_engine or build.is_own(graph.engine_file)):
            reason = "was compiled elsewhere, and --trust-engine was not given"
        elif (stage := self._load(graph.engine_file, graph.id)) is None:
            reason = "does not load here"
        elif self.options.batch_size and stage.largest_batch < batch:
            reason = f"takes batches of up to {stage.largest_batch}"
        else:
            return stage
        log.warning("The bundle's TensorRT engine %s.", reason)
        return None

    def _built(self, graph: Graph, path: Path, batch: int, feeding: build.Shapes | None) -> Stage:
        if feeding is None:  # the head's engine takes seconds
            log.warning(
                "Building an engine for %s and batches of %d, once; this can take minutes.", self.version, batch
            )
        build.build(self.trt, graph, path, self.gpu, self.gpu.capability, batch, feeding)
        cache.prune(build.SECTION)
        if (stage := self._load(path)) is None:
            raise messages.failure("load the engine that it built")
        return stage

    def _load(self, path: Path, shipped_as: str | None = None) -> Stage | None:
        """None if the file is missing or damaged. `shipped_as` is the graph's id, for an engine in a bundle."""
        if not path.exists():
            return None
        if not shipped_as:
            path.touch()  # the cache drops the files that were used longest ago
        messages.clear()
        engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        # One TensorRT-RTX engine suits several cards, and each has kernels of its own.
        kernels = cache.section(build.SECTION) / f"{digest(shipped_as or path.name, self.gpu.name)}.kernels"
        return None if engine is None else Stage(self.trt, engine, kernels)
