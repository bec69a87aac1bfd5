"""NegLabel: the share of softmax(cos / 0.01) that the known classes keep against groups of unrelated words."""

from fobor.network.scores.base import Evidence, Judgement, by_logits

SHARPNESS = 100


def neglabel(evidence: Evidence) -> Judgement:
    """The `negatives` are [groups, words, D]."""
    negatives, sharpness = evidence.fitted["negatives"], SHARPNESS / evidence.spec.temperature
    others = (evidence.embedding @ negatives.flatten(0, 1).T).unflatten(1, negatives.shape[:2])
    top = evidence.logits.amax(-1, keepdim=True)
    known = (sharpness * (evidence.logits - top)).exp().sum(-1, keepdim=True)
    return by_logits(
        evidence, (known / (known + (sharpness * (others - top[..., None])).clamp(max=80).exp().sum(-1))).mean(-1)
    )
