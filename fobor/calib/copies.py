"""Finding near copies: bursts, frames of one clip, and mirrored, turned or recoloured copies of one picture.

No fixed likeness marks a copy, because different parts under one camera are more alike than a photo is to its own
mirror image. What marks copies is that they are far closer to one another than the photos of their class usually are.
"""

import numpy as np

# Photos are copies where they are closer than this share of their class's median distance. Independent photos seldom
# come that close, and holding a few of them out together costs little.
COPY_DISTANCE = 0.62
# Frames of a burst are closer than this share of the distance from a photo to an augmented view of it.
BURST_DISTANCE = 0.12
FEWEST_BURSTS = 4
# A cluster this large is a second camera or a variant of the class, not one picture, so it is searched in its turn.
SCENE_PHOTOS, SCENE_SHARE = 5, 0.25


def find_copies(features: np.ndarray, labels: np.ndarray, crop_distance: float = 0.0) -> np.ndarray:
    """A group number for each photo, shared by near copies. The groups do not depend on the order of the rows.

    `crop_distance` is the usual distance from a photo to an augmented view of it, or 0 if that is not known.
    """
    groups = np.arange(len(features))
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        groups[members] = members[_group(pairwise_distances(features[members]), BURST_DISTANCE * crop_distance)]
    return groups


def pairwise_distances(x: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
    """From each row of `x` to each row of `y`, which is `x` unless given."""
    centre = x.mean(0)  # which keeps float32 precise for rows that are nearly the same
    x, y = x - centre, (x if y is None else y) - centre
    return np.sqrt(((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T).clip(0))


def _group(distances: np.ndarray, burst: float) -> np.ndarray:
    """For each photo of one class, the first photo of its group."""
    # A long burst must not set the usual distance, so each counts once.
    distinct = np.unique(_cluster(distances, burst))
    if len(distinct) < FEWEST_BURSTS:
        distinct = np.arange(len(distances))
    groups = _cluster(distances, COPY_DISTANCE * _median(distances[np.ix_(distinct, distinct)]))
    for group, size in zip(*np.unique(groups[distinct], return_counts=True), strict=True):
        members = np.flatnonzero(groups == group)
        inner = distances[np.ix_(members, members)]
        if size >= SCENE_PHOTOS and SCENE_SHARE * len(distinct) < size < len(distinct) and _median(inner) > burst:
            groups[members] = members[_group(inner, burst)]
    return groups


def _median(distances: np.ndarray) -> float:
    return float(np.median(distances[np.triu_indices(len(distances), 1)])) if len(distances) > 1 else 0.0


def _cluster(distances: np.ndarray, limit: float) -> np.ndarray:
    """Average-linkage clusters (Sokal and Michener, 1958) closer than `limit`, each named by its first member."""
    count = len(distances)
    distances, sizes, groups, every = distances.astype(float), np.ones(count), np.arange(count), np.arange(count)
    np.fill_diagonal(distances, np.inf)
    while True:
        nearest = distances.argmin(1)
        # Clusters that are each other's nearest can all be joined in one round, to the same result.
        firsts = every[(nearest[nearest] == every) & (every < nearest) & (distances[every, nearest] < limit)]
        if not len(firsts):
            return groups
        for first, second in zip(firsts, nearest[firsts], strict=True):
            joined = np.average(distances[[first, second]], 0, sizes[[first, second]])
            distances[first] = distances[:, first] = joined
            distances[second] = distances[:, second] = np.inf
            sizes[first] += sizes[second]
            groups[groups == second] = first
