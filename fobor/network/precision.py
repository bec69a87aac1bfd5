"""Running a network in 16 bits, or with int8 linear layers."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

# The activations' type on each target: TensorRT's int8 kernels are for signed ones, and x86's for unsigned ones.
ACTIVATIONS = {"cpu": torch.uint8, "gpu": torch.int8}


def fast_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that the device computes natively, if any."""
    if device.type == "cuda":
        return torch.float16
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else None


def in_dtype(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def narrowed[Network: nn.Module](network: Network, dtype: torch.dtype) -> Network:
    """A copy whose blocks' linear layers are converted once, where autocast would convert them at every use."""
    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    twin = deepcopy(network, shared)  # it takes no memory until a layer is replaced
    for name, layer in twin.named_modules():
        if not isinstance(layer, nn.LayerNorm) and ".blocks." in f".{name}":
            for part, tensor in list(layer.named_parameters(recurse=False)):
                setattr(layer, part, nn.Parameter(tensor.to(dtype), requires_grad=False))
    return twin


def to_half(backbone: nn.Module) -> None:
    """Everything but the layer norms, whose sums of squares overflow in half precision."""
    for module in backbone.modules():
        if isinstance(module, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm) or "RmsNorm" in type(module).__name__:
            module.register_forward_pre_hook(_in_float)
            module.register_forward_hook(_out_half)
        else:
            module._apply(lambda tensor: tensor.half() if tensor.is_floating_point() else tensor, recurse=False)


def _in_float(_module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].float()


def _out_half(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.half()


class Int8Linear(nn.Module):
    """A linear layer on int8 values. It exports as Q/DQ with no zero points, which every engine runs on integers.

    `gain` and `shift` bring each input channel into the range of `dtype`. They are absent where they are already part
    of the layer before.
    """

    codes: Tensor
    scale: Tensor
    bias: Tensor
    gain: Tensor | None
    shift: Tensor | None

    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype, rescales: bool) -> None:
        super().__init__()
        self.dtype = dtype
        self.register_buffer("codes", torch.empty(inputs, outputs, dtype=torch.int8))
        self.register_buffer("scale", torch.empty(outputs))
        self.register_buffer("bias", torch.empty(outputs))
        self.register_buffer("gain", torch.empty(inputs) if rescales else None)
        self.register_buffer("shift", torch.empty(inputs) if rescales else None)

    def forward(self, x: Tensor) -> Tensor:
        if self.gain is not None and self.shift is not None:
            x = x * self.gain + self.shift
        work = traced_int8_linear if torch.onnx.is_in_onnx_export() else _int8_linear
        return work(x, self.codes, self.scale, self.bias, self.dtype.is_signed)


def _int8_linear(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor, signed: bool) -> Tensor:
    limits = torch.iinfo(torch.int8 if signed else torch.uint8)
    return x.round().clamp(limits.min, limits.max) @ codes.to(x.dtype) * scale + bias


# As one operator the layer is traced in a fraction of the time. `export.graph` writes it out in ONNX.
traced_int8_linear = torch.library.custom_op("fobor::int8_linear", _int8_linear, mutates_args=())
traced_int8_linear.register_fake(lambda x, codes, *_: x.new_empty(*x.shape[:-1], codes.shape[1]))


def to_int8(backbone: nn.Module, names: Iterable[str], rescaled_before: Iterable[str], target: str) -> None:
    """Put an empty Int8Linear in the place of each named layer."""
    folded = set(rescaled_before)
    for name in names:
        outputs, inputs = backbone.get_parameter(f"{name}.weight").shape
        backbone.set_submodule(name, Int8Linear(inputs, outputs, ACTIVATIONS[target], name not in folded))
