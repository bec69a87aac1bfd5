"""Scores of the logits alone."""

from fobor.network.scores.base import Evidence, Judgement, by_logits


def msp(evidence: Evidence) -> Judgement:
    """max softmax(logits / T)."""
    return by_logits(evidence, (evidence.logits / evidence.spec.temperature).softmax(-1).amax(-1))


def energy(evidence: Evidence) -> Judgement:
    """T logsumexp(logits / T). The largest is taken out first, which not every engine's own operator does."""
    temperature, top = evidence.spec.temperature, evidence.logits.amax(-1, keepdim=True)
    return by_logits(evidence, top[:, 0] + temperature * ((evidence.logits - top) / temperature).exp().sum(-1).log())


def max_logit(evidence: Evidence) -> Judgement:
    return by_logits(evidence, evidence.logits.amax(-1))
