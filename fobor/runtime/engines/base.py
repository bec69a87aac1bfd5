"""The one interface of all engines. An engine runs a graph and holds no scoring arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from fobor.bundle.bundle import (
    ENCODER_GRAPH,
    ENCODER_WEIGHTS,
    GRAPH,
    HEAD_GRAPH,
    HEAD_WEIGHTS,
    SERVED,
    TRT_ENGINE,
    Bundle,
)
from fobor.bundle.precisions import PRECISIONS
from fobor.runtime.pixels import Pixels
from fobor.system.files import digest
from fobor.system.machine import Gpu, OutOfMemoryError, usable_cores
from fobor.system.progress import log

if TYPE_CHECKING:
    from fobor.runtime.gpu.cuda import Gatherer

Outputs = dict[str, np.ndarray]

# Counted in views, so TTA takes a quarter as many photos.
CPU_BATCH, GPU_BATCH = 4, 256
SMALL_SIDE = 180
# While one batch is computed on a GPU, the next is copied there.
GPU_WORKERS = 2
# The default batch leaves each input pixel this much of a GPU's memory, which is 51 MB for a view of 224 pixels.
GPU_BYTES_A_PIXEL = 1024


def joined(batches: Iterable[Outputs]) -> Outputs:
    parts = list(batches)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True)
class Graph:
    """What an engine runs: a bundle's graph, or during export the encoder alone, which has no `head`.

    `parts` compute the same in turn, each from the outputs of the one before. An engine that is slow to build runs
    those, so that a new head leaves the encoder's engine as it is.
    """

    path: Path
    id: str
    outputs: tuple[str, ...]
    side: int
    views: int
    precision: str
    encoder: dict[str, Any]
    head: dict[str, Any] | None = None
    engine_file: Path | None = None
    engine_built_for: str | None = None
    parts: tuple[Graph, ...] = ()

    @classmethod
    def of(cls, bundle: Bundle, outputs: tuple[str, ...] = SERVED) -> Self:
        """From pixels to these outputs of the head."""
        whole = cls._described(bundle, GRAPH, bundle.graph_id, outputs)
        if ENCODER_GRAPH not in bundle.files:  # format 1, whose TensorRT engine is of the whole graph
            return whole if outputs == SERVED else replace(whole, engine_file=None)
        head_id = digest(bundle.files[HEAD_GRAPH], bundle.files[HEAD_WEIGHTS])
        whole = replace(whole, engine_file=None)
        return replace(whole, parts=(cls.encoder_of(bundle), replace(whole, path=bundle.path(HEAD_GRAPH), id=head_id)))

    @classmethod
    def encoder_of(cls, bundle: Bundle) -> Self:
        """From pixels to features."""
        name = digest(bundle.files[ENCODER_GRAPH], bundle.files[ENCODER_WEIGHTS])
        return replace(
            cls._described(bundle, ENCODER_GRAPH, name, tuple(bundle.manifest.encoder["outputs"])), head=None
        )

    @classmethod
    def _described(cls, bundle: Bundle, file: str, name: str, outputs: tuple[str, ...]) -> Self:
        manifest = bundle.manifest
        return cls(
            bundle.path(file),
            name,
            outputs,
            manifest.preprocessing.side,
            manifest.views,
            manifest.precision,
            manifest.encoder,
            manifest.head,
            bundle.path(TRT_ENGINE) if TRT_ENGINE in bundle.files else None,
            manifest.engine_built_for,
        )

    @property
    def cpu_batch(self) -> int:
        """A small input takes twice as many, or reading the weights would take a larger share of the time."""
        is_small = (self.encoder.get("reduced") or self.side) < SMALL_SIDE
        return max(1, CPU_BATCH * (2 if is_small else 1) // self.views)

    def gpu_batch(self, gpu: Gpu | None) -> int:
        """The default batch size on that GPU, or on one that is not known: fewer where its memory is small."""
        room = gpu.memory // (GPU_BYTES_A_PIXEL * self.side**2) if gpu else GPU_BATCH
        return max(1, min(GPU_BATCH, 2 ** room.bit_length() // 2) // self.views)


@dataclass(frozen=True)
class EngineOptions:
    """`throughput` favours many photos over the time to one. `threads` is for CPU engines."""

    batch_size: int | None = None
    throughput: bool = False
    threads: int | None = None
    trust_engine: bool = False


class Engine(ABC):
    """`run` may be called from `workers` threads at once, which is how copies and compute overlap."""

    name: ClassVar[str]
    devices: ClassVar[tuple[str, ...]]
    version: str

    def __init__(self, graph: Graph, gpu: Gpu | None, options: EngineOptions) -> None:
        self.graph, self.gpu = graph, gpu
        self.batch_size = options.batch_size or (graph.gpu_batch(gpu) if gpu else graph.cpu_batch)
        self.threads = options.threads or usable_cores()
        self.workers = GPU_WORKERS if gpu else 1

    @classmethod
    @abstractmethod
    def why_unavailable(cls, device: str) -> str | None:
        """Why the engine can't be used on "cpu" or "cuda", and what to install. None if it can."""

    @classmethod
    def why_refused(cls, graph: Graph) -> str | None:
        """Why the engine would compute this graph wrongly, and what to do. None if it would not."""
        return None

    @classmethod
    def suits(cls, graph: Graph) -> bool:
        """False where it is slower on the graph than the next engine in the table, which `auto` then tries first."""
        return True

    @abstractmethod
    def execute(self, photos: Sequence[Pixels]) -> Outputs:
        """Run at most `batch_size` photos, each uint8 [side, side, 3]. On a GPU, any of them may lie there."""

    def warm_up(self) -> None:
        """Do now whatever would otherwise slow a later batch.

        On a GPU that includes smaller batches, since PyTorch records a CUDA graph for each power of two that it meets.
        """
        blank = np.zeros((self.graph.side, self.graph.side, 3), np.uint8)
        smaller = [2**power for power in range((self.batch_size - 1).bit_length())] if self.gpu else []
        for size in [self.batch_size, *smaller]:
            self.run([blank] * size)

    def run(self, photos: Sequence[Pixels]) -> Outputs:
        """Any number of photos. Running out of memory halves the batch size for good, and loses none."""
        parts: list[Outputs] = []
        done = 0
        while done < len(photos):
            batch = photos[done : done + self.batch_size]
            try:
                parts.append(self.execute(batch))
                done += len(batch)
            except OutOfMemoryError:
                self._halve(len(batch))
        return joined(parts)

    def _halve(self, failed_size: int) -> None:
        if failed_size == 1:
            raise OutOfMemoryError(
                f"{self.device} has too little free memory for one photo. Free some, or use --device cpu."
            ) from None
        self.batch_size = min(self.batch_size, failed_size // 2)
        log.warning("%s ran out of memory; the batch size is now %d.", self.device, self.batch_size)

    @cached_property
    def gatherer(self) -> Gatherer:
        """For photos that lie on the GPU. It is made on first use, so that those on the host need no CUDA bindings."""
        from fobor.runtime.gpu.cuda import Gatherer

        assert self.gpu
        return Gatherer(self.gpu.index, self.graph.side)

    @property
    def device(self) -> str:
        return f"cuda:{self.gpu.index} ({self.gpu.name})" if self.gpu else "cpu"

    @property
    def precision(self) -> str:
        """The arithmetic really used, which is not always the graph's."""
        name = self.graph.precision
        return f"fp32 on {name} weights" if PRECISIONS[name].half and not self.gpu else name
