"""Whether a lesson does harm: the new head beside the old one, on what the bundle knew before."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fobor.calib.calibration import Goal, calibration_from
from fobor.calib.cross_validation import CrossValidation
from fobor.calib.fit import Fit
from fobor.calib.support import SYNTHETIC_ROLES, Role
from fobor.teaching.refit import Refit

# A lesson does harm if it costs more than this share of the known photos, or lets this much more of the unknown pass.
MOST_KNOWN_LOST, MOST_UNKNOWN_GAINED = 0.05, 0.08
# A stray lies this many times further from every other photo of its class than photos usually do. One may be a rare
# look of the class. Several, each unlike the others too, are photos of other things, and open the class to anything.
STRAY_GAP = 3


class Change(NamedTuple):
    """Of `total` photos, how many passed `before` a lesson and how many pass `after` it."""

    before: float
    after: float
    total: int

    def worsens(self, direction: int, limit: float) -> bool:
        """One photo may always cross the threshold, since some photo lies right at it."""
        return direction * (self.after - self.before) > limit * self.total + 1


@dataclass(frozen=True)
class LessonCheck:
    """Counts of the bundle's earlier `known` photos and `examples` of unknowns, each scored as if new.

    Most bundles have few examples, so the known photos also serve as `stand_ins` for unknowns. A stand-in's score lies
    anywhere between its photo's own and its best for another class, or with one class, a synthetic picture's.
    They are no guide once the lesson's own examples have shown what unknowns are like, which `shows_unknowns` says.
    `doubtful` names the lesson's photos that disagree most with their labels, and `strays` those unlike any other.
    """

    known: Change
    examples: Change
    stand_ins: Change
    shows_unknowns: bool
    doubtful: tuple[str, ...]
    strays: tuple[str, ...]

    @classmethod
    def of(cls, before: Refit, after: Refit, goal: Goal, lesson: int) -> LessonCheck:
        """Both thresholds are set for the same `goal`, so that only the lesson is judged."""
        rows = _rows_in_both(before, after)
        known = before.fit.known[rows[0]]
        examples = before.fit.examples[rows[0]]
        shared = [name for name in before.classes if name in after.classes]
        counts = []
        for side, own in zip((before, after), rows, strict=True):
            clearances = _clearances(side, goal)[own]
            # A stand-in near the threshold is below the scout's bar, so it is the whole head that scores it.
            whole = side.fit.whole.values[own]
            reach, above = whole - _far_scores(side, shared)[own], clearances + whole - side.fit.scores.values[own]
            stand_ins = np.clip(above / reach.clip(1e-9), 0, 1)[known].sum()
            counts.append([int((clearances[known] >= 0).sum()), int((clearances[examples] >= 0).sum()), stand_ins])
        totals = int(known.sum()), int(examples.sum()), int(known.sum())
        on_known, on_examples, on_stand_ins = map(Change, *counts, totals, strict=True)

        fit = after.fit
        new, clearances = (fit.support.lessons == lesson) & (fit.support.views == 0), _clearances(after, goal)
        unknown = new & (fit.support.roles == Role.UNKNOWN)
        shows_unknowns = unknown.any() and np.median(clearances[unknown]) < 0
        gaps = CrossValidation(fit.support).gaps
        is_old_class = np.isin((*after.classes, ""), shared)[fit.support.labels]
        usual = np.median(earlier) if len(earlier := gaps[~new & (gaps > 0)]) else np.inf
        strays = fit.support.names[new & is_old_class & (clearances < 0) & (gaps > STRAY_GAP * usual)]
        doubtful = _doubtful(fit, clearances, np.flatnonzero(new))
        return cls(on_known, on_examples, on_stand_ins, bool(shows_unknowns), doubtful, tuple(strays))

    @property
    def harms(self) -> list[str]:
        """What gets worse, if anything does."""
        unknown = [self.examples] if self.shows_unknowns else [self.examples, self.stand_ins]
        found = {
            "fewer known photos would pass": self.known.worsens(-1, MOST_KNOWN_LOST),
            "more unknown photos would pass": any(change.worsens(1, MOST_UNKNOWN_GAINED) for change in unknown),
            f"{len(self.strays)} of its photos are like nothing else in their class": len(self.strays) > 1,
        }
        return [harm for harm, applies in found.items() if applies]

    def lines(self) -> list[str]:
        kinds = {"earlier known photos": self.known, "earlier examples of unknowns": self.examples}
        lines = [
            f"Of the bundle's {total} {kind}, {before} passed before this lesson and {after} pass after it."
            for kind, (before, after, total) in kinds.items()
            if total
        ]
        before, after, total = self.stand_ins
        if total and not self.shows_unknowns:
            lines.append(f"Of stand-ins for unknown photos, {before / total:.0%} passed and {after / total:.0%} pass.")
        return lines


def _rows_in_both(before: Refit, after: Refit) -> tuple[np.ndarray, np.ndarray]:
    """In each fit, the rows of the photos that both have held out under the same label."""
    places = []
    for side in (before, after):
        support, names = side.fit.support, (*side.classes, None)
        rows = np.flatnonzero(side.fit.scores.weights > 0)
        places.append({(support.keys[row], support.views[row], names[support.labels[row]]): row for row in rows})
    shared = [photo for photo in places[0] if photo in places[1]]
    return np.array([places[0][photo] for photo in shared], int), np.array([places[1][photo] for photo in shared], int)


def _clearances(side: Refit, goal: Goal) -> np.ndarray:
    """How far each row's score lies above the threshold."""
    fit = side.fit
    calibration = calibration_from(fit.scores[fit.known], fit.scores[fit.examples], side.classes, goal, "", fit.floor)
    return fit.scores.values - calibration.thresholds(side.classes)[fit.scores.labels]


def _far_scores(side: Refit, classes: list[str]) -> np.ndarray:
    """Each row's second best total among those classes."""
    fit = side.fit
    if len(classes) < 2:
        synthetic = fit.scores.values[fit.support.photos(*SYNTHETIC_ROLES)]
        return np.full(len(fit.support), synthetic.max(initial=-np.inf))
    totals = fit.whole.logits[:, np.isin(side.classes, classes)] / fit.head.fusion.sharpness
    return np.partition(totals, -2)[:, -2]


def _doubtful(fit: Fit, clearances: np.ndarray, new: np.ndarray) -> tuple[str, ...]:
    """Those of the `new` rows that get a wrong answer when held out, the worst first, or failing that, all of them."""
    unknown = fit.support.roles == Role.UNKNOWN
    doubt = np.where(unknown, clearances, -clearances)
    wrong = new[(doubt > 0)[new] | (fit.outliers | ~unknown & (fit.scores.labels != fit.support.labels))[new]]
    return tuple(fit.support.names[sorted(wrong if len(wrong) else new, key=lambda row: -doubt[row])])
