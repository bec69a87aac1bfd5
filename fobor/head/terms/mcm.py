"""Maximum concept matching (MCM; Ming et al., 2022): max softmax(cos(photo, text) / T)."""

from fobor.head.ops import Array
from fobor.head.spec import Term, TermInputs


def top_probability(features: Array, inputs: TermInputs) -> Array:
    """With the Forced prompt leArning method (FA), its frozen prompts compete too, each `force` times over."""
    ops, spec, model = inputs.ops, inputs.spec, inputs.model
    logits = features @ model.text.T / spec.temperature
    if not spec.force:
        return ops.max(ops.softmax(logits))
    frozen = features @ model.frozen.T / spec.temperature
    top = ops.maximum(ops.max(logits, keepdims=True), ops.max(frozen, keepdims=True))
    return 1 / (ops.sum(ops.exp(logits - top)) + spec.force * ops.sum(ops.exp(frozen - top)))


TERM = Term(lambda inputs: top_probability(inputs.embedding, inputs), needs=("text",), discriminates=True)
