"""The step between sources and sinks: captures in, rows out."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from fobor.bundle.bundle import Bundle
from fobor.inputs.photos.depth import SIXTEEN_BITS
from fobor.runtime.detector import Detector, ScoredBatch
from fobor.runtime.results import DecisionRule, Result
from fobor.serving.captures import Capture
from fobor.serving.rows import Row, to_row
from fobor.system.files import digest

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
    """A row, with its `pixels` if it is a frame's. It is not new if the result file has it already."""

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
            # An error that may pass, such as a network share being away, gets no stamp, so --resume tries it again.
            row = to_row(result, run, None if failure and not failure.lasting else capture.stamp)
            row |= {"path": capture.path, "frame": capture.frame, "seconds": capture.seconds, "time": capture.time}
            if not (result.error and capture.is_early):
                outcomes.append(Outcome(row, capture.pixels))
        yield Batch(outcomes, scored)
