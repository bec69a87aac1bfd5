"""Terms of the logits alone."""

from fobor.head.ops import Array
from fobor.head.spec import Term, TermInputs


def _msp(inputs: TermInputs) -> Array:
    """Maximum softmax probability (MSP; Hendrycks and Gimpel, 2017): max softmax(logits / T)."""
    return inputs.ops.max(inputs.ops.softmax(inputs.logits / inputs.spec.temperature))


def _energy(inputs: TermInputs) -> Array:
    """The energy score (Liu et al., 2020): T logsumexp(logits / T), with the largest logit taken out first."""
    ops, temperature = inputs.ops, inputs.spec.temperature
    top = ops.max(inputs.logits, keepdims=True)
    return top[:, 0] + temperature * ops.log(ops.sum(ops.exp((inputs.logits - top) / temperature)))


def _max_logit(inputs: TermInputs) -> Array:
    """MaxLogit (Hendrycks et al., 2022)."""
    return inputs.ops.max(inputs.logits)


MSP = Term(_msp, discriminates=True)
ENERGY = Term(_energy)
MAX_LOGIT = Term(_max_logit, tempered=False)
