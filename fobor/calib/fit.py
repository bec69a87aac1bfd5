"""The fit stage: from a support set to a head, held-out scores and a threshold.

`export`, `teach`, `calibrate` and the study all come through `fit`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fobor.calib.calibration import Calibration, Goal, Scored, calibration_from
from fobor.calib.copies import BURST_DISTANCE, pairwise_distances
from fobor.calib.cross_fitting import Splitter, fit_terms, terms_of
from fobor.calib.fusion import fit_fusion
from fobor.calib.outliers import centre_and_deviation, find_suspects
from fobor.calib.support import Role, Support
from fobor.head.forward import Head, ScoreOutput, fuse
from fobor.head.ops import NUMPY
from fobor.head.scores import SCORES
from fobor.head.spaces import SPACES
from fobor.head.spec import UNKNOWN
from fobor.head.terms import TERMS

SYNTHETIC = (Role.SYNTHETIC, Role.SYNTHETIC_TEST)
# A class really looks like a synthetic picture that lies as near to one of its photos as this share of photos lie to
# their own nearest neighbours, or half as far as an augmented view lies from its photo.
RESEMBLANCE = 0.75
# However many near copies a photo has, only this many have a say in the threshold.
MOST_COPIES = 3
FEWEST_VALIDATING = 5
# To turn synthetic pictures away, the threshold may rise until it passes only this share of the known photos.
LEAST_PASSING = 0.5
NEAREST_OF = 2048
# A held-out head lacks one of a class's n photos. That lowers its scores by about HANDICAP * (1 / n - 1 / AMPLE)
# deviations, up to the most given, and by nothing that counts once n is ample.
HANDICAP, AMPLE, MOST_HANDICAP = 2.2, 12, 0.45


@dataclass(frozen=True)
class Fit:
    """`known` are the photos that set the threshold, and `rows` the same photos in the support set.

    `unknown` are the examples of unknowns. The lists hold names: of photos that do not seem to belong to their class,
    of validation photos that repeat training ones, and of synthetic pictures that are `passing`. The threshold may have
    been `raised` above those, at the cost of some known photos.
    """

    head: Head
    calibration: Calibration
    rows: Support
    known: Scored
    unknown: Scored | None
    suspects: list[str]
    repeats: list[str]
    passing: list[str]
    raised: bool


def fit(
    support: Support,
    head: Head,
    classes: Sequence[str],
    goal: Goal,
    *,
    keep_suspects: bool = False,
    keep_head: bool = False,
    unknown: Scored | None = None,
    terms: Collection[str] | None = None,
) -> Fit:
    """`head` brings the model's tensors, and may be one that was fitted before. With `keep_head` it stays as it is.

    `unknown` are scores of unknown photos to count in place of the support set's examples. `terms` limits a
    weighted score to some of its terms.
    """
    support = _without_resembled(support.ordered())
    splitter = Splitter(support)
    suspects = np.zeros(len(support), bool)
    if SCORES[head.spec.score].weighted:
        head = head if keep_head else _unfitted(head, support, terms or SCORES[head.spec.score].terms)
        head, rows, values, suspects = _fit_weighted(splitter, head, keep_suspects, keep_head)
        held_out = fuse(NUMPY, values, head.fusion).served(NUMPY)
        source = "cross-fitted" if splitter.can_hold_out else "views"
        if splitter.can_hold_out and head.spec.classes > 1:
            held_out["score"] += _handicaps(support, rows, held_out["score"])
    else:
        rows = np.flatnonzero(support.photos(Role.TRAINING, Role.UNKNOWN))
        held_out, source = outputs_of(head, support[rows]), "cross-fitted"

    validating, repeats = _validating(splitter)
    counted = (support.roles[rows] == Role.TRAINING) & (keep_suspects | ~suspects[rows])
    if len(validating):
        # Taught photos have their say too, since the validation photos were chosen before those were needed.
        counted &= support.lessons[rows] > support.lessons[validating].max()
        source = "site" if support.roles[validating[0]] == Role.SITE else "val"
        fresh = outputs_of(head, support[validating])
        held_out = {name: np.concatenate([values, fresh[name]]) for name, values in held_out.items()}
        rows, counted = np.r_[rows, validating], np.r_[counted, np.ones(len(validating), bool)]
    if source != "views":
        counted &= _places_in_groups(splitter.groups[rows]) < MOST_COPIES

    def scored(chosen: np.ndarray) -> Scored:
        distinct = len(np.unique(splitter.groups[rows[chosen]]))
        return Scored(held_out["score"][chosen], held_out["probabilities"][chosen], distinct)

    examples = support.roles[rows] == Role.UNKNOWN
    known, unknown = scored(counted), unknown or (scored(examples) if examples.any() else None)
    asked = calibration_from(known, unknown, classes, goal, source)
    calibration, passing = _above_synthetic(asked, support, head, known, unknown, classes, goal)
    named = support.names[suspects & (support.views == 0)].tolist()
    raised = calibration.known_passed != asked.known_passed
    return Fit(head, calibration, support[rows[counted]], known, unknown, named, repeats, passing, raised)


def outputs_of(head: Head, support: Support) -> dict[str, np.ndarray]:
    """What the served graph gives for the photos of some rows."""
    if SCORES[head.spec.score].weighted:
        return fuse(NUMPY, terms_of(head, support), head.fusion).served(NUMPY)
    terms = NUMPY.stack([support.measured[name] for name in head.spec.terms])
    return ScoreOutput(terms, support.measured["logits"] * head.spec.logit_scale).served(NUMPY)


def scored_by(head: Head, support: Support) -> Scored:
    outputs = outputs_of(head, support)
    return Scored(outputs["score"], outputs["probabilities"], len(support))


def _fit_weighted(
    splitter: Splitter, head: Head, keep_suspects: bool, keep_head: bool
) -> tuple[Head, np.ndarray, np.ndarray, np.ndarray]:
    """The head, the held-out rows with their terms, and a mask of the suspects."""
    support = splitter.support
    given = np.array([(head.text_rows >= 0) | bool(TERMS[name].space) for name in head.spec.terms])
    learned = np.isin(support.roles, (Role.TRAINING, Role.UNKNOWN, Role.SYNTHETIC))
    rows, terms = splitter.held_out_terms(head, learned)
    known, labels = support.roles[rows] == Role.TRAINING, support.labels[rows]

    suspects = np.zeros(len(support), bool)
    if splitter.can_hold_out:
        own = np.where(given.T[labels[known]], terms[known, :, labels[known]], np.nan)
        groups = splitter.groups[rows[known]]
        suspects = np.isin(splitter.groups, groups[find_suspects(own, groups)])
        for label in np.unique(support.labels[suspects]):  # a class is judged by its other photos, so it needs some
            members = (support.labels == label) & (support.roles == Role.TRAINING)
            suspects[members] &= len(np.unique(splitter.groups[members & ~suspects])) >= 2
    if suspects.any() and not keep_suspects:
        known &= ~suspects[rows]
        # A person who teaches a photo means it, however odd it is, so it is only kept out of the threshold.
        if (left_out := suspects & (support.lessons == 0)).any():
            learned &= ~left_out
            _, terms = splitter.held_out_terms(head, learned)
    if not keep_head:
        unknown = terms[support.roles[rows] == Role.UNKNOWN]
        weights = fit_fusion(terms[known], labels[known], head.spec.terms, given, unknown)
        tensors = {name: array.astype(np.float32) for name, array in weights.items()}
        head = fit_terms(Head.of(head.spec, head.tensors | tensors), support[learned])
    return head, rows, terms, suspects


def _handicaps(support: Support, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """What the shipped head would add to each held-out score, for having all of its class's photos.

    It is the votes among rival classes that gain by those, so one class has no handicap to speak of.
    """
    known, sizes = support.roles[rows] == Role.TRAINING, np.bincount(support.labels[support.photos(Role.TRAINING)])
    deviations = (HANDICAP * (1 / sizes[support.labels[rows]] - 1 / AMPLE)).clip(0, MOST_HANDICAP)
    return known * deviations * centre_and_deviation(scores[known])[1]


def _unfitted(head: Head, support: Support, terms: Collection[str]) -> Head:
    """The head with the model's tensors alone, and with those of the `terms` that this support set can give."""
    # A lone class still has the synthetic pictures to be told from. To `local`, a blank frame has no odd patch.
    texts, has_rivals = int((head.text_rows >= 0).sum()), head.spec.classes > 1 or (support.labels == UNKNOWN).any()

    def usable(name: str) -> bool:
        term = TERMS[name]
        if term.space:
            return term.space in support.spaces and bool(has_rivals or not term.discriminates)
        return name in support.measured and texts > term.discriminates

    spec = replace(head.spec, terms=tuple(filter(usable, terms)))
    return Head.of(spec, {name: x for name, x in head.tensors.items() if name.partition("_")[0] not in SPACES})


