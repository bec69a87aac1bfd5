"""Paths to rows, in one process."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from fobor.bundle.bundle import Bundle
from fobor.bundle.storage import digest
from fobor.inputs.photos.depth import SIXTEEN_BITS
from fobor.runtime.detector import Detector
from fobor.runtime.results import DecisionRule
from fobor.serving.drift import DriftMonitor
from fobor.serving.rows import Row, stamp_of, to_row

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


@dataclass(frozen=True)
class Scorer:
    """What turns paths into rows: a detector here, or detectors on a cluster."""

    rows: Callable[[Iterable[str], DriftMonitor], Iterator[list[Row]]]
    used: Callable[[], dict[str, str]]
    run: str
    rule: DecisionRule
    detector: Detector | None = None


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


def score_rows(detector: Detector, paths: Iterable[str], drift: DriftMonitor | None = None) -> Iterator[list[Row]]:
    """Rows, a batch at a time. A file's stamp is taken before it is read, so a change during the read shows later."""
    stamps: deque[str] = deque()

    def stamped() -> Iterator[str]:
        for path in paths:
            stamps.append(stamp_of(path))
            yield path

    run = ""
    for scored in detector.score(stamped(), settled=True):
        run = run or run_id(scored.bundle, scored.rule)
        if drift:
            drift.observe(scored)
        rows = [to_row(result, run, stamps.popleft()) for result in detector.results(scored)]
        for row, failure in zip(rows, scored.failures, strict=True):
            if failure and not failure.lasting:
                row["stamp"] = None
        yield rows
