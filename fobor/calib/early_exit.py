"""Which photos the scout may pass alone, so that the large encoder never sees them. This makes the head a cascade.

As in Viola and Jones's cascade (2001), a cheap stage settles the easy cases, which here are the plainly known photos.
The scout turns nothing away. Its bar is set above what unknown photos are likely to score, and a held-out photo's best
total among the other classes stands in for an unknown photo's. Amounts are in deviations of the known photos' scores.
"""

from dataclasses import replace

import numpy as np

from fobor.calib.calibration import DEFAULT_ACCEPT
from fobor.calib.fusion import fit_fusion
from fobor.calib.threshold import photos_needed
from fobor.head.forward import Head, fuse, leaves
from fobor.head.ops import NUMPY
from fobor.head.tensors import EarlyExit, Fusion

# The bar starts above this share of the stand-ins.
STAND_INS_BELOW = 0.7
# It rises by this many times what the scout lacks of the whole head's distance from the stand-ins. A large lack marks
# a task whose differences are too fine for the scout, and there real unknowns come nearer than other classes do.
LACK_WEIGHT = 1.5
# And by this much over the number of other classes, since a few of them say little about how near an unknown may come.
FEW_CLASSES = 2.0
# The best class must lead the second by this much, or the large encoder names the photo.
LEAST_LEAD = 1.0
# The lowest known photos always get the whole head, so that the threshold is set among its scores.
MOST_LEAVING = 0.9
# The scout takes this share of the large encoder's time, so it saves none unless more of the known photos leave.
SCOUT_COST = 0.13


def fit_early_exit(head: Head, terms: np.ndarray, labels: np.ndarray, unknown: np.ndarray) -> EarlyExit:
    """`head` has its fusion. The rest are as for `fit_fusion`. It is empty where the scout would not pay."""
    columns = np.isin(head.spec.terms, head.scout_terms)
    if not columns.any() or head.spec.classes < 2 or len(labels) < photos_needed(DEFAULT_ACCEPT):
        return EarlyExit()
    alone = replace(head, spec=replace(head.spec, terms=head.scout_terms))
    fusion = fit_fusion(alone, terms[:, columns], labels, unknown[:, columns])
    scores, stand_ins = _totals(terms[:, columns], fusion, labels)
    whole_scores, whole_stand_ins = _totals(terms, head.fusion, labels)
    if (covariance := np.cov(scores, whole_scores, bias=True)[0, 1]) <= 0:
        return EarlyExit()

    mean, deviation = scores.mean(), scores.std()
    distance = (mean - np.median(stand_ins)) / deviation
    lack = max(0, (whole_scores.mean() - np.median(whole_stand_ins)) / whole_scores.std() - distance)
    margin = LACK_WEIGHT * lack + FEW_CLASSES / (head.spec.classes - 1)
    least = max(
        np.quantile(stand_ins, STAND_INS_BELOW) + margin * deviation,
        np.quantile(scores, 1 - MOST_LEAVING),
        fuse(NUMPY, unknown[:, columns], fusion).terms.sum(1).max(initial=-np.inf),  # no example may leave
    )
    # A photo that leaves gets the score that the whole head would most likely give it, by a straight line's fit.
    slope = covariance / deviation**2
    offset = whole_scores.mean() - slope * mean
    centres, weights = np.zeros_like(head.fusion.centres), np.zeros_like(head.fusion.weights)
    weights[columns] = slope * fusion.weights
    centres[columns] = fusion.centres - offset / weights[:, 0].sum()
    bars = EarlyExit(
        centres,
        weights,
        sharpness=(fusion.sharpness / slope).astype(np.float32),
        least_score=np.array([slope * least + offset], np.float32),
        least_lead=(LEAST_LEAD * deviation * fusion.sharpness).astype(np.float32),
    )
    return bars if leaves(NUMPY, fuse(NUMPY, terms, bars), bars).mean() > SCOUT_COST else EarlyExit()


def _totals(terms: np.ndarray, fusion: Fusion, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each photo's score, and its best total among the classes other than its own."""
    totals = fuse(NUMPY, terms, fusion).class_logits / fusion.sharpness
    return totals.max(1), totals.max(1, where=labels[:, None] != np.arange(totals.shape[1]), initial=-np.inf)
