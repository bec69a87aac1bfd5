"""Paths to rows, in one process."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from fobor.runtime.batch.rows import Row, stamp_of, to_row
from fobor.runtime.bundle import Bundle
from fobor.runtime.detector import Detector
from fobor.runtime.results import DecisionRule
from fobor.storage import digest


@dataclass(frozen=True)
class Scorer:
    """What turns paths into rows: a detector here, or detectors on a cluster."""

    rows: Callable[[Iterable[str]], Iterator[list[Row]]]
    used: Callable[[], dict[str, str]]
    run: str
    top: int


def run_id(bundle: Bundle, rule: DecisionRule) -> str:
    """All that decides a row, apart from the photo. The letter keeps a spreadsheet from reading it as a number."""
    manifest = bundle.manifest
    return (
        "r"
        + digest(
            bundle.graph_id,
            manifest.classes,
            manifest.preprocessing,
            manifest.calibration,
            rule.top,
            float(rule.review),
        )[:11]
    )


def score_rows(detector: Detector, paths: Iterable[str]) -> Iterator[list[Row]]:
    """Rows, a batch at a time. A file's stamp is taken before it is read, so a change during the read shows later."""
    run = run_id(detector.bundle, detector.rule)
    stamps: deque[str] = deque()

    def stamped() -> Iterator[str]:
        for path in paths:
            stamps.append(stamp_of(path))
            yield path

    for scored in detector.score(stamped(), settled=True):
        rows = [to_row(result, run, stamps.popleft()) for result in detector.results(scored)]
        for row, failure in zip(rows, scored.failures, strict=True):
            if failure and not failure.lasting:
                row["stamp"] = None
        yield rows
