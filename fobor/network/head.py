"""The head: features in, a score and class probabilities out. It always runs in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fobor.errors import choose
from fobor.network.scores import SCORES
from fobor.network.scores.base import Evidence, HeadSpec
from fobor.network.transformer import unit


class Head(nn.Module):
    """Its tensors are `projection` and `bias`, the backbone's final layer; `text` for CLIP; `low` and `high` where
    ReAct or BATS clip; and whatever the score was fitted with.
    """

    def __init__(self, spec: HeadSpec, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.spec, self.names = spec, tuple(tensors)
        self.judge = choose(SCORES, spec.score, "score").judge
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float().clone())

    def forward(self, **features: Tensor) -> dict[str, Tensor]:
        """`score` [B] and `probabilities` [B, C], then for explaining `terms` [B, T] and `patch_map` [B, P]."""
        evidence = self.evidence(features)
        judgement = self.judge(evidence)
        terms = torch.stack(judgement.terms, 1)
        outputs = {"score": terms.sum(1), "probabilities": judgement.class_logits.softmax(-1), "terms": terms}
        if "patches" in features:
            outputs["patch_map"] = _patch_map(evidence, judgement.class_logits.argmax(1))
        return outputs

    def evidence(self, features: dict[str, Tensor]) -> Evidence:
        fitted = {name: getattr(self, name) for name in self.names}
        pooled = features["pooled"]
        if "high" in fitted:
            pooled = torch.minimum(torch.maximum(pooled, fitted["low"]), fitted["high"])
        if self.spec.ash:
            pooled = ash(pooled, self.spec.ash)
        embedding = F.linear(pooled, fitted["projection"], fitted["bias"])
        if "text" in fitted:
            embedding = unit(embedding).mean(1)
            return Evidence(self.spec, fitted, features, embedding, embedding @ fitted["text"].T)
        logits = (embedding + features["offset"] if "offset" in features else embedding).mean(1)
        return Evidence(self.spec, fitted, features, logits, logits)


def ash(activations: Tensor, keep: int) -> Tensor:
    """ASH-S: keep the largest activations, times exp(sum before / sum after)."""
    largest = activations.topk(keep)
    sharpening = (activations.sum(-1, keepdim=True) / largest.values.sum(-1, keepdim=True).clamp(min=1e-12)).exp()
    return (activations * 0).scatter(-1, largest.indices, largest.values * sharpening)


def _patch_map(evidence: Evidence, best: Tensor) -> Tensor:
    """How much better each patch of the plain view fits the best class's text than text in general."""
    contrast = evidence.fitted["text"][best] - evidence.fitted["generic"]
    return (evidence.features["patches"][:, 0] * contrast[:, None]).sum(-1)
