"""The levels at which the activations that enter the final linear layer are clipped.

Rectified activations (ReAct; Sun et al., 2021) have one ceiling. Batch-normalisation assisted typical set estimation
(BATS; Zhu et al., 2022) keeps each channel within some deviations of its mean.
"""

import numpy as np

UNBOUNDED = 1e30  # finite, because ONNX engines treat infinite constants unevenly


def clip_levels(
    activations: np.ndarray, percentile: float | None, level: float | None, bats: float | None
) -> dict[str, np.ndarray]:
    """`low` and `high` for each channel of known photos' `activations` [N, W]. Empty if nothing clips."""
    if percentile is not None:
        level = float(np.percentile(activations, percentile))
    if level is None and bats is None:
        return {}
    width = activations.shape[1]
    low, high = np.full(width, -UNBOUNDED), np.full(width, UNBOUNDED)
    if bats is not None:
        low, high = activations.mean(0) + np.outer([-bats, bats], activations.std(0))
    return {"low": low, "high": high if level is None else np.minimum(high, level)}
