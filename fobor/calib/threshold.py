"""A threshold that passes a chosen share of new known photos, and how sure that is.

A conformal threshold (Vovk et al., 2005) is one of the few lowest held-out scores. It is right on average, but among
a few dozen photos it swings widely, and every swing downward lets many unknown photos in. So two steadier estimates of
the same quantile are blended: Harrell and Davis's (1982), which averages the neighbouring ranks, and the prediction
limit of a normal distribution. The second counts for less the more scores lie in the tail.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fobor.calib.outliers import winsorise

CONFIDENCE = 0.9
# The normal estimate counts for half where this many scores lie below the threshold.
NORMAL_WEIGHT = 5
# Known scores have a longer low tail than a normal distribution, so their deviation is as rough as that of this share
# of as many normal ones.
FREEDOM_SHARE = 0.3
GRID = 20_000


@dataclass(frozen=True)
class Threshold:
    """`expected`, `low` and `high` are what the ranks alone can promise of the share that passes."""

    value: float
    expected: float
    low: float
    high: float


def photos_needed(accept: float) -> int:
    """With fewer, even the lowest score is too high a threshold, and it rests on the normal estimate."""
    return math.ceil(accept / (1 - accept) - 1e-9)


def fit_threshold(scores: np.ndarray, accept: float, independent: int | None = None) -> Threshold:
    """`independent` is the number of distinct photos, where some scores come from near copies."""
    count, share = independent or len(scores), 1 - accept
    ordered = winsorise(np.sort(scores).astype(float))
    mass = _beta_cdf(np.linspace(0, 1, len(ordered) + 1), (count + 1) * share, (count + 1) * accept)
    by_rank = np.diff(mass) @ ordered
    deviation = ordered.std(ddof=1) * math.sqrt(1 + 1 / count) if len(ordered) > 1 else 0
    normal = (
        ordered.mean()
        + _student_quantile(share, max(np.clip(count - 1, 2, 4), FREEDOM_SHARE * (count - 1))) * deviation
    )
    weight = 1 / (1 + (count * share / NORMAL_WEIGHT) ** 2)
    return promise(float(weight * normal + (1 - weight) * by_rank), accept, count)


def promise(value: float, accept: float, count: int) -> Threshold:
    """The share that passes the k-th lowest of n scores follows Beta(n + 1 - k, k), whatever their distribution."""
    rank = min(max((count + 1) * (1 - accept), 1), count)
    return Threshold(value, 1 - rank / (count + 1), *_beta_interval(count + 1 - rank, rank))


def count_interval(hits: int, total: int) -> tuple[float, float]:
    """Jeffreys's 90% interval for the share behind `hits` of `total`."""
    low, high = _beta_interval(hits + 0.5, total - hits + 0.5)
    return low if hits else 0.0, high if hits < total else 1.0


def _beta_grid(first: float, second: float) -> tuple[np.ndarray, np.ndarray]:
    """Shares from 0 to 1, and the mass of Beta(first, second) below each."""
    edges = np.linspace(0, 1, GRID + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    # Each cell's integral of x^(first - 1) is exact, since that has a pole at 0 where `first` is below 1.
    logs = first * np.log(edges[1:]) + np.log1p(-((edges[:-1] / edges[1:]) ** first))
    logs += (second - 1) * np.log1p(-middles)
    mass = np.exp(logs - logs.max()).cumsum()
    return edges, np.r_[0, mass / mass[-1]]


def _beta_cdf(shares: np.ndarray, first: float, second: float) -> np.ndarray:
    return np.interp(shares, *_beta_grid(first, second))


def _beta_interval(first: float, second: float) -> tuple[float, float]:
    shares, mass = _beta_grid(first, second)
    low, high = np.interp([(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], mass, shares)
    return float(low), float(high)


def _student_quantile(share: float, freedom: float) -> float:
    """Of Student's t, by the Cornish-Fisher expansion."""
    z = NormalDist().inv_cdf(share)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
