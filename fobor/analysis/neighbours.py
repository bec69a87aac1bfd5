"""The training photos and examples of unknowns that a photo is most like."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fobor.calib.support import Role, Support
from fobor.head.forward import Head
from fobor.head.ops import NUMPY
from fobor.head.spaces import space_input
from fobor.head.spec import Arrays
from fobor.head.terms import local
from fobor.head.whitening import whiten

NEAREST = 3


@dataclass(frozen=True)
class Neighbour:
    """`label` is None for an example of an unknown. `likeness` is a cosine, which is 1 for the photo itself."""

    name: str
    label: str | None
    likeness: float


def neighbours(features: Arrays, head: Head, support: Support, classes: Sequence[str]) -> list[Neighbour]:
    """A few of each kind, the most alike first, in the whitened spaces that the head compares photos in."""
    photos = support[support.photos(Role.TRAINING, Role.UNKNOWN)]

    def cosines(space: str) -> np.ndarray:
        sides = photos.spaces[space], space_input(NUMPY, features, space)
        held, own = (NUMPY.unit(whiten(x, head.spaces[space])) for x in sides)
        return held @ own[0]

    likeness = np.mean([cosines(space) for space in head.spaces if space != local.SPACE], 0)
    order = np.argsort(-likeness)
    return [
        Neighbour(
            photos.names[row], classes[photos.labels[row]] if role == Role.TRAINING else None, float(likeness[row])
        )
        for role in (Role.TRAINING, Role.UNKNOWN)
        for row in order[photos.roles[order] == role][:NEAREST]
    ]
