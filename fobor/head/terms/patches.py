"""A class's share of the softmax on its best patches: C * mean of the k largest softmax(cos(patch, text) / T).

This is the local half of GL-MCM (Miyai et al., 2023), steadied by taking several patches.
"""

from fobor.head.ops import Array
from fobor.head.spec import Term, TermInputs


def _best_patches(inputs: TermInputs) -> Array:
    ops, spec, text = inputs.ops, inputs.spec, inputs.model.text
    shares = ops.softmax(inputs.features["patches"] @ (text.T / spec.temperature))
    best = ops.top(ops.transpose(shares), min(int(spec.constants["best_patches"]), shares.shape[2]))
    return ops.mean(ops.mean(best), 1) * len(text)


TERM = Term(
    _best_patches, needs=("text",), reads=("patches",), constants={"best_patches": 10}, prior=0.7, discriminates=True
)