def _without_resembled(support: Support) -> Support:
    """Without the synthetic pictures that a class really looks like, as an empty belt looks like a blank frame."""
    synthetic, splitter = np.flatnonzero(support.photos(*SYNTHETIC)), Splitter(support)
    photos = np.flatnonzero(support.photos(Role.TRAINING))
    if not len(synthetic):
        return support
    sample, features = photos[:NEAREST_OF], splitter.features
    between = pairwise_distances(features[sample], features[photos])
    between[np.arange(len(sample)), np.arange(len(sample))] = np.inf
    reach = max(splitter.crop_distance / 2, np.quantile(between.min(1), RESEMBLANCE) if len(photos) > 1 else 0)
    near = pairwise_distances(features[synthetic], features[photos]) < reach
    # One stray black frame does not make a class look like that.
    sizes = np.bincount(support.labels[photos].clip(0))
    counts = np.stack([np.bincount(support.labels[photos[row]].clip(0), minlength=len(sizes)) for row in near])
    resembled = (counts >= np.minimum(3, sizes).clip(1)).any(1)
    return support[~np.isin(np.arange(len(support)), synthetic[resembled])]


def _validating(splitter: Splitter) -> tuple[np.ndarray, list[str]]:
    """The rows that set the threshold in place of the training photos, and the names of those that repeat one."""
    support, features = splitter.support, splitter.features
    role = Role.SITE if support.photos(Role.SITE).any() else Role.VALIDATION
    rows = np.flatnonzero(support.photos(role))
    repeats = repeats_training(splitter, features[rows])
    usable = (~repeats).sum() >= min(FEWEST_VALIDATING, len(rows))
    return rows[~repeats & usable], support.names[rows[repeats]].tolist()


