"""A threshold with all that it was set from, as a bundle stores it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fobor.calib.threshold import fit_threshold, photos_needed, promise
from fobor.errors import check

DEFAULT_ACCEPT = 0.95
FEWEST_UNKNOWN = 5


@dataclass(frozen=True)
class Goal:
    """Either the share of known photos that should pass, or the most unknown ones that may."""

    accept: float | None = None
    max_false_accept: float | None = None
    per_class: bool | None = None

    def __post_init__(self) -> None:
        accept, most = self.accept, self.max_false_accept
        check(accept is None or most is None, "--accept and --max-false-accept both set the threshold. Pass one.")
        check(
            accept is None or 0.5 <= accept <= 0.9999,
            f"accept is {accept}. Use a share from 0.5 to 0.9999, such as 0.95.",
        )
        check(
            most is None or 0.0001 <= most <= 0.5,
            f"max-false-accept is {most}. Use a share from 0.0001 to 0.5, such as 0.05.",
        )
        check(
            most is None or not self.per_class,
            "--per-class sets each threshold by a class's known photos, and --max-false-accept by unknown ones. "
            "Pass one.",
        )

    def over(self, earlier: Goal) -> Goal:
        """This goal, with what it leaves open taken from the `earlier` one."""
        if self.max_false_accept is not None:
            return self
        per_class = earlier.per_class if self.per_class is None else self.per_class
        if self.accept is None and not (per_class and earlier.max_false_accept):
            return replace(earlier, per_class=per_class)
        return Goal(self.accept, None, per_class)


class Scored(NamedTuple):
    """Photos as a head that had not seen them scored them. `photos` is how many of them are distinct."""

    scores: np.ndarray
    probabilities: np.ndarray
    photos: int


@dataclass(frozen=True)
class Calibration:
    """The threshold, and the scores of known photos that it came from.

    `margins` are those photos' log odds of the best class over the second. `expected` is the share of new known
    photos that should pass, between `low` and `high` with 90% confidence. Of `unknown_photos` examples of unknowns,
    each scored as if new, `unknown_passed` pass.
    """

    accept: float
    threshold: float
    scores: tuple[float, ...]
    margins: tuple[float, ...]
    source: str
    photos: int
    expected: float
    low: float
    high: float
    class_thresholds: dict[str, float] = field(default_factory=dict)
    per_class: bool = False
    max_false_accept: float | None = None
    known_passed: int | None = None
    unknown_photos: int = 0
    unknown_passed: int = 0

    def __post_init__(self) -> None:
        check(bool(self.scores) and len(self.scores) == len(self.margins), "the calibration scores are incomplete")
        check(all(map(math.isfinite, (self.threshold, *self.scores))), "the calibration scores are not finite")

    @property
    def goal(self) -> Goal:
        if self.max_false_accept:
            return Goal(max_false_accept=self.max_false_accept)
        return Goal(self.accept, per_class=self.per_class or bool(self.class_thresholds))

    def thresholds(self, classes: Sequence[str]) -> np.ndarray:
        """One for each class."""
        return np.array([self.class_thresholds.get(name, self.threshold) for name in classes])

    def passes(self, scored: Scored, classes: Sequence[str]) -> np.ndarray:
        return scored.scores >= self.thresholds(classes)[scored.probabilities.argmax(1)]


def margins(probabilities: np.ndarray) -> np.ndarray:
    """The log odds of the best class over the second. [B, C] -> [B]."""
    padded = np.pad(probabilities, ((0, 0), (0, 1))).clip(1e-30)
    second, best = np.partition(padded, -2, axis=1)[:, -2:].T
    return np.log(best) - np.log(second)


def calibration_from(
    known: Scored, unknown: Scored | None, classes: Sequence[str], goal: Goal, source: str, floor: float = -math.inf
) -> Calibration:
    """No threshold is set below `floor`."""
    scores, accept = known.scores.astype(float), goal.accept or DEFAULT_ACCEPT
    if goal.max_false_accept:
        check(
            unknown is not None and unknown.photos >= FEWEST_UNKNOWN,
            f"--max-false-accept needs at least {FEWEST_UNKNOWN} distinct examples of unknowns, and "
            f"{photos_needed(1 - goal.max_false_accept)} or more are better. Pass --unknown DIR.",
        )
        assert unknown
        value = max(floor, -fit_threshold(-unknown.scores, 1 - goal.max_false_accept, unknown.photos).value)
        accept = float(np.clip(np.mean(scores >= value), 0.001, 0.999).round(3))
        overall = promise(value, accept, known.photos)
    elif (overall := fit_threshold(scores, accept, known.photos)).value < floor:
        overall = promise(floor, min(accept, float(np.mean(scores >= floor))), known.photos)
    best, distinct_share = known.probabilities.argmax(1), known.photos / len(scores)
    ample = np.flatnonzero(np.bincount(best) * distinct_share >= photos_needed(accept)) if goal.per_class else ()
    calibration = Calibration(
        accept,
        overall.value,
        tuple(scores.tolist()),
        tuple(margins(known.probabilities).tolist()),
        source,
        known.photos,
        overall.expected,
        overall.low,
        overall.high,
        {classes[int(label)]: max(floor, fit_threshold(scores[best == label], accept).value) for label in ample},
        bool(goal.per_class),
        goal.max_false_accept,
    )
    return replace(
        calibration,
        known_passed=int(calibration.passes(known, classes).sum()),
        unknown_photos=len(unknown.scores) if unknown else 0,
        unknown_passed=int(calibration.passes(unknown, classes).sum()) if unknown else 0,
    )
