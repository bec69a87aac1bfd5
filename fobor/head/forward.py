"""The head, and the way from an encoder's features to the served outputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fobor.errors import choose
from fobor.head.ops import NUMPY, Array, Ops
from fobor.head.scores import SCORES, spaces_of
from fobor.head.spaces import place, space_input
from fobor.head.spec import Arrays, HeadSpec, Term, TermInputs
from fobor.head.tensors import EarlyExit, Fusion, ModelTensors, Space
from fobor.head.terms import SCOUT, TERMS, local

# The output that is 1 for a photo that the scout passes alone, and 0 for any other.
LEAVES = "leaves"


@dataclass(frozen=True)
class Head:
    """Calling a head scores numpy features. One that `learns` gets its last three parts from the fit."""

    spec: HeadSpec
    model: ModelTensors = field(default_factory=ModelTensors)
    spaces: Mapping[str, Space] = field(default_factory=dict)
    fusion: Fusion = field(default_factory=Fusion)
    exit: EarlyExit = field(default_factory=EarlyExit)

    @classmethod
    def of(cls, spec: HeadSpec, stored: Mapping[str, Array]) -> Head:
        """From its tensors by the names that a bundle stores them under."""
        spaces = {space: Space.read(stored, f"{space}_") for space in spaces_of(spec.terms)}
        return cls(spec, ModelTensors.read(stored), spaces, Fusion.read(stored), EarlyExit.read(stored, "exit_"))

    @property
    def tensors(self) -> Arrays:
        """The reverse of `of`."""
        fitted = {name: x for space, part in self.spaces.items() for name, x in part.stored(f"{space}_").items()}
        return self.model.stored() | fitted | self.fusion.stored() | self.exit.stored("exit_")

    def __call__(self, features: Mapping[str, np.ndarray]) -> Arrays:
        return forward(NUMPY, self, features)

    @property
    def learns(self) -> bool:
        """Whether its score is fitted on photos, as the default is, and not fixed, as the papers' scores are."""
        return choose(SCORES, self.spec.score, "score").weighted

    @property
    def scout_terms(self) -> tuple[str, ...]:
        return tuple(name for name in self.spec.terms if name.startswith(SCOUT))

    @property
    def exits_early(self) -> bool:
        return self.exit.least_score is not None

    @property
    def text_rows(self) -> np.ndarray:
        return np.arange(self.spec.classes) if self.model.text_rows is None else self.model.text_rows

    def without_scout(self) -> Head:
        """A head to be fitted on the large encoder's features alone."""
        terms = tuple(name for name in self.spec.terms if not name.startswith(SCOUT))
        return Head(replace(self.spec, terms=terms), self.model)

    def has_text(self, term: Term) -> np.ndarray:
        """A mask of the classes that have the text that a term asks. A taught class has at most a plain prompt."""
        texts = self.model.frozen if "frozen" in term.needs else self.model.text
        return (self.text_rows >= 0) & (self.text_rows < (0 if texts is None else len(texts)))

    def of_classes(self, labels: Sequence[int | None]) -> Head:
        """A head to be fitted for these of its classes. None stands for a new class, which has no text."""
        rows = np.array([-1 if label is None else self.text_rows[label] for label in labels])
        return Head(replace(self.spec, classes=len(rows)), replace(self.model, text_rows=rows))


class ScoreOutput(NamedTuple):
    """The score is the sum of `terms` [B, T]. `class_logits` [B, C] rank the classes."""

    terms: Array
    class_logits: Array

    def served(self, ops: Ops) -> dict[str, Array]:
        return {"score": ops.sum(self.terms), "probabilities": ops.softmax(self.class_logits), "terms": self.terms}


def forward(ops: Ops, head: Head, features: Mapping[str, Array]) -> dict[str, Array]:
    """`score` [B] and `probabilities` [B, C], then for explaining `terms` [B, T] and the maps [B, P]."""
    spec = head.spec
    placed = _placed(ops, head, features, head.spaces)
    inputs = term_inputs(ops, head, features)._replace(placed=placed)
    measured = {name: TERMS[name].measure(inputs) for name in spec.terms}
    if head.learns:
        output = decide(ops, class_terms(ops, measured, head.model), head)
    else:
        output = ScoreOutput(ops.stack(list(measured.values())), inputs.logits * spec.logit_scale)
    outputs = output.served(ops)
    if "patches" in features and head.model.text is not None:
        outputs["patch_map"] = _patch_map(inputs, ops.argmax(output.class_logits))
    if local.SPACE in placed:
        # The term's centre is minus the log of the distance of a usual known photo's worst patches, which becomes 1.
        usual = head.fusion.centres[spec.terms.index("local")][None]
        outputs["unfamiliar"] = ops.pick(placed[local.SPACE], ops.argmax(output.class_logits)) * ops.exp(usual)
    return outputs


