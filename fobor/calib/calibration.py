"""A threshold with all that it was set from, as a bundle stores it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fobor.calib.threshold import FEWEST_OBSERVATIONS, coverage_interval, fit_threshold, photos_needed
from fobor.errors import check
from fobor.head.ops import NUMPY

DEFAULT_ACCEPT, LEAST_ACCEPT = 0.95, 0.5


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
            accept is None or LEAST_ACCEPT <= accept <= 0.9999,
            f"accept is {accept}. Use a share from {LEAST_ACCEPT} to 0.9999, such as 0.95.",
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


@dataclass(frozen=True)
class Scores:
    """Some photos' scores, and their classes' `logits` [N, C]. The `weights` of one observation add up to 1."""

    values: np.ndarray
    logits: np.ndarray
    weights: np.ndarray

    @classmethod
    def blank(cls, count: int, classes: int) -> Scores:
        return cls(np.zeros(count), np.zeros((count, classes), np.float32), np.zeros(count))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray) -> Scores:
        return Scores(self.values[rows], self.logits[rows], self.weights[rows])

    def including(self, rows: np.ndarray, other: Scores) -> Scores:
        """With `other` in the place of those rows."""
        new = self[np.arange(len(self))]
        new.values[rows], new.logits[rows], new.weights[rows] = other.values, other.logits, other.weights
        return new

    @property
    def labels(self) -> np.ndarray:
        return self.logits.argmax(1)

    @property
    def observations(self) -> int:
        return round(self.weights.sum())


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
        return Goal(max_false_accept=self.max_false_accept) if self.max_false_accept else self.goal_by_known

    @property
    def goal_by_known(self) -> Goal:
        """The goal as a share of known photos, which holds the threshold in place with no examples of unknowns."""
        return Goal(max(self.accept, LEAST_ACCEPT), per_class=self.per_class or bool(self.class_thresholds))

    def thresholds(self, classes: Sequence[str]) -> np.ndarray:
        """One for each class."""
        return np.array([self.class_thresholds.get(name, self.threshold) for name in classes])

    def passes(self, scores: Scores, classes: Sequence[str]) -> np.ndarray:
        return scores.values >= self.thresholds(classes)[scores.labels]


def margins(probabilities: np.ndarray) -> np.ndarray:
    """The log odds of the best class over the second. [B, C] -> [B]."""
    padded = np.pad(probabilities, ((0, 0), (0, 1))).clip(1e-30)
    second, best = np.partition(padded, -2, axis=1)[:, -2:].T
    return np.log(best) - np.log(second)


def calibration_from(
    known: Scores, unknown: Scores, classes: Sequence[str], goal: Goal, source: str, floor: float = -math.inf
) -> Calibration:
    """`unknown` may be empty. `source` says which photos the `known` ones are. No threshold is set below `floor`."""
    if goal.max_false_accept:
        check(
            unknown.observations >= FEWEST_OBSERVATIONS,
            f"--max-false-accept needs at least {FEWEST_OBSERVATIONS} distinct examples of unknowns, and "
            f"{photos_needed(1 - goal.max_false_accept)} or more are better. Pass --unknown DIR.",
        )
        threshold = -fit_threshold(-unknown.values, 1 - goal.max_false_accept, unknown.weights)
    else:
        threshold = fit_threshold(known.values, goal.accept or DEFAULT_ACCEPT, known.weights)
    passing = float(np.clip(np.average(known.values >= max(threshold, floor), weights=known.weights), 0.001, 0.999))
    accept = round(passing, 3) if goal.max_false_accept else goal.accept or DEFAULT_ACCEPT
    by_class = {name: known[known.labels == label] for label, name in enumerate(classes) if goal.per_class}
    calibration = Calibration(
        accept,
        max(threshold, floor),
        tuple(known.values.tolist()),
        tuple(margins(NUMPY.softmax(known.logits)).tolist()),
        source,
        known.observations,
        *coverage_interval(min(accept, passing) if floor > threshold else accept, known.observations),
        class_thresholds={
            name: max(fit_threshold(own.values, accept, own.weights), floor)
            for name, own in by_class.items()
            if own.observations >= photos_needed(accept)
        },
        per_class=bool(goal.per_class),
        max_false_accept=goal.max_false_accept,
        unknown_photos=len(unknown),
    )
    passed = (int(calibration.passes(scores, classes).sum()) for scores in (known, unknown))
    return replace(calibration, known_passed=next(passed), unknown_passed=next(passed))
