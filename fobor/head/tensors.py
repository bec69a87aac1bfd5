"""A head's tensors, by what they are for. In shapes, C counts classes, T terms, D and W features, and A anchors."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import ClassVar, Self

from fobor.head.ops import Array


@dataclass(frozen=True)
class _Tensors:
    """A bundle stores each tensor under a prefix and its field's name. A tensor that a head lacks is None."""

    STORED_AS: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def read(cls, stored: Mapping[str, Array], prefix: str = "") -> Self:
        return cls(**{name: stored.get(key) for name, key in cls._keys(prefix).items()})

    def stored(self, prefix: str = "") -> dict[str, Array]:
        return {key: tensor for name, key in self._keys(prefix).items() if (tensor := getattr(self, name)) is not None}

    @classmethod
    def _keys(cls, prefix: str) -> dict[str, str]:
        return {field.name: prefix + cls.STORED_AS.get(field.name, field.name) for field in fields(cls)}


@dataclass(frozen=True)
class ModelTensors(_Tensors):
    """What a head takes from the trained model. None of it is fitted."""

    projection: Array = None  # [D, W]: the backbone's final layer
    bias: Array = None
    low: Array = None  # [W]: the levels at which ReAct and BATS clip what enters that layer
    high: Array = None
    text: Array = None  # [rows, D]: the features of the tuned prompts
    frozen: Array = None  # those of the plain prompts, followed by those of any taught classes' names
    text_rows: Array = None  # [C]: each class's row in those two, or -1. It is None while class and row are the same.
    generic: Array = None  # [D]: text about nothing in particular
    background: Array = None  # [D]: Mambo's background prompt
    negatives: Array = None  # [groups, words, D]: NegLabel's unrelated words

    @property
    def has_logits(self) -> bool:
        return self.projection is not None or self.text is not None


@dataclass(frozen=True)
class Space(_Tensors):
    """What is fitted in one feature space: its whitening, and the tensors of the terms that compare photos there."""

    centre: Array = None
    gain: Array = None
    axes: Array = None
    means: Array = None  # [C, W]: for the Mahalanobis distance
    anchors: Array = None  # [A, W] and [A, C]: for kernel ridge regression
    votes: Array = None
    bank: Array = None  # the known patches, for inspection


@dataclass(frozen=True)
class Fusion(_Tensors):
    """How the terms are added up. The softmax of the classes' totals times `sharpness` gives their probabilities."""

    STORED_AS: ClassVar[Mapping[str, str]] = {
        "centres": "term_centres",
        "weights": "term_weights",
        "ceilings": "term_ceilings",
    }

    centres: Array = None  # [T]
    weights: Array = None  # [T, C], or [T] in format 1
    ceilings: Array = None  # [T, 1]: the values that the terms are held to, if any term has a ceiling
    sharpness: Array = None


@dataclass(frozen=True)
class EarlyExit(Fusion):
    """A fusion that weighs only the scout's terms, and what a photo must have by it to skip the large encoder."""

    least_score: Array = None  # [1]. It is None where no photo leaves early.
    least_lead: Array = None  # [1]: of the best class's logit over the second's
