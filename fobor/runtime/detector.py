"""A loaded bundle that names photos or calls them unknown."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

import fobor
from fobor.bundle.bundle import BUNDLES, SERVED, UNFAMILIAR, Bundle
from fobor.errors import FoborError, check
from fobor.inputs.photos.decode import Source
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.sources import as_many, captured, from_bgr, path_of
from fobor.inputs.photos.worker import Failure
from fobor.runtime.engines.base import Engine, EngineOptions, Outputs
from fobor.runtime.loader import Loader
from fobor.runtime.results import DecisionRule, Result
from fobor.runtime.runner import EngineChoice, ReplacedError, Runner
from fobor.system.files import PathLike
from fobor.system.progress import log
from fobor.system.streams import as_they_come, batched, in_order


@dataclass(frozen=True)
class Scored:
    """A batch of photos: why each could not be read, or None, and the graph's outputs for those that could.

    `lights` has the light of some of those, by their rows of the outputs.
    """

    paths: list[str | None]
    failures: list[Failure | None]
    outputs: Outputs | None
    lights: dict[int, np.ndarray]
    bundle: Bundle
    rule: DecisionRule


class _Edition(NamedTuple):
    """All that depends on the bundle. It is replaced as one, so no batch meets two bundles."""

    bundle: Bundle
    rule: DecisionRule
    runner: Runner


class Detector:
    """Use `Detector.load`. One detector can be shared by threads, and on a CPU by forked processes."""

    def __init__(
        self, folder: Path, pool: DecodePool, choice: EngineChoice, top: int, review: float, bgr: bool
    ) -> None:
        self.bgr = bgr
        self.pool, self.top, self._review, self._choice = pool, top, review, choice
        self._seen: str | None = None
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
        where: bool = False,
        bgr: bool = False,
    ) -> Self:
        """Check the bundle, start an engine on each device, and check those against the bundle's probe.

        `throughput` sets the engine and the loader up for many photos, where the default answers a single one soonest.
        `where` adds a `map` and a `box` to each result. With `bgr`, arrays are in OpenCV's order of colours.
        """
        options, outputs = EngineOptions(batch_size, throughput, threads, trust_engine), SERVED + (UNFAMILIAR,) * where
        return cls(Path(bundle), DecodePool(workers), EngineChoice(device, engine, options, outputs), top, review, bgr)

    @classmethod
    def given(
        cls, bundle: PathLike | Detector, loading: dict[str, Any], throughput: bool = True
    ) -> AbstractContextManager[Detector]:
        """The caller's own detector, which is left open, or one that is loaded for the block."""
        if not isinstance(bundle, Detector):
            return cls.load(bundle, **{"throughput": throughput, **loading})
        check(not loading, f"pass {', '.join(loading)} to Detector.load instead.")
        return nullcontext(bundle)

    def _open(self, folder: Path, running: Runner | None) -> _Edition:
        while True:
            self._seen = BUNDLES.stated_checksum(folder)
            bundle = Bundle.open(folder)
            check(
                bundle.inspects or not self.where,
                f"{folder} does not look at each patch, so it can't say where. Export it with --inspect.",
            )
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
        if BUNDLES.stated_checksum(folder) in (None, self._seen):
            return False
        with self._refreshing:
            before = self._edition
            try:
                self._edition = self._open(folder, before.runner)
            except (FoborError, OSError) as error:
                log.warning("%s has changed but does not load, so the earlier bundle stays in use: %s", folder, error)
            if changed := self._edition.bundle != before.bundle:
                log.info("%s has changed. New photos are scored with it as it is now.", folder)
            return changed

    def teach(self, photos: PathLike | Mapping[str, Any] | None = None, **keywords: Any) -> Any:
        """As `fobor.teach` on this detector's bundle, which it then uses."""
        choice = self._choice
        own: dict[str, Any] = {
            "device": choice.device,
            "engine": choice.engine,
            "trust_engine": choice.options.trust_engine,
            "bgr": self.bgr,
        }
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
    def where(self) -> bool:
        return UNFAMILIAR in self._choice.outputs

    @property
    def batch_size(self) -> int:
        return self._edition.runner.engines.batch_size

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

    def predict(self, photos: Source | Iterable[Source], *, bgr: bool | None = None) -> list[Result]:
        """A result for each photo: a path, encoded bytes, an open file, a PIL image, an array or a torch tensor.

        A photo that can't be read gets the verdict "error"; nothing is raised.
        """
        return [result for scored in self.score(photos, bgr=bgr) for result in self.results(scored)]

    def stream(self, photos: Source | Iterable[Source], *, bgr: bool | None = None) -> Iterator[Result]:
        """As `predict`, lazily, in memory that does not grow with the number of photos.

        An iterator is read on another thread, so that a frame is answered at once however long the next one takes.
        """
        many = as_many(photos)
        if isinstance(many, list | tuple):
            batches = self.score(many, bgr=bgr)
        else:
            edition = self._running()
            alone = ([pair] for pair in self._taken(many, False, bgr))
            batches = as_they_come(partial(self._submit, edition), alone, edition.runner.batcher.window)
        for scored in batches:
            yield from self.results(scored)

    def score(
        self, photos: Source | Iterable[Source], settled: bool = False, bgr: bool | None = None
    ) -> Iterator[Scored]:
        """The graph's own outputs, a full batch at a time.

        An iterator's photos are copied as they come, unless the caller knows that they are `settled` and won't change.
        """
        many, edition = as_many(photos), self._running()
        size, taken = (
            edition.runner.engines.batch_size,
            self._taken(many, settled or isinstance(many, list | tuple), bgr),
        )
        return in_order(partial(self._submit, edition), batched(taken, size), edition.runner.batcher.window // size)

    def submit(self, photos: Sequence[Source]) -> Future[Scored]:
        """Start on up to `batch_size` photos, which must not change meanwhile. Calls that overlap share batches."""
        return self._submit(self._running(), list(self._taken(photos, True, None)))

    def _running(self) -> _Edition:
        if self._edition.runner.is_abandoned:
            self.refresh()  # the engines start again from the folder's files, which may have changed since the load
        return self._edition

    def _taken(self, photos: Iterable[Source], settled: bool, bgr: bool | None) -> Iterator[tuple[str | None, Any]]:
        """Each photo's path, if it has one, and its source."""
        started, flips = time.time(), self.bgr if bgr is None else bgr
        for photo in photos:
            source = from_bgr(photo) if flips else photo
            yield path_of(photo), source if settled else captured(source, started)

    def _submit(self, edition: _Edition, photos: list[tuple[str | None, Any]]) -> Future[Scored]:
        paths, sources = map(list, zip(*photos, strict=True))
        return edition.runner.batcher.submit(sources, partial(Scored, paths, bundle=edition.bundle, rule=edition.rule))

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
