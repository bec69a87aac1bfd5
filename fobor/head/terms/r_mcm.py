"""The local half of Mambo's R-MCM: the mean of the k largest exp(cos_ic) / (sum_j exp(cos_ij) + b_i).

Here i is a patch, c a class, and b_i the patch's cosine with the background prompt.
"""

from fobor.head.ops import Array, Ops
from fobor.head.spec import Term, TermInputs


def local_share(ops: Ops, patch_logits: Array, background: Array, count: int) -> Array:
    """[B, V, P, C], [B, V, P] -> [B, V]."""
    top = ops.max(patch_logits, keepdims=True)
    weights = ops.exp(patch_logits - top)
    shares = weights / (ops.sum(weights, keepdims=True) + background[..., None] * ops.exp(-top))
    best = ops.reshape(ops.top(shares, min(count, shares.shape[-1])), shares.shape[1], -1)
    return ops.mean(ops.top(best, min(count, best.shape[-1])))


def _best_patches(inputs: TermInputs) -> Array:
    ops, spec, model, patches = inputs.ops, inputs.spec, inputs.model, inputs.features["patches"]
    logits, background = patches @ model.text.T / spec.temperature, ops.sum(patches * model.background)
    return ops.mean(local_share(ops, logits, background, int(spec.constants["r_mcm_top"])))


TERM = Term(
    _best_patches, needs=("text", "background"), reads=("patches",), constants={"r_mcm_top": 10}, discriminates=True
)
