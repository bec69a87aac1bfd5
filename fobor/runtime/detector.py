"""A loaded bundle that names photos or calls them unknown."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import Self

import fobor
from fobor.errors import FoborError
from fobor.progress import log
from fobor.runtime.bundle import BUNDLES, Bundle
from fobor.runtime.engines.base import Engine, EngineOptions, Outputs
from fobor.runtime.photos.decode import Source
from fobor.runtime.photos.loader import Loader
from fobor.runtime.photos.pool import DecodePool
from fobor.runtime.photos.sources import as_many, captured, path_of
from fobor.runtime.photos.worker import Failure
from fobor.runtime.results import DecisionRule, Result
from fobor.runtime.runner import EngineChoice, ReplacedError, Runner
from fobor.runtime.streams import batched, threaded_map
from fobor.storage import PathLike


@dataclass(frozen=True)
class Scored:
    """A batch of photos: why each could not be read, or None, and the graph's outputs for those that could."""

    paths: list[str | None]
    failures: list[Failure | None]
    outputs: Outputs | None
    bundle: Bundle
    rule: DecisionRule


class _Edition(NamedTuple):
    """All that depends on the bundle. It is replaced as one, so no batch meets two bundles."""

    bundle: Bundle
    rule: DecisionRule
    runner: Runner


class Detector:
    """Use `Detector.load`. One detector can be shared by threads, and on a CPU by forked processes."""

    def __init__(self, folder: Path, pool: DecodePool, choice: EngineChoice, top: int, review: float) -> None:
        self.pool, self.top, self._review, self._choice = pool, top, review, choice
        self._seen: tuple[int, int] | None = None
        self._refreshing = threading.Lock()
        self._edition = self._open(folder, None)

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
        choice = EngineChoice(device, engine, EngineOptions(batch_size, throughput, threads, trust_engine))
        return cls(Path(bundle), DecodePool(workers), choice, top, review)

    def _open(self, folder: Path, running: Runner | None) -> _Edition:
        while True:
            self._seen = BUNDLES.edition(folder)
            bundle = Bundle.open(folder)
            rule = DecisionRule(bundle.manifest, self.top, self._review)
            if running and running.computes_as(bundle):
                running.bundle = bundle
                return _Edition(bundle, rule, running)
            self.pool.start(self.pool.size if self._choice.options.throughput else 1)
            with suppress(ReplacedError):
                return _Edition(bundle, rule, Runner(bundle, self.pool, self._choice))

    def refresh(self) -> bool:
        """Switch to the bundle that is in the folder now, if a command has changed it. Returns whether it did.

        Calls that are under way end with the old bundle. If the new one does not load, the old one stays in use.
        """
        folder = self.bundle.folder
        if BUNDLES.edition(folder) in (None, self._seen):
            return False
        with self._refreshing:
            before = self._edition
            try:
                self._edition = self._open(folder, before.runner)
            except (FoborError, OSError) as error:
                log.warning("%s has changed but does not load, so the earlier bundle stays in use: %s", folder, error)
            return self._edition.bundle != before.bundle

    def teach(self, photos: PathLike | Mapping[str, Any] | None = None, **keywords: Any) -> Any:
        """As `fobor.teach` on this detector's bundle, which it then uses."""
        choice = self._choice
        own = {"device": choice.device, "engine": choice.engine, "trust_engine": choice.options.trust_engine}
        result = fobor.teach(self.bundle.folder, photos, **own | keywords)
        self.refresh()
        return result

    @property
    def bundle(self) -> Bundle:
        return self._edition.bundle

    @property
    def rule(self) -> DecisionRule:
        return self._edition.rule

    @property
    def loader(self) -> Loader:
        return self._edition.runner.loader

    @property
    def engines(self) -> list[Engine]:
        return self._edition.runner.engines.engines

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
        """A result for each photo: a path, encoded bytes, an open file, a PIL image, an array or a torch tensor.

        A photo that can't be read gets the verdict "error"; nothing is raised.
        """
        return list(self.stream(photos))

    def stream(self, photos: "Source | Iterable[Source]") -> Iterator[Result]:
        """As `predict`, lazily, in memory that does not grow with the number of photos."""
        for scored in self.score(photos):
            yield from self.results(scored)

    def score(self, photos: "Source | Iterable[Source]", settled: bool = False) -> Iterator[Scored]:
        """The graph's own outputs, a batch at a time.

        An iterator's photos are copied as they come, unless the caller knows that they are `settled` and won't change.
        """
        if self._edition.runner.is_abandoned:
            self.refresh()  # the engines start again from the folder's files, which may have changed since the load
        many, (bundle, rule, runner) = as_many(photos), self._edition
        engines = runner.engines
        paths: deque[str | None] = deque()

        def named() -> Iterator[Source]:
            for source in many:
                paths.append(path_of(source))
                yield source

        def run(batch: list[tuple[str | None, Any]]) -> Scored:
            pixels = [item for _, item in batch if not isinstance(item, Failure)]
            failures = [item if isinstance(item, Failure) else None for _, item in batch]
            return Scored([path for path, _ in batch], failures, engines.run(pixels) if pixels else None, bundle, rule)

        sources = named() if settled or isinstance(many, list | tuple) else captured(named())
        decoded = ((paths.popleft(), pixels) for pixels in runner.loader.map(sources, engines.batch_size))
        return threaded_map(run, batched(decoded, engines.batch_size), engines.count, engines.count + 1)

    def results(self, scored: Scored) -> list[Result]:
        rows = list(zip(scored.paths, scored.failures, strict=True))
        judged = iter(
            scored.rule([path for path, failure in rows if not failure], scored.outputs) if scored.outputs else ()
        )
        return [Result(path, "error", error=failure.cause) if failure else next(judged) for path, failure in rows]

    def warm_up(self) -> None:
        """Compile and allocate now, so that no later batch waits. For servers and benchmarks."""
        self.pool.start(self.pool.size)
        self._edition.runner.engines.warm_up()

    def close(self) -> None:
        """Stop the decode workers. Dropping the detector does too."""
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
