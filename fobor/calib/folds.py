"""Splitting known photos so that each can be scored by something that has not seen it, nor a near copy of it."""

import numpy as np

FOLDS = 8
BURST_CORRELATION = 0.97
BLOCK = 1024


def find_bursts(thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A group number for each photo. One joins the first earlier group of its class whose first photo it nearly is."""
    flat = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    flat -= flat.mean(1, keepdims=True)
    flat /= np.linalg.norm(flat, axis=1, keepdims=True) + 1e-6
    groups = np.arange(len(flat))
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        for start in range(0, len(members), BLOCK):
            alike = flat[members[start : start + BLOCK]] @ flat[members[: start + BLOCK]].T > BURST_CORRELATION
            for row, photo in enumerate(members[start : start + BLOCK]):
                earlier = members[: start + row][alike[row, : start + row]]
                groups[photo] = next((other for other in earlier if groups[other] == other), photo)
    return groups


def assign_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A fold for each photo, or -1 in a class that can't spare one.

    Neighbours in file order share a fold, since they often come from one shoot.
    """
    folds = np.full(len(labels), -1)
    start = 0
    for label in np.unique(labels):
        members = labels == label
        distinct, places = np.unique(groups[members], return_inverse=True)
        if len(distinct) > 1:
            used = min(FOLDS, len(distinct))
            folds[members] = (start + places * used // len(distinct)) % FOLDS
            start += used
    return folds
