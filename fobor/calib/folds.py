"""Splitting photos so that each can be scored by something that has seen neither it nor a near copy of it."""

import numpy as np


def assign_folds(labels: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """One of `count` folds for each photo, or -1 in a class that can't spare one.

    Each class's groups are dealt out in turn, so that a fold takes as little from any class as it can. A group that
    has several classes, as one picture's boxes may, stays in the fold that it was first dealt.
    """
    folds = np.full(len(labels), -1)
    dealt: dict[int, int] = {}
    for label in np.unique(labels):
        members = labels == label
        distinct, places = np.unique(groups[members], return_inverse=True)
        if len(distinct) > 1:
            own = np.array([dealt.setdefault(group, len(dealt) % count) for group in distinct])
            folds[members] = own[places] if count == 1 or len(set(own)) > 1 else -1
    return folds