def repeats_training(splitter: Splitter, features: np.ndarray) -> np.ndarray:
    """A mask of the `features` that are near copies of a training photo, which a head has as good as seen."""
    support = splitter.support
    photos = np.flatnonzero(support.photos(Role.TRAINING))
    if not len(features):
        return np.zeros(0, bool)
    distances = pairwise_distances(features, splitter.features[photos])
    nearest = photos[distances.argmin(1)]
    # A copy is far nearer to its photo than that photo, or the usual one, is to any independent one.
    apart = pairwise_distances(splitter.features[nearest], splitter.features[photos])
    apart[splitter.groups[nearest][:, None] == splitter.groups[photos]] = np.inf
    gaps = apart.min(1)
    if (alone := np.isinf(gaps)).all():
        return distances.min(1) < BURST_DISTANCE * splitter.crop_distance
    limits = np.where(alone, BURST_DISTANCE * splitter.crop_distance, gaps.clip(max=np.median(gaps[~alone])) / 2)
    return distances.min(1) < limits


def _places_in_groups(groups: np.ndarray) -> np.ndarray:
    """0 for the first row of each group, 1 for its second, and so on."""
    order = np.argsort(groups, kind="stable")
    places = np.empty(len(groups), int)
    places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return places


def _above_synthetic(
    calibration: Calibration,
    support: Support,
    head: Head,
    known: Scored,
    unknown: Scored | None,
    classes: Sequence[str],
    goal: Goal,
) -> tuple[Calibration, list[str]]:
    """The threshold, raised above the synthetic pictures if need be, and the names of any that still pass."""
    source = calibration.source
    if not len(synthetic := support[support.photos(*SYNTHETIC)]):
        return calibration, []
    tried = scored_by(head, synthetic)
    if calibration.passes(tried, classes).any() and SCORES[head.spec.score].weighted:
        floor = float(tried.scores.max() + 0.05 * known.scores.std())
        raised = calibration_from(known, unknown, classes, goal, source, floor)
        # A threshold from altered copies is a guess, so the synthetic pictures are the better evidence.
        if source == "views" or raised.passes(known, classes).mean() >= LEAST_PASSING:
            calibration = raised
    return calibration, synthetic.names[calibration.passes(tried, classes)].tolist()
