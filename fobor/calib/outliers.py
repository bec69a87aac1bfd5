"""Photos that plainly do not belong to their class, such as a black frame or a misfiled one.

A photo is judged by its held-out total for its own class, against the median and the median absolute deviation (Hampel,
1974). Bad photos hide one another, since each is scored by a head that has learned the rest. So the low ones are first
scored again by a head that has learned none of them, as in least trimmed squares (Rousseeuw, 1984). The photos of a
class's second look have close neighbours in one another, and so stay in that head.
"""

import numpy as np

from fobor.calib.cross_validation import CrossValidation, fit_spaces, terms_of
from fobor.calib.fusion import fit_fusion
from fobor.calib.observations import SIGNIFICANCE
from fobor.head.forward import Head

# A photo is scored again if it lies this many deviations below the median, and is among the quarter of the photos that
# are furthest from any neighbour.
LOW = 1.5
# Of normal values: the standard deviation over the median absolute deviation, and the second's efficiency.
MAD_SCALE, MAD_EFFICIENCY = 1.4826, 0.37


def find_outliers(
    validation: CrossValidation, head: Head, weights: np.ndarray, rows: np.ndarray, terms: np.ndarray
) -> np.ndarray:
    """A mask of the support set's outliers, with their views. `terms` are those of the known photos in `rows`."""
    from scipy.special import stdtrit

    support, terms = validation.support, terms.copy()
    labels, leads = support.labels[rows], validation.leads[rows]

    def standardised(usual: np.ndarray) -> np.ndarray:
        fusion = fit_fusion(head, terms[usual & leads], labels[usual & leads], terms[:0])
        totals = ((terms[np.arange(len(rows)), :, labels] - fusion.centres) * fusion.weights.T[labels]).sum(1)
        # A class that is low as a whole is only varied, so its photos are judged beside their own median.
        medians = {label: np.median(totals[leads & (labels == label)]) for label in np.unique(labels)}
        deviations = totals - np.minimum([medians[label] for label in labels], np.median(totals[leads]))
        return deviations / (MAD_SCALE * np.median(abs(deviations[leads])) + 1e-12)

    is_apart = validation.gaps[rows] > np.percentile(validation.gaps[rows[leads]], 75)
    if not (low := is_apart & (standardised(np.ones(len(rows), bool)) < -LOW)).any():
        return np.zeros(len(support), bool)
    trimmed = fit_spaces(head, support, weights * ~np.isin(support.originals, rows[low]))
    terms[low] = terms_of(trimmed, support[rows[low]])
    limit = stdtrit(MAD_EFFICIENCY * leads.sum(), SIGNIFICANCE / leads.sum())
    return np.isin(support.originals, rows[low & (standardised(~low) < limit)])