def forward_early(ops: Ops, head: Head, features: Mapping[str, Array]) -> dict[str, Array]:
    """From the scout's features alone: `LEAVES` [B], and what `forward` gives a photo that leaves, with a blank map."""
    placed = _placed(ops, head, features, spaces_of(head.scout_terms))
    inputs = TermInputs(ops, head.spec, head.model, head.spaces, placed)
    measured = {name: TERMS[name].measure(inputs) for name in head.scout_terms}
    # The other terms have no weight here, so any value does for them.
    terms = ops.stack([measured.get(name, measured[head.scout_terms[0]]) for name in head.spec.terms])
    output = fuse(ops, terms, head.exit)
    outputs = output.served(ops) | {LEAVES: leaves(ops, output, head.exit)}
    if "patches" in features and head.model.text is not None:
        outputs["patch_map"] = outputs[LEAVES][:, None] * np.zeros(features["patches"].shape[2], np.float32)
    return outputs


def _placed(ops: Ops, head: Head, features: Mapping[str, Array], spaces: Iterable[str]) -> dict[str, Array]:
    return {
        space: place(ops, space_input(ops, features, space), head.spaces[space], space, head.spec.classes)
        for space in spaces
    }


def term_inputs(ops: Ops, head: Head, features: Mapping[str, Array]) -> TermInputs:
    """What the terms that need no fitting read."""
    model, inputs = head.model, TermInputs(ops, head.spec, head.model, head.spaces, {}, features)
    if not model.has_logits:
        return inputs
    pooled = features["pooled"]
    if model.high is not None:
        pooled = ops.minimum(ops.maximum(pooled, model.low), model.high)
    if head.spec.ash:
        pooled = _ash(ops, pooled, head.spec.ash)
    embedding = pooled if model.projection is None else pooled @ model.projection.T + model.bias
    if model.text is not None:
        embedding = ops.mean(ops.unit(embedding), 1)
        return inputs._replace(embedding=embedding, logits=embedding @ model.text.T)
    logits = ops.mean(embedding + features["offset"] if "offset" in features else embedding, 1)
    return inputs._replace(embedding=logits, logits=logits)


def class_terms(ops: Ops, measured: Mapping[str, Array], model: ModelTensors) -> Array:
    """The terms side by side. [B, T, C]. A class that lacks a text gets another's value, on which it has no weight."""
    rows = model.text_rows
    return ops.stack(
        [
            values if rows is None or TERMS[name].space else ops.take(values, rows.clip(0, values.shape[1] - 1), 1)
            for name, values in measured.items()
        ]
    )


def decide(ops: Ops, terms: Array, head: Head) -> ScoreOutput:
    """The scout's output for a photo that leaves early, and the whole fusion's for any other."""
    whole = fuse(ops, terms, head.fusion)
    if not head.exits_early:
        return whole
    early = fuse(ops, terms, head.exit)
    left = leaves(ops, early, head.exit)[:, None]
    return ScoreOutput(*(left * first + (1 - left) * second for first, second in zip(early, whole, strict=True)))


def leaves(ops: Ops, early: ScoreOutput, bars: EarlyExit) -> Array:
    """1 for each photo whose score and lead are both above their bars, and otherwise 0. [B]."""
    lead = 2 * ops.max(early.class_logits) - ops.sum(ops.top(early.class_logits, 2))
    clearance = ops.minimum(ops.sum(early.terms) - bars.least_score, lead - bars.least_lead)
    return ops.maximum(ops.sign(clearance), 0)


def fuse(ops: Ops, terms: Array, fusion: Fusion) -> ScoreOutput:
    """Class c's total is the sum over t of (term[t, c] - centre[t]) * weight[t, c], and the best total is the score."""
    if fusion.ceilings is not None:
        terms = ops.minimum(terms, fusion.ceilings)
    terms = (terms - fusion.centres.reshape(terms.shape[1], -1)) * fusion.weights.reshape(terms.shape[1], -1)
    totals = ops.sum(terms, 1)
    return ScoreOutput(ops.pick(terms, ops.argmax(totals)), totals * fusion.sharpness)


def _ash(ops: Ops, activations: Array, keep: int) -> Array:
    """Activation shaping (ASH-S; Djurisic et al., 2023): the largest activations, times exp(sum before / sum after)."""
    kept = ops.keep_top(activations, keep)
    return kept * ops.exp(ops.sum(activations, keepdims=True) / ops.maximum(ops.sum(kept, keepdims=True), 1e-12))


def _patch_map(inputs: TermInputs, best: Array) -> Array:
    """How much better each patch of the plain view fits the best class's text than text in general. 0 with no text."""
    ops, model = inputs.ops, inputs.model
    contrasts = model.text - model.generic
    if (rows := model.text_rows) is not None:
        contrasts = contrasts[rows.clip(0, len(contrasts) - 1)] * ((rows >= 0) & (rows < len(contrasts)))[:, None]
    return ops.sum(inputs.features["patches"][:, 0] * ops.take(contrasts, best, 0)[:, None])
