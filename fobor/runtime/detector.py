"""A loaded bundle that names photos or calls them unknown."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from typing import Any

import numpy as np
from PIL import Image
from typing_extensions import Self

from fobor.progress import log
from fobor.runtime import probe
from fobor.runtime.bundle import Bundle
from fobor.runtime.engines import open_engines
from fobor.runtime.engines.base import Engine, EngineOptions, Graph, Outputs
from fobor.runtime.engines.pool import EnginePool
from fobor.runtime.photos.decode import Source
from fobor.runtime.photos.loader import Loader
from fobor.runtime.photos.pool import DecodePool
from fobor.runtime.photos.worker import Failure
from fobor.runtime.results import DecisionRule, Result
from fobor.runtime.streams import batched, threaded_map
from fobor.storage import PathLike


@dataclass(frozen=True)
class Scored:
    """A batch of photos: why each could not be read, or None, and the graph's outputs for those that could."""

    paths: list[str | None]
    failures: list[Failure | None]
    outputs: Outputs | None


class Detector:
    """Use `Detector.load`. One detector can be shared by threads."""

    def __init__(self, bundle: Bundle, engines: list[Engine], pool: DecodePool, rule: DecisionRule) -> None:
        self.bundle, self.engines, self.pool, self.rule = bundle, engines, pool, rule
        self.loader = Loader(bundle.manifest.preprocessing, pool)
        self._engine_pool = EnginePool(engines)

    @classmethod
    def load(
        cls,
        bundle: PathLike,
        *,
        device: str = "auto",
        engine: str = "auto",
        batch_size: int | None = None,
        workers: int | None = None,
        threads: int | None = None,
        throughput: bool = False,
        trust_engine: bool = False,
        top: int = 1,
        review: float = 0.0,
    ) -> Self:
        """Check the bundle, start an engine on each device, and check those against the bundle's probe.

        `throughput` sets the engine and the loader up for many photos, where the default answers a single one soonest.
        """
        opened = Bundle.open(bundle)
        rule, pool = DecisionRule(opened.manifest, top, review), DecodePool(workers)
        engines = open_engines(
            Graph.of(opened), device, engine, EngineOptions(batch_size, throughput, threads, trust_engine)
        )
        pool.start(pool.size if throughput else 1)
        for each in engines:
            probe.verify(opened, each)
        target = "gpu" if engines[0].gpu else "cpu"
        if opened.manifest.target != target:
            log.info(
                "This bundle was made for a %s. One exported with --target %s is faster here.",
                opened.manifest.target,
                target,
            )
        detector = cls(opened, engines, pool, rule)
        if throughput and engines[0].name == "pytorch":  # the GPU decoder needs torch, which the others do without
            detector.loader.use_gpus([each.gpu.index for each in engines if each.gpu])
        return detector

    @property
    def classes(self) -> tuple[str, ...]:
        return self.bundle.manifest.classes

    @property
    def threshold(self) -> float:
        return self.bundle.manifest.calibration.threshold

    def describe(self) -> dict[str, str]:
        """The engine, device and precision really used."""
        first = self.engines[0]
        return {"engine": first.name, "device": ", ".join(e.device for e in self.engines), "precision": first.precision}

    def predict(self, photos: "Source | Iterable[Source]") -> list[Result]:
        """A result for each photo: a path, encoded bytes, a PIL image, or an array of RGB or grey pixels.

        A photo that can't be read gets the verdict "error"; nothing is raised.
        """
        return list(self.stream(photos))

    def stream(self, photos: "Source | Iterable[Source]") -> Iterator[Result]:
        """As `predict`, lazily, in memory that does not grow with the number of photos."""
        for scored in self.score(photos):
            yield from self.results(scored)

    def score(self, photos: "Source | Iterable[Source]") -> Iterator[Scored]:
        """The graph's own outputs, a batch at a time."""
        sources, names = tee(_as_many(photos))
        engines = self._engine_pool
        decoded = self.loader.map(sources, engines.batch_size)
        batches = batched(zip(map(_path_of, names), decoded, strict=True), engines.batch_size)
        return threaded_map(self._score, batches, engines.count, engines.count + 1)

    def results(self, scored: Scored) -> list[Result]:
        rows = list(zip(scored.paths, scored.failures, strict=True))
        judged = iter(
            self.rule([path for path, failure in rows if not failure], scored.outputs) if scored.outputs else ()
        )
        return [Result(path, "error", error=failure.cause) if failure else next(judged) for path, failure in rows]

    def warm_up(self) -> None:
        """Compile and allocate now, so that no later batch waits. For servers and benchmarks."""
        self.pool.start(self.pool.size)
        for engine in self.engines:
            engine.warm_up()

    def close(self) -> None:
        """Stop the decode workers. Dropping the detector does too."""
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _score(self, batch: list[tuple[str | None, np.ndarray | Failure]]) -> Scored:
        pixels = [item for _, item in batch if not isinstance(item, Failure)]
        failures = [item if isinstance(item, Failure) else None for _, item in batch]
        return Scored([path for path, _ in batch], failures, self._engine_pool.run(pixels) if pixels else None)


def _as_many(photos: Any) -> Iterable[Source]:
    if isinstance(photos, str | bytes | os.PathLike | Image.Image) or (
        isinstance(photos, np.ndarray) and photos.ndim < 4
    ):
        return [photos]
    return photos


def _path_of(source: Source) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None
