"""What a term is, and what it is given. In shapes, B counts photos, V views, P patches and C classes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fobor.head.ops import Array, Ops
from fobor.head.tensors import ModelTensors, Space

Arrays = dict[str, np.ndarray]

# The label of an example of an unknown.
UNKNOWN = -1


@dataclass(frozen=True)
class HeadSpec:
    """`ash` is how many activations ASH keeps, and `force` FA's weight on its frozen prompts; 0 turns either off.

    `constants` are the terms' own. A bundle stores them, so that its score never follows a later release's.
    """

    score: str
    classes: int
    terms: tuple[str, ...]
    temperature: float = 1.0
    logit_scale: float = 1.0
    ash: int = 0
    force: float = 0.0
    constants: dict[str, float] = field(default_factory=dict)


class TermInputs(NamedTuple):
    """All that a term may read. While a head is being fitted, the last three are absent."""

    ops: Ops
    spec: HeadSpec
    model: ModelTensors
    spaces: Mapping[str, Space]
    placed: Mapping[str, Array]  # the photos in each feature space, as `spaces.place` gives them
    features: Mapping[str, Array] = {}  # the encoder's outputs, each [B, V, ...]
    embedding: Array = None  # [B, D]: CLIP's unit feature, or a classifier's logits, averaged over the views
    logits: Array = None  # [B, C]: plain cosines for CLIP


class Examples(NamedTuple):
    """What a term is fitted on: whitened features [N, d] or patches [N, P, W], with classes or UNKNOWN.

    Near copies of one picture share a weight of 1.
    """

    x: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def known(self) -> Examples:
        return Examples(*(column[self.labels != UNKNOWN] for column in self))


@dataclass(frozen=True)
class Term:
    """One part of a score. `measure` gives [B], or in a weighted score [B, C]. Higher always means known.

    A term with a `space` compares photos there, by tensors that `fit` makes from the support set. The others ask the
    model's own tensors, of which they `need` some, and `read` encoder outputs beside `pooled`.

    `prior` is its weight before the training photos are consulted. One that `discriminates` was made to tell the
    classes apart, so it says nothing about a lone class. A `tempered` one follows the temperature.
    One with a `ceiling` gives no credit for lying more than that many deviations above the known photos' mean.
    """

    measure: Callable[[TermInputs], Array]
    space: str | None = None
    fit: Callable[[Examples, HeadSpec], Arrays] | None = None
    needs: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    constants: Mapping[str, float] = field(default_factory=dict)
    prior: float = 1.0
    ceiling: float | None = None
    discriminates: bool = False
    tempered: bool = True
