"""Minus the log of how far a photo's worst few patches lie from the nearest patches of a class's own photos.

This is PatchCore's idea (Roth et al., 2022), with AnomalyDINO's cosine distance and mean over the worst patches (Damm
et al., 2025). It sees a small defect that barely moves the photo's features as a whole.
"""

import numpy as np

from fobor.head.ops import Array, Ops
from fobor.head.spec import Arrays, Examples, HeadSpec, Term, TermInputs

SPACE = "local"
# Of all classes together.
MAX_PATCHES = 4096
# Patches are chosen for the bank by their distances in a random projection of this width.
SKETCH_WIDTH = 96


def distances(ops: Ops, patches: Array, bank: Array, classes: int) -> Array:
    """From each patch to the nearest in each class's part of the bank. [B, P, W] -> [B, P, C]."""
    cosines = ops.reshape(patches @ bank.T, patches.shape[1], classes, -1)
    return 1 - ops.max(cosines)


def _familiarity(inputs: TermInputs) -> Array:
    ops, constants, apart = inputs.ops, inputs.spec.constants, inputs.placed[SPACE]
    worst = ops.top(ops.transpose(apart), max(1, round(constants["worst_share"] * apart.shape[1])))
    return -ops.log(ops.maximum(ops.mean(worst), constants["least_distance"]))


def _fit(examples: Examples, spec: HeadSpec) -> Arrays:
    """Every class has as many rows of the bank, so one with few patches repeats them."""
    by_class = [examples.x[examples.labels == label] for label in range(spec.classes)]
    rows = min(MAX_PATCHES // spec.classes, max(x.shape[0] * x.shape[1] for x in by_class))
    return {"bank": np.concatenate([np.resize(_coreset(x, rows), (rows, x.shape[2])) for x in by_class])}


def _coreset(photos: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` patches. Each photo in turn adds those of its own that the bank so far knows least."""
    if photos.shape[0] * photos.shape[1] <= count:
        return photos.reshape(-1, photos.shape[2])
    random = np.random.default_rng(0)
    sketches = photos @ random.standard_normal((photos.shape[2], SKETCH_WIDTH), np.float32)
    quotas = np.diff(np.linspace(0, count, len(photos) + 1).round().astype(int))
    bank, kept = sketches[0, :0], []
    for patches, sketch, quota in zip(photos, sketches, quotas, strict=True):
        closeness = (
            (sketch @ bank.T - (bank**2).sum(1) / 2).max(1) - (sketch**2).sum(1) / 2
            if len(bank)
            else random.random(len(sketch))
        )
        chosen = np.argsort(closeness)[:quota]
        bank = np.concatenate([bank, sketch[chosen]])
        kept.append(patches[chosen])
    return np.concatenate(kept)


# Its prior is nearly that of all the terms of whole photos together. A blank frame has no odd patch at all, and with
# no ceiling that would make up for all that the other terms hold against it.
TERM = Term(
    _familiarity,
    SPACE,
    _fit,
    constants={"worst_share": 0.01, "least_distance": 1e-4},
    prior=8.0,
    ceiling=0.5,
    tempered=False,
)
