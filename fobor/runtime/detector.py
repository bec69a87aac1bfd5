"""A loaded bundle that names photos or calls them unknown."""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain, tee
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fobor.bundle.bundle import BUNDLES, SERVED, UNFAMILIAR, Bundle
from fobor.errors import check
from fobor.inputs.photos.boxes import Box, as_box, cut_out
from fobor.inputs.photos.decode import Source
from fobor.inputs.photos.light import light_of
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.sources import as_many, captured, from_bgr, path_of
from fobor.inputs.photos.worker import Failure
from fobor.runtime.batcher import Batcher
from fobor.runtime.engines.base import Engine, EngineOptions, Outputs
from fobor.runtime.engines.pool import ServingPool
from fobor.runtime.loader import Loader
from fobor.runtime.pixels import Pixels, device_of, on_host
from fobor.runtime.results import DecisionRule, Result
from fobor.system.files import PathLike
from fobor.system.machine import cause_of
from fobor.system.progress import log
from fobor.system.streams import as_they_come, in_order, threaded_map

# After a changed bundle has failed to load, it is tried again as soon as one of its files changes, or after a pause.
# The pause doubles, since each try copies the bundle.
RETRY_SECONDS, LONGEST_RETRY_SECONDS = 10.0, 600.0
LIGHTS_A_BATCH = 8


@dataclass(frozen=True)
class ScoredBatch:
    """A batch of photos: why each could not be read, or None, and the outputs and pixels of those that could."""

    paths: list[str | None]
    failures: list[Failure | None]
    outputs: Outputs | None
    pixels: list[Pixels]
    bundle: Bundle
    rule: DecisionRule

    @property
    def lights(self) -> dict[int, np.ndarray]:
        """The light of the first few readable photos, by row, which is enough to see drift by."""
        if device_of(self.pixels) is None:
            return dict(enumerate(map(light_of, on_host(self.pixels[:LIGHTS_A_BATCH]))))
        with suppress(Exception):  # a photo on a GPU must be decoded again, and its file may be gone by now
            return {0: light_of(on_host(self.pixels[:1])[0])}
        return {}


class EngineChoice(NamedTuple):
    """What the caller asked of the engines. It is kept, to start them again for a changed bundle."""

    device: str
    engine: str
    options: EngineOptions
    outputs: tuple[str, ...]


class LoadedBundle(NamedTuple):
    """A bundle with its decision rule and its running engines. They are replaced together, so no call mixes two."""

    bundle: Bundle
    rule: DecisionRule
    batcher: Batcher

    def submit(self, photos: Sequence[tuple[str | None, Any]]) -> Future[ScoredBatch]:
        paths, sources = map(list, zip(*photos, strict=True))
        return self.batcher.submit(sources, partial(ScoredBatch, paths, bundle=self.bundle, rule=self.rule))


class _FailedLoad(NamedTuple):
    """A reload that failed. `stamp` is the state of the files then, and `pause` how long to wait if they stay so."""

    cause: str
    stamp: object
    time: float
    pause: float


