"""A threshold that passes a chosen share of new known photos, and how sure that is.

Of n held-out scores, the k-th lowest passes a share of new ones that follows Beta(n + 1 - k, k), whatever their
distribution. So the threshold stands at rank (n + 1)(1 - accept), lower than the plain quantile.
"""

import math
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.9


@dataclass(frozen=True)
class Threshold:
    """`expected`, `low` and `high` are what the ranks alone can promise of the share that passes."""

    value: float
    expected: float
    low: float
    high: float


def photos_needed(accept: float) -> int:
    """With fewer, even the lowest score is too high a threshold."""
    return math.ceil(accept / (1 - accept) - 1e-9)


def fit_threshold(scores: np.ndarray, accept: float, independent: int | None = None) -> Threshold:
    """`independent` is the number of distinct photos, where some scores come from near copies."""
    count = independent or len(scores)
    rank = (count + 1) * (1 - accept)
    if rank >= 1:
        # Averaging the order statistics around that rank (Harrell and Davis) steadies it.
        value = np.sort(scores) @ np.diff(_beta_cdf(rank, count + 1 - rank, np.linspace(0, 1, len(scores) + 1)))
    else:
        # Too few photos: go below the lowest, as far as an exponential tail of this spread would need.
        value = scores.min() + (scores.std(ddof=1) if len(scores) > 1 else 0) * math.log(rank)
    rank = min(max(rank, 1), count)
    low, high = share_interval(count + 1 - rank, rank)
    return Threshold(float(value), 1 - rank / (count + 1), low, high)


def share_interval(hits: float, misses: float) -> tuple[float, float]:
    """The central 90% of Beta(hits, misses)."""
    shares = np.linspace(0, 1, 2001)
    low, high = np.interp([(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], _beta_cdf(hits, misses, shares), shares)
    return float(low), float(high)


def _beta_cdf(a: float, b: float, at: np.ndarray) -> np.ndarray:
    edges = np.linspace(0, 1, 20_001)
    middles = (edges[1:] + edges[:-1]) / 2
    logs = (a - 1) * np.log(middles) + (b - 1) * np.log1p(-middles)
    mass = np.concatenate([[0], np.exp(logs - logs.max()).cumsum()])
    return np.interp(at, edges, mass / mass[-1])
