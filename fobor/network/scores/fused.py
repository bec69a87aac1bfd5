"""The default score: a weighted sum of terms for each class. The best class gives the label and the score.

`name`, `prompt` and `patches` ask the text. The others compare the photo with the training photos in two whitened
spaces: `global`, the pooled feature, and `layers`, the mean patch token at two depths, which holds texture.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fobor.network.scores.base import Evidence, Judgement
from fobor.network.transformer import unit

SPACES = {"global": "pooled", "layers": "layers"}
TERMS = ("name", "prompt", "patches", "global_match", "global_distance", "layers_match", "layers_distance")
BEST_PATCHES = 10
KERNEL_SHARPNESS = 3.0


def space_input(features: Mapping[str, Tensor], space: str) -> Tensor:
    """The mean over views, at unit length for each depth. [B, d]."""
    return unit(features[SPACES[space]].mean(1)).flatten(1)


def whiten(x: Tensor, fitted: Mapping[str, Tensor], space: str) -> Tensor:
    x = (x - fitted[f"{space}_centre"]) * fitted[f"{space}_gain"]
    axes = fitted[f"{space}_axes"]
    return x - (x @ axes) @ axes.T


def kernel(x: Tensor, anchors: Tensor) -> Tensor:
    return (KERNEL_SHARPNESS * (unit(x) @ anchors.T - 1)).exp()


def class_terms(evidence: Evidence) -> Tensor:
    """The spec's terms as they are measured. [B, T, C]."""
    fitted, names = evidence.fitted, evidence.spec.terms
    terms = {}
    for name, text in (("name", "frozen"), ("prompt", "text")):
        if name in names:  # how much better the class's text fits than text in general does
            terms[name] = evidence.embedding @ (fitted[text] - fitted["generic"]).T
    if "patches" in names:  # GL-MCM's local half, steadied by taking several patches
        shares = (evidence.features["patches"] @ (fitted["text"].T / evidence.spec.temperature)).softmax(-1)
        terms["patches"] = _mean_of_best(shares).mean(1) * evidence.spec.classes
    for space in SPACES:
        if f"{space}_distance" in names:
            x, means = whiten(space_input(evidence.features, space), fitted, space), fitted[f"{space}_means"]
            squared = x.square().sum(-1, keepdim=True) - 2 * x @ means.T + means.square().sum(-1)
            terms[f"{space}_distance"] = -squared.clamp(min=1e-4).log()
        if f"{space}_match" in names:  # kernel regression onto the classes, which fades to 0 away from them
            terms[f"{space}_match"] = kernel(x, fitted[f"{space}_anchors"]) @ fitted[f"{space}_votes"]
    return torch.stack([terms[name] for name in names], 1)


def _mean_of_best(shares: Tensor) -> Tensor:
    """[B, V, P, C] -> [B, V, C]."""
    return shares.mT.topk(min(BEST_PATCHES, shares.shape[2])).values.mean(-1)


def fused(evidence: Evidence) -> Judgement:
    return weigh(class_terms(evidence), evidence.fitted)


def weigh(terms: Tensor, fitted: Mapping[str, Tensor]) -> Judgement:
    terms = (terms - fitted["term_centres"][:, None]) * fitted["term_weights"][:, None]
    totals = terms.sum(1)
    chosen = terms.gather(2, totals.argmax(1)[:, None, None].expand(-1, terms.shape[1], 1))
    return Judgement(list(chosen[..., 0].unbind(1)), totals * fitted["sharpness"])
