"""Terms of the logits alone."""

from fobor.head.ops import Array
from fobor.head.spec import Evidence, Term


def _msp(evidence: Evidence) -> Array:
    """Maximum softmax probability (MSP; Hendrycks and Gimpel, 2017): max softmax(logits / T)."""
    return evidence.ops.max(evidence.ops.softmax(evidence.logits / evidence.spec.temperature))


def _energy(evidence: Evidence) -> Array:
    """The energy score (Liu et al., 2020): T logsumexp(logits / T), with the largest logit taken out first."""
    ops, temperature = evidence.ops, evidence.spec.temperature
    top = ops.max(evidence.logits, keepdims=True)
    return top[:, 0] + temperature * ops.log(ops.sum(ops.exp((evidence.logits - top) / temperature)))


def _max_logit(evidence: Evidence) -> Array:
    """MaxLogit (Hendrycks et al., 2022)."""
    return evidence.ops.max(evidence.logits)


MSP = Term(_msp, discriminates=True)
ENERGY = Term(_energy)
MAX_LOGIT = Term(_max_logit, tempered=False)
