"""Fitting a head to an encoder's features, and scoring known photos as if they were new."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fobor.calib.fusion import fit_fusion
from fobor.calib.shaping import clip_levels
from fobor.calib.whitening import choose_anchors, class_means, fit_votes, fit_whitening
from fobor.errors import check
from fobor.export.known import Rows
from fobor.export.options import ExportOptions
from fobor.export.recording import Recording
from fobor.network.head import Head
from fobor.network.scores import SCORES, fused
from fobor.network.scores.base import HeadSpec
from fobor.network.transformer import unit
from fobor.runtime.engines.base import joined

# Fewer distinct held-out photos than this say too little about the spread of new ones.
FEWEST_HELD_OUT = 3
# A new photo of a class lies about this many times further from a shot than a mild view of that shot does.
NOVELTY = 3.25

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Fit:
    """A head, and its outputs on photos that it had not seen, which are `rows` of the known ones.

    `source` is "val", "cross-fitted", "training" where the prompts saw them after all, or "views" for a guess.
    """

    head: Head
    scores: np.ndarray
    probabilities: np.ndarray
    rows: np.ndarray
    source: str


@dataclass(frozen=True)
class _Split:
    """Masks of the rows to fit on and to score, and the text features that have not seen the latter."""

    seen: np.ndarray
    held_out: np.ndarray
    text: Tensor | None


@dataclass(frozen=True)
class HeadFitter:
    """`tensors` hold the backbone's final layer and the model's text features."""

    recording: Recording
    known: Rows
    tensors: Tensors
    spec: HeadSpec
    options: ExportOptions

    def fit(self, score: str, terms: tuple[str, ...] | None = None) -> Fit:
        row, known = SCORES[score], self.known
        spec = replace(self.spec, score=score, terms=self._usable(terms or row.terms))
        kept = {"projection", "bias", "text", "generic", *row.needs, *(["frozen"] if spec.force else [])}
        base = {name: tensor for name, tensor in self.tensors.items() if name in kept} | self._clipping()
        splits, source = list(self._splits(score == "fused")), self._source(score == "fused")
        rows = np.concatenate([np.flatnonzero(split.held_out) for split in splits])

        def each(work: Callable[[Head, Tensors], Tensors]) -> dict[str, np.ndarray]:
            return joined(self._held_out(self._head(spec, base, split), work, split, source) for split in splits)

        whole = _Split(~known.val, known.val, None)
        if score != "fused":
            head, outputs = self._head(spec, base, whole), each(lambda head, features: head(**features))
        else:
            measured = each(lambda head, features: {"terms": fused.class_terms(head.evidence(features))})["terms"]
            weights = _tensors(fit_fusion(measured, known.labels[rows], spec.terms))
            head = self._head(spec, base | weights, whole)
            judgement = fused.weigh(torch.from_numpy(measured), weights)
            outputs = {
                "score": torch.stack(judgement.terms).sum(0).numpy(),
                "probabilities": judgement.class_logits.softmax(-1).numpy(),
            }
        if known.val.any():
            rows, source = np.flatnonzero(known.val), "val"
            outputs = self.recording.apply(lambda features: head(**features), known.places[rows])
        return Fit(head, outputs["score"], outputs["probabilities"], rows, source)

    def _usable(self, terms: tuple[str, ...]) -> tuple[str, ...]:
        """Tuned prompts count only where they can be judged fairly, and one class has nothing to be matched against."""
        dropped = set()
        if "fold_text" not in self.tensors or not self._can_cross_fit():
            dropped |= {"prompt", *(["patches"] if "context" in self.tensors else [])}
        if self.spec.classes == 1:
            dropped |= {"patches", "global_match", "layers_match"}
        return tuple(term for term in terms if term not in dropped)

    def _can_cross_fit(self) -> bool:
        known = self.known
        return len(np.unique(known.groups[(known.folds >= 0) & ~known.val])) >= FEWEST_HELD_OUT

    def _source(self, uses_photos: bool) -> str:
        if uses_photos:
            return "cross-fitted" if self._can_cross_fit() else "views"
        flattered = "context" in self.tensors and not ("fold_text" in self.tensors and self._can_cross_fit())
        return "training" if flattered else "cross-fitted"

    def _splits(self, uses_photos: bool) -> Iterator[_Split]:
        known, texts = self.known, self.tensors.get("fold_text")
        training, plain = ~known.val, known.views == 0
        if self._can_cross_fit() and (uses_photos or texts is not None):
            for fold in np.unique(known.folds[training & (known.folds >= 0)]):
                text = None if texts is None else texts[fold % len(texts)]
                yield _Split(training & (known.folds != fold), training & plain & (known.folds == fold), text)
        elif uses_photos:
            for view in np.unique(known.views[~plain]):
                yield _Split(training & (known.views != view), known.views == view, None)
        else:
            yield _Split(training, training & plain, None)

    def _held_out(
        self, head: Head, work: Callable[[Head, Tensors], Tensors], split: _Split, source: str
    ) -> dict[str, np.ndarray]:
        known, rows = self.known, np.flatnonzero(split.held_out)
        if source != "views":
            return self.recording.apply(lambda features: work(head, features), known.places[rows])
        # A shot's views follow it, so its plain view is `views` rows back.
        views, plain = (self.recording.features(known.places[at]) for at in (rows, rows - known.views[rows]))
        guessed = views | {name: plain[name] + NOVELTY * (views[name] - plain[name]) for name in fused.SPACES.values()}
        return {name: values.numpy() for name, values in work(head, guessed).items()}

    def _head(self, spec: HeadSpec, tensors: Tensors, split: _Split) -> Head:
        tensors = tensors | ({} if split.text is None else {"text": split.text})
        features = {name: values[self.known.places[split.seen]] for name, values in self.recording.small.items()}
        for space in fused.SPACES:
            if f"{space}_distance" in spec.terms:
                x = fused.space_input(features, space)
                tensors |= _fit_space(x, self.known.labels[split.seen], space, f"{space}_match" in spec.terms)
        return Head(spec, tensors)

    def _clipping(self) -> Tensors:
        known, options = self.known, self.options
        activations = self.recording.small["pooled"][known.places[~known.val & (known.views == 0)], 0].numpy()
        check(
            options.ash is None or bool(activations.min() >= 0),
            "ASH needs activations that are never negative, and this backbone's are signed. Use --react.",
        )
        return _tensors(clip_levels(activations, options.react, options.react_level, options.bats))


def _fit_space(x: Tensor, labels: np.ndarray, space: str, matched: bool) -> Tensors:
    fitted = _tensors(fit_whitening(x.numpy(), labels), f"{space}_")
    whitened = fused.whiten(x, fitted, space).numpy()
    arrays = {"means": class_means(whitened, labels)}
    if matched:
        rows, row_labels = choose_anchors(whitened, labels)
        anchors = unit(torch.from_numpy(rows))
        arrays |= {"anchors": anchors.numpy(), "votes": fit_votes(fused.kernel(anchors, anchors).numpy(), row_labels)}
    return fitted | _tensors(arrays, f"{space}_")


def _tensors(arrays: dict[str, np.ndarray], prefix: str = "") -> Tensors:
    return {prefix + name: torch.from_numpy(np.ascontiguousarray(array)).float() for name, array in arrays.items()}
