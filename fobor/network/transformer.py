"""A vision transformer's block, its attention, and the unit length that features are compared at."""

import torch.nn.functional as F
from torch import Tensor, nn


def unit(x: Tensor) -> Tensor:
    """Rows of length 1."""
    return x * (x.square().sum(-1, keepdim=True) + 1e-20).rsqrt()


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """Multi-head attention on [N, tokens, width] tensors."""
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, quick_gelu: bool, eps: float = 1e-5) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        # QuickGELU(x) is SiLU(1.702 x) / 1.702. With the constant in the weights, every engine has a fused kernel.
        self.activation = nn.SiLU() if quick_gelu else nn.GELU()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        queries, keys, values = self.project(x)
        return self.finish(x, attend(queries, keys, values, self.heads, mask))

    def project(self, x: Tensor) -> list[Tensor]:
        """Queries, keys and values."""
        return list(self.qkv(self.norm1(x)).split(x.shape[-1], -1))

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        """All that follows attention."""
        x = x + self.out(mixed)
        return x + self.down(self.activation(self.up(self.norm2(x))))