class Detector:
    """Use `Detector.load`. One detector can be shared by threads, and on a CPU by forked processes."""

    def __init__(
        self, folder: Path, pool: DecodePool, choice: EngineChoice, top: int, review: float, bgr: bool
    ) -> None:
        self.pool, self.choice, self.top, self._review, self.bgr = pool, choice, top, review, bgr
        self._failed: _FailedLoad | None = None
        self._stays_warm, self._was_forked, self._loading = False, False, threading.RLock()
        self._loaded = self._load(Bundle.open(folder))
        _detectors.add(self)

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
        """Check the bundle, start an engine on each device, and check those against the bundle's self-test.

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

    def _load(self, bundle: Bundle, running: LoadedBundle | None = None) -> LoadedBundle:
        """Start engines for a bundle. The `running` ones are kept if the graph is the same, as after `calibrate`."""
        check(
            bundle.inspects or not self.where,
            f"{bundle.folder} does not look at each patch, so it can't say where. Export it with --inspect.",
        )
        rule, preprocessing = DecisionRule(bundle.manifest, self.top, self._review), bundle.manifest.preprocessing
        is_same_graph = running and running.bundle.graph_id == bundle.graph_id
        if running and is_same_graph and running.bundle.manifest.preprocessing == preprocessing:
            return LoadedBundle(bundle, rule, running.batcher)
        device, engine, options, outputs = self.choice
        self.pool.start(self.pool.size if options.throughput else 1)
        loader = Loader(preprocessing, self.pool)
        engines = ServingPool(bundle, device, engine, options, loader, outputs)
        if self._stays_warm:
            engines.warm_up()
        return LoadedBundle(bundle, rule, Batcher(loader, engines))

    def refresh(self) -> bool:
        """Switch to the bundle that is in the folder now, if it is another one. Returns whether it did.

        Calls that are under way end with the old bundle. If the new one does not load, the old one stays in use,
        `refresh_failure` says why, and a later call tries again.
        """
        with self._loading:
            folder, failed, stamp = self.bundle.folder, self._failed, _stamp(self.bundle.folder)
            pause = failed.pause if failed and failed.stamp == stamp else 0
            if failed and time.monotonic() < failed.time + pause:
                return False
            try:
                if BUNDLES.stated_checksum(folder) == self.bundle.checksum:
                    self._failed = None
                    return False
                self._loaded, self._failed = self._load(Bundle.open(folder), self._running()), None
            except Exception as error:  # whatever is wrong with the new bundle, the old one can go on
                if (cause := cause_of(error)) != self.refresh_failure:
                    log.warning("%s does not load now, so the earlier bundle stays in use: %s", folder, cause)
                pause = min(2 * pause or RETRY_SECONDS, LONGEST_RETRY_SECONDS)
                self._failed = _FailedLoad(cause, stamp, time.monotonic(), pause)
                return False
            log.info("%s has changed. New photos are scored with revision %s.", folder, self.bundle.revision)
            return True

    def _running(self) -> LoadedBundle:
        """In a forked process the engines and the decode workers are started again, when they are first needed."""
        if self._was_forked:
            with self._loading:
                if self._was_forked:
                    check(
                        not any(each.gpu or each.name == "pytorch" for each in self._loaded.batcher.engines.engines),
                        "this detector was loaded before the process forked, which CUDA and PyTorch do not survive. "
                        "Call Detector.load in each worker process instead.",
                    )
                    inherited, self.pool = self.pool, DecodePool(self.pool.size)
                    self.pool.memory_limit = inherited.memory_limit
                    self._loaded, self._was_forked = self._load(self.bundle), False
        return self._loaded

    def _after_fork(self) -> None:
        """A fork copies the engines without their threads. Using one would hang, and so would freeing it at exit."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._loaded))
        self._was_forked, self._loading = True, threading.RLock()

    @property
    def bundle(self) -> Bundle:
        return self._loaded.bundle

    @property
    def rule(self) -> DecisionRule:
        return self._loaded.rule

    @property
    def loader(self) -> Loader:
        return self._running().batcher.loader

    @property
    def engines(self) -> list[Engine]:
        return self._running().batcher.engines.engines

    @property
    def refresh_failure(self) -> str:
        """Why the bundle in the folder did not load at the last `refresh`. It is empty if it did."""
        return failed.cause if (failed := self._failed) else ""

    @property
    def engine_failure(self) -> str:
        """Why no engine is running now. It is empty while one is."""
        return self._loaded.batcher.engines.failure

    @property
    def where(self) -> bool:
        return UNFAMILIAR in self.choice.outputs

    @property
    def batch_size(self) -> int:
        return self._running().batcher.engines.batch_size

    @property
    def classes(self) -> tuple[str, ...]:
        return self.bundle.manifest.classes

    @property
    def threshold(self) -> float:
        return self.bundle.manifest.calibration.threshold

    @property
    def revision(self) -> str:
        """Names the bundle that scores new photos. Each result has the revision that gave it."""
        return self.bundle.revision

    def describe(self) -> dict[str, str]:
        """The engine, device and precision really used."""
        return dict(self._running().batcher.engines.description)

    def predict(
        self, photos: Source | Iterable[Source], *, boxes: Iterable[Any] | None = None, bgr: bool | None = None
    ) -> list[Result]:
        """A result for each photo: a path, encoded bytes, an open file, a PIL image, an array or a torch tensor.

        A photo that can't be read gets the verdict "error"; nothing is raised. With `boxes`, there is a result for
        each of those, photo by photo. A box is left, top, right and bottom, in pixels or as shares of the photo.
        """
        if boxes is not None:
            return self._predict_boxes(as_many(photos), checked, bgr) if (checked := [*map(as_box, boxes)]) else []
        return [result for scored in self.score(photos, bgr=bgr) for result in self.results(scored)]

    def _predict_boxes(self, photos: Iterable[Source], boxes: list[Box], bgr: bool | None) -> list[Result]:
        """Several photos are decoded at a time, while the crops of earlier ones are scored."""
        named, sources = tee(self._taken(photos, isinstance(photos, list | tuple), bgr))
        cut = threaded_map(lambda photo: self.crops(photo[1], boxes), sources, self.pool.size, self.pool.size)
        results = chain.from_iterable(map(self.results, self.score(chain.from_iterable(cut), settled=True, bgr=False)))
        paths = (path for path, _ in named for _ in boxes)
        return [replace(result, path=path) for result, path in zip(results, paths, strict=True)]

    def crops(self, photo: Source, boxes: Sequence[Box]) -> list[Any]:
        """Those parts of a photo, to be scored as photos. One that can't be had is a Failure, which gets an error."""
        return cut_out(photo, boxes, self._running().bundle.manifest.preprocessing, self.pool)

    def stream(self, photos: Source | Iterable[Source], *, bgr: bool | None = None) -> Iterator[Result]:
        """As `predict`, lazily, in memory that does not grow with the number of photos.

        An iterator is read on another thread, so that a frame is answered at once however long the next one takes.
        """
        many = as_many(photos)
        if isinstance(many, list | tuple):
            batches = self.score(many, bgr=bgr)
        else:
            loaded, alone = self._running(), ([pair] for pair in self._taken(many, False, bgr))
            batches = as_they_come(loaded.submit, alone, loaded.batcher.window)
        for scored in batches:
            yield from self.results(scored)

    def score(
        self, photos: Source | Iterable[Source], settled: bool = False, bgr: bool | None = None
    ) -> Iterator[ScoredBatch]:
        """The graph's own outputs, a full batch at a time.

        An iterator's photos are copied as they come, unless the caller knows that they are `settled` and won't change.
        """
        many, loaded = as_many(photos), self._running()
        size = loaded.batcher.engines.batch_size
        taken = self._taken(many, settled or isinstance(many, list | tuple), bgr)
        return in_order(loaded.submit, batched(taken, size, strict=False), loaded.batcher.window // size)

    def submit(self, photos: Sequence[Source], bgr: bool | None = None) -> list[Future[ScoredBatch]]:
        """Start on some photos, which must not change meanwhile. Calls that overlap share batches.

        One bundle scores them all, a batch for each future.
        """
        loaded, taken = self._running(), self._taken(photos, True, bgr)
        return list(map(loaded.submit, batched(taken, loaded.batcher.engines.batch_size, strict=False)))

    def _taken(self, photos: Iterable[Source], settled: bool, bgr: bool | None) -> Iterator[tuple[str | None, Any]]:
        """Each photo's path, if it has one, and its source."""
        started, flips = time.time(), self.bgr if bgr is None else bgr
        for photo in photos:
            source = from_bgr(photo) if flips else photo
            yield path_of(photo), source if settled else captured(source, started)

    def results(self, scored: ScoredBatch) -> list[Result]:
        rows = list(zip(scored.paths, scored.failures, strict=True))
        readable, revision = [path for path, failure in rows if not failure], scored.bundle.revision
        judged = iter(scored.rule(readable, scored.outputs, revision) if scored.outputs else ())
        return [
            Result(path, "error", error=failure.cause, revision=revision) if failure else next(judged)
            for path, failure in rows
        ]

    def warm_up(self) -> None:
        """Compile and allocate now, so that no later batch waits. `refresh` then does so before it switches."""
        engines, self._stays_warm = self._running().batcher.engines, True
        self.pool.start(self.pool.size)
        engines.warm_up()

    def close(self) -> None:
        """Stop the decode workers. Dropping the detector does too."""
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stamp(folder: Path) -> object:
    """A value that changes whenever a file in the folder does."""
    with suppress(OSError):
        statuses = {path.name: path.lstat() for path in folder.iterdir()}
        return {name: (each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in statuses.items()}
    return {}


def _after_fork() -> None:
    for detector in _detectors:
        detector._after_fork()


_detectors: weakref.WeakSet[Detector] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
