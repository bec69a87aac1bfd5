"""What in a training folder looks wrong: photos under the wrong class, and classes that can't be told apart."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from fobor.head.whitening import class_means
from fobor.toolkit.model import Shot

MOST_NAMED = 10
# A photo is named if it lies this many robust deviations further toward another class than photos usually do.
OUTLIER_DEVIATIONS = 3.0
# Two classes are named if this share of their photos lie closer to the other's mean.
CONFUSED_SHARE = 0.25


def advise(features: np.ndarray, shots: Sequence[Shot], classes: Sequence[str]) -> Iterator[str]:
    """Warnings from the shots' unit `features` [N, D], by the distance from each to the class means.

    A photo's own class mean is taken without it, and classes of fewer than three photos are not judged.
    """
    labels = np.array([shot.label for shot in shots])
    sizes, rows = np.bincount(labels), np.arange(len(shots))
    if len(classes) < 2 or not (judged := sizes[labels] >= 3).any():
        return
    means = class_means(features, labels)
    distances = (features**2).sum(1)[:, None] - 2 * features @ means.T + (means**2).sum(1)
    own = distances[rows, labels] * (sizes / np.maximum(sizes - 1, 1))[labels] ** 2
    distances[rows, labels] = np.inf
    # `lean` is positive for a photo that is closer to another class than to its own.
    nearest, lean = distances.argmin(1), np.log(own.clip(1e-9) / distances.min(1).clip(1e-9))

    mixed = Counter(
        tuple(sorted(pair)) for pair in zip(labels[judged & (lean > 0)], nearest[judged & (lean > 0)], strict=True)
    )
    for (first, second), count in mixed.most_common(MOST_NAMED):
        if count >= max(3, CONFUSED_SHARE * (sizes[first] + sizes[second])):
            yield (
                f'"{classes[first]}" and "{classes[second]}" are hard to tell apart: {count} of their photos look '
                "more like the other. Add photos that show the difference, or merge them."
            )
    usual = np.median(lean[judged])
    spread = 1.48 * np.median(np.abs(lean[judged] - usual))
    for row in np.argsort(-np.where(judged, lean, -np.inf))[:MOST_NAMED]:
        if judged[row] and lean[row] > max(0, usual + OUTLIER_DEVIATIONS * spread):
            yield f'{shots[row].name} may be mislabelled: it looks like "{classes[nearest[row]]}".'
