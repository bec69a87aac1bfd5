"""Calibrated int8 for a backbone's linear layers, by SmoothQuant (Xiao et al., 2023).

CLIP has a few channels hundreds of times larger than the rest, so one scale for a whole activation leaves the rest
no precision. Each channel is shifted, and part of its range is moved into the weights.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fobor.network.encoder import Encoder, EncoderSpec
from fobor.network.precision import ACTIVATIONS
from fobor.network.transformer import Block

# The share of a channel's range that moves into the weights.
MIGRATION = 0.6
# A neuron that was quiet on the sample may fire on a new photo, so each gets at least this quantile of the ranges.
FLOOR = 0.8
# x86 CPUs without VNNI add pairs of 8-bit products in 16 bits, which saturates unless the weights keep to 7 bits.
# A GPU's bundle keeps to them too, since it must also be right on a CPU.
WEIGHT_LIMIT = 63
# The patch embedding is under 1% of the work, and in int8 most of the error. Swin's position network sees no photo.
LEFT_FLOAT = re.compile(r"^(scout\.)?embed$|patch_embed|cpb_mlp")
# The layer of a block whose last outputs take up another's gain and shift. Attention only averages the values.
FOLDED_INTO = {"qkv": "norm1", "up": "norm2", "out": "qkv"}


@dataclass
class _Inputs:
    """What each channel of a layer's input has been seen to take."""

    low: Tensor
    high: Tensor
    total: Tensor
    rows: int

    @property
    def mean(self) -> Tensor:
        return self.total / self.rows


def quantise(encoder: Encoder, batches: Iterable[np.ndarray], target: str) -> tuple[EncoderSpec, dict[str, Tensor]]:
    """The spec and weights of `encoder` with every linear layer that sees tokens in int8."""
    backbone = encoder.backbone
    seen = _observe(encoder, batches)
    weights = dict(backbone.state_dict())
    rescaling = {}
    for name, inputs in seen.items():
        weight, bias = weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias", 0.0)
        rescaling[name] = gain, shift = _smoothing(inputs, weight, ACTIVATIONS[target])
        layer = _rounded(weight / gain, bias, shift, inputs.mean * gain + shift)
        weights |= {f"{name}.{part}": tensor for part, tensor in layer.items()}

    before = {
        f"{name}.{linear}": f"{name}.{source}"
        for name, block in backbone.named_modules()
        if isinstance(block, Block)
        for linear, source in FOLDED_INTO.items()
        if f"{name}.{linear}" in seen
    }
    for name, (gain, shift) in rescaling.items():
        if source := before.get(name):
            factor = f"{source}.scale" if source in seen else f"{source}.weight"
            untouched = (len(weights[factor]) - len(gain), 0)
            gain, shift = F.pad(gain, untouched, value=1), F.pad(shift, untouched)
            weights[factor] = weights[factor] * gain
            weights[f"{source}.bias"] = weights[f"{source}.bias"] * gain + shift
        else:
            weights |= {f"{name}.gain": gain, f"{name}.shift": shift}
    return replace(encoder.spec, quantised=tuple(seen), folded=tuple(before), target=target), weights


def _observe(encoder: Encoder, batches: Iterable[np.ndarray]) -> dict[str, _Inputs]:
    seen: dict[str, _Inputs] = {}

    def note(name: str, _layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if arguments[0].ndim < 3 or arguments[0].shape[1] == 1:  # one row a photo is too little work to matter
            return
        rows = arguments[0].flatten(0, -2)
        low, high = rows.amin(0), rows.amax(0)
        so_far = seen.get(name, _Inputs(low, high, torch.zeros_like(low), 0))
        seen[name] = _Inputs(
            low.minimum(so_far.low), high.maximum(so_far.high), so_far.total + rows.sum(0), so_far.rows + len(rows)
        )

    layers = [(name, layer) for name, layer in encoder.backbone.named_modules() if type(layer) is nn.Linear]
    hooks = [
        layer.register_forward_pre_hook(partial(note, name)) for name, layer in layers if not LEFT_FLOAT.search(name)
    ]
    with torch.no_grad():
        for batch in batches:
            encoder(torch.from_numpy(batch))
    for hook in hooks:
        hook.remove()
    return seen


def _smoothing(inputs: _Inputs, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The gain and shift that take each channel into the range of `dtype`."""
    reach = (inputs.high - inputs.low) / 2
    reach = reach.clamp(min=reach.quantile(FLOOR) + 1e-8)
    importance = weight.square().mean(0).sqrt()
    gain = importance.clamp(min=0.05 * importance.median() + 1e-8) ** (1 - MIGRATION) / reach**MIGRATION
    gain *= 127 / (gain * reach).max()
    # A channel's spare room goes to the side that it has been seen to stray to, which after a GELU is upward.
    below = ((inputs.mean - inputs.low + 1e-8) / (inputs.high - inputs.low + 2e-8)).clamp(0, 1)
    # A whole number, so that the many activations at exactly 0 take no rounding error.
    return gain, (torch.iinfo(dtype).min + 1 + 254 * below - gain * inputs.mean).round()


def _rounded(weight: Tensor, bias: Tensor | float, shift: Tensor, mean_input: Tensor) -> dict[str, Tensor]:
    """The bias takes up the shift, and what rounding the weights does to the average output."""
    scale = weight.abs().amax(1).clamp(min=1e-12) / WEIGHT_LIMIT
    codes = (weight / scale[:, None]).round()
    bias = bias + weight @ (mean_input - shift) - (codes @ mean_input) * scale
    return {"codes": codes.T.contiguous().to(torch.int8), "scale": scale, "bias": bias}
