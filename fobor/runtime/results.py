"""What is said about one photo, and how a graph's outputs become that."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from fobor.bundle.bundle import UNFAMILIAR, Manifest
from fobor.calib.calibration import margins
from fobor.errors import check
from fobor.inputs.photos.boxes import Box
from fobor.runtime.engines.base import Outputs
from fobor.runtime.regions import as_map, worst_box

Verdict = Literal["known", "unknown", "review", "error"]
MAX_TOP = 100
NOT_FINITE = "its score is not finite. Export with --precision fp32."


@dataclass(frozen=True, slots=True)
class Result:
    """The answer for one photo. `label` is the best class, for an unknown photo too. A higher `score` is more known.

    `percentile` is the share of known photos, 0 to 100, that score lower. `top` holds the best classes with their
    probabilities, if more than one was asked for. An error has only its `path`, `error` and `revision`.

    Where they were asked for, `map` says how unfamiliar each place is, row by row. A usual known photo's stays
    under 1. `box` is the worst region's left, top, right and bottom, as shares of the photo.

    `revision` names the bundle that gave the result.
    """

    path: str | None
    verdict: Verdict
    label: str | None = None
    score: float | None = None
    percentile: float | None = None
    error: str | None = None
    top: tuple[tuple[str, float], ...] = ()
    box: Box | None = None
    map: tuple[tuple[float, ...], ...] | None = None
    revision: str | None = field(default=None, compare=False)


class DecisionRule:
    """Compares scores with the bundle's threshold.

    With `review`, about that share of known photos gets the verdict "review": half for being nearest the threshold,
    and half for being most torn between two classes. The bounds come from the bundle, not from the photos at hand.
    """

    def __init__(self, manifest: Manifest, top: int = 1, review: float = 0.0) -> None:
        check(1 <= top <= MAX_TOP, f"top is {top}. Use 1 to {MAX_TOP}.")
        check(0 <= review < 1, f"the review rate is {review}. Use a share from 0 to below 1, such as 0.05.")
        calibration = manifest.calibration
        self.classes, self.top, self.review = manifest.classes, min(top, len(manifest.classes)), review
        self.thresholds = calibration.thresholds(self.classes)
        self.region = manifest.preprocessing.region
        self.known = np.sort(calibration.scores)
        self.near, self.torn = 0.0, 0.0
        if review:
            has_other_classes = len(self.classes) > 1
            share = review / 2 if has_other_classes else review
            clearances = np.array(calibration.scores) - calibration.threshold
            self.near = np.quantile(np.abs(clearances), share)
            # Photos near the threshold are often torn too, so the second half comes from the others.
            if has_other_classes and len(others := np.array(calibration.margins)[clearances >= self.near]):
                self.torn = np.quantile(others, min(1, share * len(clearances) / len(others)))

    def __call__(self, paths: list[str | None], outputs: Outputs, revision: str | None = None) -> list[Result]:
        scores, probabilities = outputs["score"].astype(float), outputs["probabilities"]
        best = probabilities.argmax(1)
        clearance = scores - self.thresholds[best]
        verdicts = np.where(clearance >= 0, "known", "unknown")
        if self.review:
            is_torn = (clearance >= 0) & (margins(probabilities) < self.torn)
            verdicts[(np.abs(clearance) < self.near) | is_torn] = "review"
        percentiles = (100 * np.searchsorted(self.known, scores) / len(self.known)).round(1)
        finite = np.isfinite(scores) & np.isfinite(probabilities).all(1)
        columns = (array.tolist() for array in (verdicts, best, scores, percentiles))
        results = []
        for row, (path, verdict, label, score, percentile) in enumerate(zip(paths, *columns, strict=True)):
            if not finite[row]:
                results.append(Result(path, "error", error=NOT_FINITE, revision=revision))
                continue
            name, top = self.classes[label], self._top(probabilities[row])
            box, grid = self._where(outputs[UNFAMILIAR][row]) if UNFAMILIAR in outputs else (None, None)
            results.append(Result(path, verdict, name, score, percentile, None, top, box, grid, revision))
        return results

    def _where(self, values: np.ndarray) -> tuple[Box, tuple[tuple[float, ...], ...]]:
        grid = as_map(values)
        return worst_box(grid, self.region), tuple(map(tuple, grid.round(2).tolist()))

    def _top(self, probabilities: np.ndarray) -> tuple[tuple[str, float], ...]:
        order = np.argsort(-probabilities, kind="stable")[: self.top] if self.top > 1 else ()
        return tuple((self.classes[label], float(probabilities[label])) for label in order)
