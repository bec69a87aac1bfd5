"""From a support set to a head, held-out scores and a threshold."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fobor.calib.calibration import Calibration, Goal, Scores, calibration_from
from fobor.calib.cross_validation import FOLDS, CrossValidation, fit_spaces, terms_of
from fobor.calib.early_exit import fit_early_exit
from fobor.calib.fusion import fit_fusion
from fobor.calib.observations import pairwise_distances
from fobor.calib.outliers import find_outliers
from fobor.calib.support import SYNTHETIC_ROLES, Role, Support
from fobor.calib.threshold import FEWEST_OBSERVATIONS
from fobor.head.forward import Head, ScoreOutput, decide
from fobor.head.ops import NUMPY
from fobor.head.spec import UNKNOWN
from fobor.head.tensors import EarlyExit
from fobor.head.terms import TERMS
from fobor.head.whitening import class_means

# A fair sample has about one correction for 20 other photos. Up to this many for each count in full.
MOST_CORRECTIONS = 0.1
# The threshold stays this many of the known photos' deviations above the synthetic pictures, to allow for rounding.
SYNTHETIC_MARGIN = 0.05


@dataclass(frozen=True)
class Fit:
    """`scores` has a row for each row of `support`, as a head that had not seen it scored it.

    `whole` is the same as if no photo left early. Then come masks, the first of the photos that `left`.
    The `known` photos set the threshold. `outliers` do not seem to belong to their class, and those `set_aside` are not
    learned. `repeats` are validation photos that copy training photos. A row with no weight could not be held out.
    No threshold lies below `floor`, which turns the synthetic pictures away.
    """

    head: Head
    calibration: Calibration
    support: Support
    scores: Scores
    whole: Scores
    left: np.ndarray
    known: np.ndarray
    outliers: np.ndarray
    set_aside: np.ndarray
    repeats: np.ndarray
    floor: float

    @property
    def raised(self) -> bool:
        """Whether the threshold had to rise above the goal's."""
        return self.calibration.threshold <= self.floor

    @property
    def examples(self) -> np.ndarray:
        return self.support.examples

    def passes(self, classes: tuple[str, ...]) -> np.ndarray:
        return self.calibration.passes(self.scores, classes)


def fit(
    support: Support,
    head: Head,
    classes: tuple[str, ...],
    goal: Goal,
    *,
    keep_outliers: bool = False,
    keep_head: bool = False,
    unknown: Scores | None = None,
) -> Fit:
    """`head` brings the model's tensors and the terms to choose from. With `keep_head` only the threshold is fitted.

    `unknown` are scores of unknown photos to count in place of the support set's examples.
    """
    support = _without_resembled(support.ordered())
    validation, outliers = CrossValidation(support), np.zeros(len(support), bool)
    say = validation.weights * _correction_weights(support)
    if head.learns:
        head = head if keep_head else _with_usable_terms(head, support)
        head, held_out, outliers = _cross_validate(validation, head, say, keep_outliers, keep_head)

    def scored_by(head: Head) -> Scores:
        scores, unlearned = Scores.blank(len(support), len(classes)), [Role.VALIDATION, Role.SITE, *SYNTHETIC_ROLES]
        if head.learns:
            scores = scores.including(held_out.rows, held_out.scores(validation, head))
        else:
            unlearned += [Role.TRAINING, Role.UNKNOWN]
        if len(rows := np.flatnonzero(support.photos(*unlearned))):
            scores = scores.including(rows, scores_of(head, support[rows]))
        return replace(scores, weights=scores.weights * say)

    scores = scored_by(head)
    whole = scored_by(replace(head, exit=EarlyExit())) if head.exits_early else scores
    left = (scores.logits != whole.logits).any(1)
    scores, whole = validation.as_served(scores), validation.as_served(whole)
    known = (support.roles == Role.TRAINING) & (scores.weights > 0) & (keep_outliers | ~outliers)
    source = "cross-fitted" if validation.can_hold_out or not head.learns else "views"
    for role, name in ((Role.SITE, "site"), (Role.VALIDATION, "val")):
        if scores[chosen := support.photos(role) & ~validation.repeats].observations >= FEWEST_OBSERVATIONS:
            # Photos that were taught since have their say too, for these were chosen before they were needed.
            known, source = chosen | known & (support.lessons > support.lessons[chosen].max()), name
            break
    unknown = unknown or scores[support.examples]
    # Blank frames and noise never pass. That binds only for a threshold that is a guess, or an extreme goal.
    synthetic = scores.values[support.photos(*SYNTHETIC_ROLES) & head.learns]
    floor = synthetic.max(initial=-np.inf) + SYNTHETIC_MARGIN * scores.values[known].std()
    calibration = calibration_from(scores[known], unknown, classes, goal, source, float(floor))
    if source == "views":
        calibration = replace(calibration, photos=len(np.unique(validation.groups[known])))
    set_aside = _set_aside(support, outliers, keep_outliers)
    return Fit(
        head, calibration, support, scores, whole, left, known, outliers, set_aside, validation.repeats, float(floor)
    )


