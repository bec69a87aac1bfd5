"""Finding an engine for a graph: in the cache, in the bundle where that one is valid and trusted, or by building."""

from pathlib import Path
from typing import Any

from fobor.bundle.storage import digest
from fobor.runtime.engines.base import EngineOptions, Graph
from fobor.runtime.engines.tensorrt import build
from fobor.runtime.engines.tensorrt.execution import bytes_needed
from fobor.runtime.engines.tensorrt.messages import create, messages
from fobor.runtime.engines.tensorrt.stage import Stage
from fobor.runtime.gpu.cuda import Context
from fobor.system import cache
from fobor.system.machine import Gpu, OutOfMemoryError
from fobor.system.progress import log

# An engine may take this share of the free memory. The rest is for the next engine, CUDA graphs and the decoder.
MEMORY_SHARE = 0.75


class StageLoader:
    """It is used inside `with cuda`, and must outlive its stages, since it holds their runtime."""

    def __init__(self, trt: Any, gpu: Gpu, cuda: Context, options: EngineOptions) -> None:
        self.trt, self.gpu, self.cuda, self.options = trt, gpu, cuda, options
        self.version = build.built_for(trt, gpu)
        self._runtime = create(trt, "Runtime")

    def chain(self, graph: Graph, batch: int) -> list[Stage]:
        """The engines that run `graph` in turn, for batches of up to `batch` or of as many as the GPU can hold."""
        stages: list[Stage] = []
        for part in graph.parts or (graph,):
            feeding = {name: row.shape for name, row in stages[-1].outputs.items()} if stages else None
            stages.append(self._fitting(part, batch, feeding))
            batch = min(batch, stages[-1].largest_batch)
        return stages

    def _fitting(self, graph: Graph, batch: int, feeding: build.Shapes | None) -> Stage:
        """Scratch memory goes by the largest batch that an engine takes, so only a smaller engine needs less."""
        stage = self._cached(graph, batch) or self._shipped(graph, batch) or self._built(graph, batch, feeding)
        batch = min(batch, stage.largest_batch)
        if self._fits(stage, batch):
            return stage
        if batch == 1:
            raise OutOfMemoryError(f"cuda:{self.gpu.index} has too little free memory for one photo. Free some.")
        needed, room = bytes_needed(stage, batch), MEMORY_SHARE * self.cuda.free_bytes()
        smaller = max(1, batch >> int(needed / max(room, 1)).bit_length())
        log.warning("cuda:%d has too little free memory for batches of %d; using %d.", self.gpu.index, batch, smaller)
        del stage
        return self._fitting(graph, smaller, feeding)

    def _fits(self, stage: Stage, batch: int) -> bool:
        return bytes_needed(stage, batch) <= MEMORY_SHARE * self.cuda.free_bytes()

    def _cached(self, graph: Graph, batch: int) -> Stage | None:
        path = self._cache_path(graph, batch, "engine")
        if not path.exists():
            return None
        path.touch()
        return self._load(path, self._cache_path(graph, batch, "kernels"))

    def _shipped(self, graph: Graph, batch: int) -> Stage | None:
        if graph.engine_file is None:
            return None
        if graph.engine_built_for not in (self.version, build.built_for(self.trt, self.gpu, "any")):
            reason = f"is for {graph.engine_built_for}"
        elif not (self.options.trust_engine or build.is_own(graph.engine_file)):
            reason = "was compiled elsewhere, and --trust-engine was not given"
        elif (stage := self._load(graph.engine_file, self._cache_path(graph, 0, "kernels"))) is None:
            reason = "does not load here"
        elif self.options.batch_size and stage.largest_batch < batch:
            reason = f"takes batches of up to {stage.largest_batch}"
        elif stage.largest_batch > batch and not self._fits(stage, batch):
            reason = f"is for batches of {stage.largest_batch}, which need more memory than is free"
        else:
            return stage
        log.warning("The bundle's TensorRT engine %s.", reason)
        return None

    def _built(self, graph: Graph, batch: int, feeding: build.Shapes | None) -> Stage:
        if feeding is None:
            log.warning(
                "Building an engine for %s and batches of %d, once; this can take minutes.", self.version, batch
            )
        else:
            log.info("Building the head's engine, once.")
        path = self._cache_path(graph, batch, "engine")
        build.build(self.trt, graph, path, self.gpu, self.gpu.capability, batch, feeding)
        cache.prune(build.SECTION)
        if (stage := self._cached(graph, batch)) is None:
            raise messages.failure("load the engine that it built")
        return stage

    def _load(self, path: Path, kernels: Path) -> Stage | None:
        messages.clear()
        engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        return None if engine is None else Stage(self.trt, engine, self.cuda, kernels)

    def _cache_path(self, graph: Graph, batch: int, suffix: str) -> Path:
        card = self.gpu.name if suffix == "kernels" else None  # one TensorRT-RTX engine suits several cards
        return cache.section(build.SECTION) / f"{digest(graph.id, graph.outputs, self.version, batch, card)}.{suffix}"
