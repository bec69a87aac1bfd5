"""From an encoder's features to the served outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fobor.errors import choose
from fobor.head.ops import NUMPY, Array, Ops
from fobor.head.scores import SCORES, spaces_of
from fobor.head.spaces import place, space_input
from fobor.head.spec import Arrays, Evidence, HeadSpec
from fobor.head.terms import TERMS, local


@dataclass(frozen=True)
class Head:
    """A head's description and tensors. Calling it scores numpy features.

    The model gives any final layer, as `projection` and `bias`, and any text features. `low` and `high` are there where
    ReAct or BATS clip. `text_rows` [C] gives each class its row of the text features, or -1 if it has none, and is
    absent while they are in step. The rest are fitted.
    """

    spec: HeadSpec
    tensors: Arrays

    def __call__(self, features: Mapping[str, np.ndarray]) -> Arrays:
        return forward(NUMPY, self.spec, self.tensors, features)

    @property
    def text_rows(self) -> np.ndarray:
        return self.tensors.get("text_rows", np.arange(self.spec.classes))

    def of_classes(self, labels: Sequence[int | None]) -> Head:
        """A head to be fitted for these of its classes. None stands for a new class, which has no text."""
        rows = np.array([-1 if label is None else self.text_rows[label] for label in labels])
        in_step = np.array_equal(rows, np.arange(len(self.tensors.get("text", ()))))
        tensors = {name: x for name, x in self.tensors.items() if name != "text_rows"}
        return Head(replace(self.spec, classes=len(rows)), tensors if in_step else tensors | {"text_rows": rows})


class ScoreOutput(NamedTuple):
    """The score is the sum of `terms` [B, T]. `class_logits` [B, C] rank the classes."""

    terms: Array
    class_logits: Array

    def served(self, ops: Ops) -> dict[str, Array]:
        return {"score": ops.sum(self.terms), "probabilities": ops.softmax(self.class_logits), "terms": self.terms}


def forward(ops: Ops, spec: HeadSpec, fitted: Mapping[str, Array], features: Mapping[str, Array]) -> dict[str, Array]:
    """`score` [B] and `probabilities` [B, C], then for explaining `terms` [B, T] and the maps [B, P]."""
    inputs = {space: space_input(ops, features, space) for space in spaces_of(spec.terms)}
    placed = {space: place(ops, x, fitted, space, spec.classes) for space, x in inputs.items()}
    evidence = gather_evidence(ops, spec, fitted, features)._replace(placed=placed)
    measured = {name: choose(TERMS, name, "term").measure(evidence) for name in spec.terms}
    if choose(SCORES, spec.score, "score").weighted:
        output = weigh(ops, class_terms(ops, measured, fitted), fitted)
    else:
        output = ScoreOutput(ops.stack(list(measured.values())), evidence.logits * spec.logit_scale)
    outputs = output.served(ops)
    if "patches" in features and "text" in fitted:
        outputs["patch_map"] = _patch_map(evidence, ops.argmax(output.class_logits))
    if "local" in spec.terms:
        # The term's centre is minus the log of the distance of a usual known photo's worst patches, which becomes 1.
        usual = fitted["term_centres"][spec.terms.index("local")][None]
        outputs["unfamiliar"] = ops.pick(placed[local.SPACE], ops.argmax(output.class_logits)) * ops.exp(usual)
    return outputs


def gather_evidence(ops: Ops, spec: HeadSpec, fitted: Mapping[str, Array], features: Mapping[str, Array]) -> Evidence:
    """What the terms that need no fitting read."""
    if "projection" not in fitted and "text" not in fitted:
        return Evidence(ops, spec, fitted, {}, features)
    pooled = features["pooled"]
    if "high" in fitted:
        pooled = ops.minimum(ops.maximum(pooled, fitted["low"]), fitted["high"])
    if spec.ash:
        pooled = _ash(ops, pooled, spec.ash)
    embedding = pooled @ fitted["projection"].T + fitted["bias"] if "projection" in fitted else pooled
    if "text" in fitted:
        embedding = ops.mean(ops.unit(embedding), 1)
        return Evidence(ops, spec, fitted, {}, features, embedding, embedding @ fitted["text"].T)
    logits = ops.mean(embedding + features["offset"] if "offset" in features else embedding, 1)
    return Evidence(ops, spec, fitted, {}, features, logits, logits)


def class_terms(ops: Ops, measured: Mapping[str, Array], fitted: Mapping[str, Array]) -> Array:
    """The terms side by side. [B, T, C]. A class without text gets another's values, on which it has no weight."""
    rows = fitted.get("text_rows")
    return ops.stack(
        [
            values if rows is None or TERMS[name].space else ops.take(values, rows.clip(0), 1)
            for name, values in measured.items()
        ]
    )


def weigh(ops: Ops, terms: Array, fitted: Mapping[str, Array]) -> ScoreOutput:
    """Class c's total is the sum over t of (term[t, c] - centre[t]) * weight[t, c], and the best total is the score."""
    centres, weights = (fitted[name].reshape(terms.shape[1], -1) for name in ("term_centres", "term_weights"))
    terms = (terms - centres) * weights
    totals = ops.sum(terms, 1)
    return ScoreOutput(ops.pick(terms, ops.argmax(totals)), totals * fitted["sharpness"])


def _ash(ops: Ops, activations: Array, keep: int) -> Array:
    """Activation shaping (ASH-S; Djurisic et al., 2023): the largest activations, times exp(sum before / sum after)."""
    kept = ops.keep_top(activations, keep)
    return kept * ops.exp(ops.sum(activations, keepdims=True) / ops.maximum(ops.sum(kept, keepdims=True), 1e-12))


def _patch_map(evidence: Evidence, best: Array) -> Array:
    """How much better each patch of the plain view fits the best class's text than text in general. 0 with no text."""
    ops, fitted = evidence.ops, evidence.fitted
    contrasts = fitted["text"] - fitted["generic"]
    if (rows := fitted.get("text_rows")) is not None:
        contrasts = contrasts[rows] * (rows >= 0)[:, None]
    return ops.sum(evidence.features["patches"][:, 0] * ops.take(contrasts, best, 0)[:, None])
