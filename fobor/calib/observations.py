"""Which photos count as one observation: the crops of one picture or item, near copies, or the frames of one clip.

No fixed likeness marks a copy, because different parts under one camera are more alike than a photo is to its own
mirror image. So each class is judged by its own spacing, which is how far its photos usually lie from their neighbours.
"""

import math
from collections.abc import Collection

import numpy as np

from fobor.head.whitening import class_means
from fobor.inputs.datasets.crops import item_of, origin_of

# Two photos are copies where they are closer than this share of their class's spacing. Separate photos seldom are, and
# nor are those of a class's second look, which lie as far from one another as the rest do.
COPY_DISTANCE = 0.6
# Photos that are closer than this share are often of one item or shoot. Each counts, but they are held out together,
# since a new photo will have no such neighbour.
SHOOT_DISTANCE = 0.75
# The spacing is measured to the neighbour that is this share of the way down the list. A tight cluster that holds more
# of a class than that is a camera or a variant, and one that holds less is a burst.
NEIGHBOUR_SHARE = 0.25
# The statistical tests of the fit find a clip or an outlier in about this share of the folders that have none.
SIGNIFICANCE = 0.01


def group_observations(
    features: np.ndarray, labels: np.ndarray, names: Collection[str], share: float = COPY_DISTANCE
) -> np.ndarray:
    """As `group_copies`, but crops go by their origin, whatever their likeness and their class.

    Items can be copies of one another too, as when a few parts are sent down the belt again and again.
    """
    origins = np.array([*map(origin_of, names)], str)
    _, firsts, numbers = np.unique(origins, return_index=True, return_inverse=True)
    groups, rest = firsts[numbers], np.flatnonzero(origins == "")
    groups[rest] = rest[group_copies(features[rest], labels[rest], share)]
    if len(views := np.flatnonzero([bool(item_of(name)) for name in names])):
        items, numbers = np.unique(groups[views], return_inverse=True)
        means = class_means(features[views], numbers)
        groups[views] = items[group_copies(means, labels[items], share, may_be_frames=False)][numbers]
    return groups


def group_copies(
    features: np.ndarray, labels: np.ndarray, share: float = COPY_DISTANCE, may_be_frames: bool = True
) -> np.ndarray:
    """For each photo, the row of the first photo of its observation. Give each class's rows in their files' order."""
    from scipy.sparse.csgraph import connected_components

    groups = np.arange(len(features))
    for label in np.unique(labels):
        if len(members := np.flatnonzero(labels == label)) > 1:
            distances = pairwise_distances(features[members])
            links = _copies(distances, share) | (may_be_frames and _consecutive_frames(distances))
            parts = connected_components(links, directed=False)[1]
            groups[members] = members[np.unique(parts, return_index=True)[1][parts]]
    return groups


def pairwise_distances(x: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
    """From each row of `x` to each row of `y`, which is `x` unless given."""
    centre = x.mean(0)  # which keeps float32 precise for rows that are nearly the same
    x, y = x - centre, (x if y is None else y) - centre
    return np.sqrt(((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T).clip(0))


def _copies(distances: np.ndarray, share: float) -> np.ndarray:
    """Links the photos of each average-linkage cluster (Sokal and Michener, 1958) that is tight enough."""
    from scipy.cluster.hierarchy import fcluster, linkage

    neighbour = math.ceil(NEIGHBOUR_SHARE * len(distances))
    spacing = np.median(np.partition(distances, neighbour)[:, neighbour])
    tree = linkage(distances[np.triu_indices(len(distances), 1)], "average")
    clusters = fcluster(tree, share * spacing, "distance")
    return clusters[:, None] == clusters


def _consecutive_frames(distances: np.ndarray) -> np.ndarray:
    """Links each photo to the next, if the photos are frames of a clip and the scene does not change between the two.

    Most frames lie between their neighbours, where of three separate photos any is as likely to. The test of that
    steps by two, which sees slow motion better, and does not take pairs of photos of one item for a clip.
    """
    from scipy.special import bdtrc

    def lie_between(lag: int) -> np.ndarray:
        sides = np.diag(distances, lag)
        return np.diag(distances, 2 * lag) > np.maximum(sides[:-lag], sides[lag:])

    near, far = lie_between(1), lie_between(2)
    is_usual = 2 * near.sum() > len(near) and 2 * far.sum() > len(far)
    is_clip = is_usual and bdtrc(far.sum() - 1, len(far), 1 / 3) < SIGNIFICANCE
    return np.diag(is_clip & (np.diag(distances, 1) < np.median(distances)), 1)
