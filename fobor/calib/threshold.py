"""A threshold that passes a chosen share of new known photos, and how sure that is.

Of n held-out scores, the k-th lowest passes a share of new ones that follows Beta(n + 1 - k, k), whatever their
distribution. At rank (n + 1)(1 - accept) that share is right on average, but short about half the time, so the
threshold stands half a standard deviation of the rank lower.
"""

import math
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.9
MARGIN = 0.5
GRID = 20_000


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
        rank = max(1, rank - MARGIN * math.sqrt(count * accept * (1 - accept)))
        value = np.quantile(scores, rank / (count + 1), method="weibull")
    else:
        # Too few photos: go below the lowest, as far as an exponential tail of this spread would need.
        value = scores.min() + (scores.std(ddof=1) if len(scores) > 1 else 0) * math.log(rank)
    rank = min(max(rank, 1), count)
    low, high = share_interval(count + 1 - rank, rank)
    return Threshold(float(value), 1 - rank / (count + 1), low, high)


def share_interval(hits: float, misses: float) -> tuple[float, float]:
    """The central 90% of Beta(hits, misses)."""
    shares = (np.arange(GRID) + 0.5) / GRID
    logs = (hits - 1) * np.log(shares) + (misses - 1) * np.log1p(-shares)
    mass = np.exp(logs - logs.max()).cumsum()
    low, high = shares[np.searchsorted(mass / mass[-1], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])]
    return float(low), float(high)
