"""A threshold that passes a chosen share of new known photos, and how sure that is.

The k-th lowest of n held-out scores turns away k / (n + 1) of new ones on average, whatever their distribution (Vovk et
al., 2005). Among a few dozen scores it swings widely, and below the lowest it says nothing. So it is averaged with the
prediction limit of a normal distribution, which counts for as many scores as the ranks need to reach that share.
"""

import math

import numpy as np

CONFIDENCE = 0.9
# Fewer observations than this say too little about the spread of new ones to set a threshold by.
FEWEST_OBSERVATIONS = 5


def photos_needed(accept: float) -> int:
    """With fewer, even the lowest score is too high a threshold, and it rests on the normal estimate."""
    return math.ceil(accept / (1 - accept) - 1e-9)


def fit_threshold(scores: np.ndarray, accept: float, weights: np.ndarray | None = None) -> float:
    """The scores of one observation have `weights` that add up to 1."""
    from scipy.special import stdtrit

    order = np.argsort(scores)
    scores, weights = scores[order].astype(float), (np.ones(len(scores)) if weights is None else weights[order])
    count = max(weights.sum(), 2)
    mean = np.average(scores, weights=weights)
    deviation = math.sqrt(np.average((scores - mean) ** 2, weights=weights) * (count + 1) / (count - 1))
    # Where the ranks stop short of the share, the normal distribution gives the rest of the way.
    reached = max(1 - accept, 1 / (count + 1))
    normal, normal_reached = mean + stdtrit(count - 1, [1 - accept, reached]) * deviation
    by_rank = np.interp((count + 1) * reached, weights.cumsum() + (1 - weights) / 2, scores) + normal - normal_reached
    return float(np.average([by_rank, normal], weights=[count, photos_needed(accept)]))


def coverage_interval(accept: float, count: int) -> tuple[float, float, float]:
    """The share of new known photos that should pass, by the ranks alone, and its lowest and highest likely values.

    The share that passes the k-th lowest of n scores follows Beta(n + 1 - k, k), whatever their distribution.
    """
    rank = min(max((count + 1) * (1 - accept), 1), count)
    return 1 - rank / (count + 1), *_beta_interval(count + 1 - rank, rank)


def count_interval(hits: int, total: int) -> tuple[float, float]:
    """Jeffreys's 90% interval for the share behind `hits` of `total`."""
    low, high = _beta_interval(hits + 0.5, total - hits + 0.5)
    return low if hits else 0.0, high if hits < total else 1.0


def _beta_interval(first: float, second: float) -> tuple[float, float]:
    from scipy.special import betaincinv

    low, high = betaincinv(first, second, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)
