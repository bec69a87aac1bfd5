"""MCM and its local forms: how much of a softmax over text cosines the best class takes."""

import torch
from torch import Tensor

from fobor.network.scores.base import Evidence, Judgement, by_logits

R_MCM_TOP = 10


def _top_probability(features: Tensor, evidence: Evidence) -> Tensor:
    """max softmax(cos / T). FA's frozen prompts compete too, each `force` times over. [..., D] -> [...]."""
    spec, fitted = evidence.spec, evidence.fitted
    logits = features @ fitted["text"].T / spec.temperature
    if not spec.force:
        return logits.softmax(-1).amax(-1)
    frozen = features @ fitted["frozen"].T / spec.temperature
    top = torch.maximum(logits.amax(-1, keepdim=True), frozen.amax(-1, keepdim=True))
    return 1 / ((logits - top).exp().sum(-1) + spec.force * (frozen - top).exp().sum(-1))


def mcm(evidence: Evidence) -> Judgement:
    return by_logits(evidence, _top_probability(evidence.embedding, evidence))


def gl_mcm(evidence: Evidence) -> Judgement:
    """MCM plus its best patch's, which each view finds for itself."""
    best_patch = _top_probability(evidence.features["patches"], evidence).amax(2).mean(1)
    return by_logits(evidence, _top_probability(evidence.embedding, evidence), best_patch)


def r_mcm_local(patch_logits: Tensor, background: Tensor) -> Tensor:
    """The mean of the 10 largest exp(cos_ic) / (sum_k exp(cos_ik) + b_i). [..., P, C], [..., P] -> [...]."""
    top = patch_logits.amax(-1, keepdim=True)
    weights = (patch_logits - top).exp()
    shares = weights / (weights.sum(-1, keepdim=True) + background[..., None] * (-top).exp())
    best = shares.topk(min(R_MCM_TOP, shares.shape[-1])).values.flatten(-2)
    return best.topk(min(R_MCM_TOP, best.shape[-1])).values.mean(-1)


def r_mcm(evidence: Evidence) -> Judgement:
    """Mambo's: MCM plus a patch term that the background prompt holds down."""
    patches, fitted = evidence.features["patches"], evidence.fitted
    local = r_mcm_local(
        patches @ fitted["text"].T / evidence.spec.temperature, (patches * fitted["background"]).sum(-1)
    )
    return by_logits(evidence, _top_probability(evidence.embedding, evidence), local.mean(1))
