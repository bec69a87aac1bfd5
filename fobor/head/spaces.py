"""The feature spaces that photos are compared in, and how a photo is placed in one."""

from collections.abc import Mapping

from fobor.head.ops import Array, Ops
from fobor.head.tensors import Space
from fobor.head.terms import WHOLE_PHOTO_SPACES, local
from fobor.head.whitening import whiten

# Each space, with the encoder's output that it is made from.
SPACES = {name: name.replace("global", "pooled") for name in WHOLE_PHOTO_SPACES} | {local.SPACE: "tokens"}


def space_input(ops: Ops, features: Mapping[str, Array], space: str) -> Array:
    """The mean over views, with each of its parts at unit length: [B, d]. Patches are the plain view's: [B, P, W]."""
    x = features[SPACES[space]]
    return x[:, 0] if space == local.SPACE else ops.reshape(ops.unit(ops.mean(x, 1)), -1)


def place(ops: Ops, x: Array, fitted: Space, space: str, classes: int) -> Array:
    """A whole photo is whitened: [B, d]. A patch is placed by its distance from each class: [B, P, C]."""
    return local.distances(ops, x, fitted.bank, classes) if space == local.SPACE else whiten(x, fitted)