def scores_of(head: Head, support: Support) -> Scores:
    """What the served graph gives for the photos of some rows."""
    if head.learns:
        return _scores(decide(NUMPY, terms_of(head, support), head))
    terms = NUMPY.stack([support.measured[name] for name in head.spec.terms])
    return _scores(ScoreOutput(terms, support.measured["logits"] * head.spec.logit_scale))


def _scores(output: ScoreOutput) -> Scores:
    return Scores(output.terms.sum(1), output.class_logits, np.ones(len(output.terms)))


class _HeldOut(NamedTuple):
    """The `rows` that were held out, with their `terms`, and a mask of the `known` ones that the fusion counts."""

    rows: np.ndarray
    terms: np.ndarray
    known: np.ndarray

    def scores(self, validation: CrossValidation, head: Head) -> Scores:
        scores, labels = _scores(decide(NUMPY, self.terms, head)), validation.support.labels[self.rows]
        if not validation.can_hold_out:
            return scores
        # A held-out head lacks a share of each class, which costs a known photo about that share of a deviation.
        sizes = np.bincount(labels[labels >= 0], validation.weights[self.rows[labels >= 0]], head.spec.classes)
        bias = scores.values[self.known].std() / sizes[labels].clip(1, FOLDS)
        return replace(scores, values=scores.values + bias * (labels >= 0))


def _cross_validate(
    validation: CrossValidation, head: Head, say: np.ndarray, keep_outliers: bool, keep_head: bool
) -> tuple[Head, _HeldOut, np.ndarray]:
    """The fitted head, the rows that were held out, and a mask of the outliers."""
    support, outliers = validation.support, np.zeros(len(validation.support), bool)
    weights = validation.weights * np.isin(support.roles, (Role.TRAINING, Role.UNKNOWN, Role.SYNTHETIC))
    rows, terms = validation.held_out_terms(head, weights)
    known, labels = support.roles[rows] == Role.TRAINING, support.labels[rows]
    if validation.can_hold_out:
        outliers = find_outliers(validation, head, weights, rows[known], terms[known])
    if (set_aside := _set_aside(support, outliers, keep_outliers)).any():
        weights = weights * ~set_aside
        rows, terms = validation.held_out_terms(head, weights)
    known &= (validation.leads & (say > 0) & (keep_outliers | ~outliers))[rows]
    if not keep_head:
        examples = support.roles[rows] == Role.UNKNOWN
        head = replace(head, fusion=fit_fusion(head, terms[known], labels[known], terms[examples]))
        if validation.can_hold_out:
            head = replace(head, exit=fit_early_exit(head, terms[known], labels[known], terms[examples]))
        if head.scout_terms and not head.exits_early:  # The served graph then leaves the scout out.
            terms, head = terms[:, ~np.isin(head.spec.terms, head.scout_terms)], head.without_scout()
            head = replace(head, fusion=fit_fusion(head, terms[known], labels[known], terms[examples]))
        head = fit_spaces(head, support, weights)
    return head, _HeldOut(rows, terms, known), outliers


def _set_aside(support: Support, outliers: np.ndarray, keep_outliers: bool) -> np.ndarray:
    """A person who teaches a photo means it, however odd it is, so a taught outlier is still learned."""
    return outliers & (support.lessons == 0) & (not keep_outliers)


def _correction_weights(support: Support) -> np.ndarray:
    """Each row's say in the threshold, which is less than 1 for corrections where they are too many to be chance.

    People teach the photos that were turned away. Those are no fair sample, and would drag the threshold down.
    """
    taught = support.photos(Role.TRAINING) & (support.lessons > 0)
    corrections = (support.corrections > 0) & (support.roles == Role.TRAINING)
    allowed = MOST_CORRECTIONS * (taught & ~corrections).sum()
    return np.where(corrections, min(1, allowed / max(1, (taught & corrections).sum())), 1)


def _with_usable_terms(head: Head, support: Support) -> Head:
    """The head with those of its terms that this support set can give.

    A discriminative term needs something to tell a class from: another class, or in a space, any unknown.
    """
    has_others = head.spec.classes > 1 or (support.labels == UNKNOWN).any()

    def usable(name: str) -> bool:
        term = TERMS[name]
        if term.space:
            return term.space in support.spaces and bool(has_others or not term.discriminates)
        return name in support.measured and head.has_text(term).sum() > term.discriminates

    return Head(replace(head.spec, terms=tuple(filter(usable, head.spec.terms))), head.model)


def _without_resembled(support: Support) -> Support:
    """Without the synthetic pictures that lie within a class, as a blank frame does in a class for the empty belt."""
    known, features = (support.roles == Role.TRAINING) & (support.labels >= 0), support.spaces["global"]
    if not known.any() or not (synthetic := support.photos(*SYNTHETIC_ROLES)).any():
        return support
    labels = np.unique(support.labels[known], return_inverse=True)[1]
    means = class_means(features[known], labels)
    radius = np.median(np.linalg.norm(features[known] - means[labels], axis=1))
    synthetic[synthetic] = pairwise_distances(features[synthetic], means).min(1) < radius
    return support[~synthetic]
