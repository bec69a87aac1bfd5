"""Running a frozen network in the 16-bit type that a device computes fastest."""

from contextlib import AbstractContextManager

import torch
from torch import nn

from fobor.network.weights import shared_copy


def fast_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that the device computes natively, if any."""
    if device.type == "cuda":
        return torch.float16
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else None


def in_dtype(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def narrowed[Network: nn.Module](network: Network, dtype: torch.dtype) -> Network:
    """A twin whose blocks' linear layers are converted once, where autocast would convert them at every use."""
    twin = shared_copy(network)
    for name, layer in twin.named_modules():
        if isinstance(layer, nn.Linear) and ".blocks." in f".{name}":
            for part, tensor in list(layer.named_parameters()):
                setattr(layer, part, nn.Parameter(tensor.to(dtype), requires_grad=False))
    return twin
