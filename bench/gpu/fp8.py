"""What FP8 could gain: torch's own FP8 product beside fp16, at the shapes of a ViT's linear layers.

fobor has no FP8 precision. This leaves out the rounding of activations, so it is the most that one could save.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.gpu.workload import Workload, best_rate


def time_linear_layers(vit: dict[str, Any], work: Workload) -> dict[str, tuple[float, float]]:
    """For each layer of a block, the milliseconds that one batch takes in fp16 and in FP8."""
    width, hidden, tokens = vit["width"], vit["hidden"], work.batch * vit["grid"] ** 2
    layers = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, hidden), "down": (hidden, width)}
    one = torch.ones((), device=work.device)

    def milliseconds(product: Callable[[], torch.Tensor]) -> float:
        def run() -> None:
            for _ in range(work.batches):
                result = product()
            result[0, 0].item()

        return 1000 / best_rate(run, work.batches, 1 + work.repeats)

    times = {}
    for name, (inputs, outputs) in layers.items():
        x, weight = (torch.randn(rows, inputs, device=work.device).half() for rows in (tokens, outputs))
        x8, weight8 = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)
        times[name] = (
            milliseconds(partial(torch.mm, x, weight.T)),
            milliseconds(partial(torch._scaled_mm, x8, weight8.T, one, one, out_dtype=torch.float16)),
        )
    return times
