"""The head as a torch module, for the PyTorch engine. It always runs in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fobor.head.forward import Head, forward
from fobor.head.ops import Array, Ops
from fobor.head.spec import HeadSpec


class TorchOps(Ops):
    """Where torch spells an operation as numpy does, the base class's serves."""

    def exp(self, x: Array) -> Array:
        return x.exp()

    def log(self, x: Array) -> Array:
        return x.log()

    def sqrt(self, x: Array) -> Array:
        return x.sqrt()

    def sign(self, x: Array) -> Array:
        return x.sign()

    def maximum(self, x: Array, y: Array) -> Array:
        return x.clamp(min=y)

    def minimum(self, x: Array, y: Array) -> Array:
        return x.clamp(max=y)

    def max(self, x: Array, axis: int = -1, keepdims: bool = False) -> Array:
        return x.amax(axis, keepdims)

    def softmax(self, x: Array) -> Array:
        return x.softmax(-1)

    def top(self, x: Array, count: int) -> Array:
        return x.topk(count).values

    def keep_top(self, x: Array, count: int) -> Array:
        values, indices = x.sort(stable=True, descending=True)
        return (x * 0).scatter(-1, indices[..., :count], values[..., :count])

    def stack(self, parts: Sequence[Array]) -> Array:
        return torch.stack(list(parts), 1)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return x.index_select(axis, indices)

    def pick(self, x: Array, indices: Array) -> Array:
        return x.gather(2, indices[:, None, None].expand(-1, x.shape[1], 1))[..., 0]


TORCH = TorchOps()


class HeadModule(nn.Module):
    def __init__(self, spec: HeadSpec, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.spec, self.names = spec, tuple(tensors)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.clone())

    def forward(self, **features: Tensor) -> dict[str, Tensor]:
        return forward(TORCH, Head.of(self.spec, {name: getattr(self, name) for name in self.names}), features)
