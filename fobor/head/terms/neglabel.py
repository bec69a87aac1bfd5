"""NegLabel (Jiang et al., 2024): the share of a sharp softmax that the known classes keep against unrelated words.

The words come in groups, and the shares are averaged over those.
"""

from fobor.head.ops import Array
from fobor.head.spec import Term, TermInputs


def _known_share(inputs: TermInputs) -> Array:
    ops, spec, negatives = inputs.ops, inputs.spec, inputs.model.negatives
    groups, words, width = negatives.shape
    sharpness = spec.constants["neglabel_sharpness"] / spec.temperature
    others = ops.reshape(inputs.embedding @ negatives.reshape(-1, width).T, groups, words)
    top = ops.max(inputs.logits, keepdims=True)
    known = ops.sum(ops.exp(sharpness * (inputs.logits - top)), keepdims=True)
    # The bound keeps exp finite in float32.
    return ops.mean(known / (known + ops.sum(ops.exp(ops.minimum(sharpness * (others - top[..., None]), 80.0)))))


TERM = Term(_known_share, needs=("text", "negatives"), constants={"neglabel_sharpness": 100.0})
