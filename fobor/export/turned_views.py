"""Whether turned and mirrored views of the training photos are as good as new ones, as for cells on a slide."""

from collections.abc import Callable, Sequence
from itertools import takewhile

import numpy as np

from fobor.calib.observations import pairwise_distances
from fobor.calib.support import TURNS, Entry, Role, Support
from fobor.head.terms.kernel_ridge import MAX_ANCHORS
from fobor.inputs.datasets.crops import origin_of

TRIED_PHOTOS = 24
# A turn is of use if it takes a photo no more than this many times further from the rest of its class. The ratio is
# 0.99 to 1.02 on the benchmark's tasks that have no upright, and 1.08 or more on the others.
MOST_FURTHER = 1.04


def useful_turns(
    support: Support, sample: Sequence[Entry], encode: Callable[[list[Entry]], Support]
) -> tuple[int, ...]:
    """Those of `TURNS` that suit a `sample` of the support set's photos. Once one does not, the rest are not tried.

    There are none for a support set that would then have more rows than the head keeps anchors.
    """
    photos = support[support.photos(Role.TRAINING)]
    origins = _origins(photos)
    sample = [entry for entry in sample if len(set(origins[photos.labels == entry.label])) > 1]
    if not sample or len(support) + len(TURNS) * len(photos) > MAX_ANCHORS:
        return ()
    upright = _distances_from_class(encode(sample), photos)

    def suits(view: int) -> bool:
        turned = _distances_from_class(encode([entry._replace(view=view) for entry in sample]), photos)
        return bool(np.mean(turned / upright) <= MOST_FURTHER)

    return tuple(takewhile(suits, TURNS))


def _distances_from_class(rows: Support, photos: Support) -> np.ndarray:
    """In each space of whole photos, from each row to the nearest other photo of its class. [spaces, N]."""
    others = (rows.labels[:, None] == photos.labels) & (_origins(rows)[:, None] != _origins(photos))
    distances = [pairwise_distances(x, photos.spaces[name]) for name, x in rows.spaces.items() if x.ndim == 2]
    return np.min(distances, -1, where=others, initial=np.inf) + 1e-9


def _origins(rows: Support) -> np.ndarray:
    """The views of one item are as one photo. They lie so close together that any turn would seem to take it far."""
    return np.array([*map(origin_of, rows.names, rows.keys, strict=True)])
