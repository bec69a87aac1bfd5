"""What a score is made from, and what it gives. B photos, V views, P patches, C classes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class HeadSpec:
    """`ash` is how many activations ASH keeps, and `force` FA's weight on its frozen prompts; 0 turns either off."""

    score: str
    classes: int
    terms: tuple[str, ...]
    temperature: float = 1.0
    logit_scale: float = 1.0
    ash: int = 0
    force: float = 0.0


class Evidence(NamedTuple):
    spec: HeadSpec
    fitted: Mapping[str, Tensor]  # the head's tensors
    features: Mapping[str, Tensor]  # the encoder's outputs, each [B, V, ...]
    embedding: Tensor  # [B, D]: CLIP's unit feature, or a classifier's logits, averaged over the views
    logits: Tensor  # [B, C]: plain cosines for CLIP


class Judgement(NamedTuple):
    """The score is the sum of `terms`, each [B]. `class_logits` [B, C] rank the classes."""

    terms: list[Tensor]
    class_logits: Tensor


@dataclass(frozen=True)
class Score:
    """`needs` are the tensors that only some models have, and `reads` the encoder outputs beside `pooled`."""

    judge: Callable[[Evidence], Judgement]
    terms: tuple[str, ...]
    needs: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    compares_classes: bool = True


def by_logits(evidence: Evidence, *terms: Tensor) -> Judgement:
    """The judgement of a score that leaves the class to the logits."""
    return Judgement(list(terms), evidence.logits * evidence.spec.logit_scale)
