"""The step between sources and sinks: captures in, rows out."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from fobor.bundle.bundle import Bundle
from fobor.head.ops import NUMPY
from fobor.inputs.photos.depth import SIXTEEN_BITS
from fobor.inputs.photos.worker import Failure
from fobor.runtime.detector import Detector, ScoredBatch
from fobor.runtime.results import DecisionRule, Result
from fobor.serving.captures import Capture
from fobor.serving.rows import Row, to_row
from fobor.system.files import digest
from fobor.system.streams import as_they_come

PREPROCESSING_FIELDS = ("size", "resize", "interpolation", "frame", "margin", "region")
CALIBRATION_FIELDS = (
    "accept",
    "threshold",
    "class_thresholds",
    "scores",
    "margins",
    "source",
    "photos",
    "expected",
    "low",
    "high",
)


class Outcome(NamedTuple):
    """A row, with its `pixels` if it is a frame's or a crop's. It is not new if the result file has it already."""

    row: Row
    pixels: np.ndarray | None = None
    is_new: bool = True


class Batch(NamedTuple):
    """What a sink is given. `scored` has the detector's own outputs, if it ran in this process."""

    outcomes: list[Outcome]
    scored: ScoredBatch | None = None

    @property
    def new_rows(self) -> list[Row]:
        return [outcome.row for outcome in self.outcomes if outcome.is_new]


# A sink is given every batch of a run, in order.
type Sink = Callable[[Batch], object]


def run_id(bundle: Bundle, rule: DecisionRule) -> str:
    """All that decides a row, apart from the photo. The letter keeps a spreadsheet from reading it as a number.

    The fields are listed by name, so that a new field of a manifest does not stop earlier results from resuming.
    The part before a hyphen stays the same when a bundle is taught or calibrated.
    """
    manifest = bundle.manifest
    preprocessing = {name: getattr(manifest.preprocessing, name) for name in PREPROCESSING_FIELDS}
    if manifest.preprocessing.levels != SIXTEEN_BITS:
        preprocessing["levels"] = manifest.preprocessing.levels
    calibration = {name: getattr(manifest.calibration, name) for name in CALIBRATION_FIELDS}
    run = digest(bundle.graph_id, manifest.classes, preprocessing, calibration, rule.top, float(rule.review))[:11]
    origin = manifest.origin
    return f"r{digest(origin, float(rule.review))[:11]}-{run[:8]}" if origin else f"r{run}"


def score(detector: Detector, captures: Iterable[Capture]) -> Iterator[Batch]:
    """The captures' rows, in their order. The last batch can be empty, so that sinks run while a source idles."""
    waiting: deque[Capture] = deque()

    def photos() -> Iterator[str | np.ndarray]:
        for capture in captures:
            waiting.append(capture)
            if not capture.error:
                yield capture.path if capture.pixels is None else capture.pixels

    run = ""
    for scored in chain(detector.score(photos(), settled=True, bgr=False), [None]):
        scorer = scored or detector  # the last turn has no batch, and gives the rows of any errors that still wait
        run, outcomes = run or run_id(scorer.bundle, scorer.rule), []
        answers = deque(zip(detector.results(scored), scored.failures, strict=True) if scored else ())
        while waiting and (answers or waiting[0].error):
            capture = waiting.popleft()
            result, failure = (Result(None, "error", error=capture.error), None) if capture.error else answers.popleft()
            outcomes += _outcome(capture, result, failure, run)
        yield Batch(outcomes, scored)


def score_items(detector: Detector, captures: Iterable[Capture]) -> Iterator[Batch]:
    """As `score`, but each row is given as soon as its capture's views are scored, while a thread reads on."""
    waiting: deque[Capture] = deque()

    def photos() -> Iterator[Any]:
        for capture in captures:
            waiting.append(capture)
            photo: Any = capture.path if capture.pixels is None else capture.pixels
            yield from [Failure(capture.error)] if capture.error else capture.views or [photo]

    run = run_id(detector.bundle, detector.rule)
    ahead = (sum(engine.workers for engine in detector.engines) + 2) * detector.batch_size
    batches = as_they_come(lambda photo: detector.submit([photo], bgr=False)[0], photos(), ahead)
    for first in batches:
        capture = waiting.popleft()
        scored = _averaged([first, *islice(batches, len(capture.views[1:]))])
        yield Batch(_outcome(capture, detector.results(scored)[0], scored.failures[0], run), scored)
    yield Batch([])


def _averaged(views: list[ScoredBatch]) -> ScoredBatch:
    """The best view, with the mean score and class logits of them all. The fit sets a threshold by the same means."""
    outputs = [view.outputs for view in views if view.outputs]
    if len(outputs) < 2:
        return views[0]
    logits = np.mean([np.log(each["probabilities"].clip(1e-30)) for each in outputs], 0)
    means = {"score": np.mean([each["score"] for each in outputs], 0), "probabilities": NUMPY.softmax(logits)}
    return replace(views[0], outputs=outputs[0] | means)


def _outcome(capture: Capture, result: Result, failure: Failure | None, run: str) -> list[Outcome]:
    """There is none for an error in a file that may still be being written."""
    # An error that may pass, such as a network share being away, gets no stamp, so --resume tries it again.
    row = to_row(result, run, None if failure and not failure.lasting else capture.stamp) | capture.columns
    row |= {"path": capture.path, "frame": capture.frame, "seconds": capture.seconds, "time": capture.time}
    return [] if result.error and capture.is_early else [Outcome(row, capture.pixels)]
