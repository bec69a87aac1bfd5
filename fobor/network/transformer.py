"""The transformer block of the image and text towers, and the unit length that their features are compared at."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

QUICK_GELU = 1.702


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


def block_weights(state: dict[str, Tensor], quick_gelu: bool) -> dict[str, Tensor]:
    """The `transformer.resblocks` of an open_clip tower, as the weights of a list called `blocks`."""
    gain = QUICK_GELU if quick_gelu else 1.0
    names = {
        "ln_1.": "norm1.",
        "ln_2.": "norm2.",
        "attn.in_proj_": "qkv.",
        "attn.out_proj.": "out.",
        "mlp.c_fc.": "up.",
        "mlp.c_proj.": "down.",
    }
    gains = {"up.weight": gain, "up.bias": gain, "down.weight": 1 / gain}
    weights = {}
    for key, tensor in state.items():
        if key.startswith("transformer.resblocks."):
            index, name = key.split(".", 3)[2:]
            for theirs, ours in names.items():
                name = name.replace(theirs, ours)
            weights[f"blocks.{index}.{name}"] = torch.mul(tensor, gains[name]) if name in gains else tensor
    return weights
