"""CLIP's text encoder, run on each distinct beginning of a prompt once and on no padding.

The encoder is causal, so prompts that start alike share those tokens' results exactly. The prompts are packed into
trees of tokens, and each token attends to its own ancestors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fobor.network.transformer import Block

# Attention costs the square of a tree's size, so many prompts go in several trees.
TOKENS_A_TREE = 384
# Past this many trees, training recomputes their activations in place of holding them all.
TREES_HELD = 8

# Tokens. One below 0 stands for learned vector number -1 - token.
Prompt = Sequence[int]


@dataclass(frozen=True)
class Tree:
    """`ends` are the rows where prompts finish."""

    tokens: Tensor
    positions: Tensor
    ancestors: Tensor
    ends: Tensor


def _trees(prompts: Sequence[Prompt], device: torch.device) -> list[Tree]:
    trees = []
    nodes: dict[tuple[int, int], int] = {}  # (parent row, token) -> row
    ends: list[int] = []
    for number, prompt in enumerate(prompts, 1):
        row = -1
        for token in prompt:
            row = nodes.setdefault((row, token), len(nodes))
        ends.append(row)
        if len(nodes) >= TOKENS_A_TREE or number == len(prompts):
            ancestors = torch.eye(len(nodes), dtype=torch.bool)
            for (parent, _), child in nodes.items():
                if parent >= 0:
                    ancestors[child] |= ancestors[parent]
            parts = (torch.tensor([token for _, token in nodes]), ancestors.sum(1) - 1, ancestors, torch.tensor(ends))
            trees.append(Tree(*(part.to(device) for part in parts)))
            nodes, ends = {}, []
    return trees


class TextEncoder(nn.Module):
    """`GENERIC_WORDS` is how many words the feature of text in general is averaged over.

    `CONTEXT_GAIN` is how much longer its token vectors are than CLIP's. Learned ones are scaled by it, so that one
    learning rate suits every tower.
    """

    GENERIC_WORDS = 500
    CONTEXT_GAIN = 1.0

    def __init__(
        self,
        vocabulary: int,
        length: int,
        width: int,
        heads: int,
        hidden: int,
        depth: int,
        out: int,
        quick_gelu: bool,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(vocabulary, width))
        self.positions = nn.Parameter(torch.empty(length, width))
        self.blocks = nn.ModuleList(Block(width, heads, hidden, quick_gelu, eps) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps)
        self.projection = nn.Parameter(torch.empty(width, out))
        self.bias = nn.Parameter(torch.empty(out))

    def pack(self, prompts: Sequence[Prompt], start: Tensor | None = None) -> Any:
        """The prompts as `forward` takes them. `start` is the context that a tuning of them started from."""
        return _trees(prompts, self.positions.device)

    def embedded(self, tokens: Tensor, learned: Tensor | None) -> Tensor:
        x = self.tokens[tokens.clamp(min=0)]
        if learned is None:
            return x
        return torch.where(
            tokens[..., None] < 0, F.embedding((-1 - tokens).clamp(min=0), learned * self.CONTEXT_GAIN), x
        )

    def forward(self, trees: Any, learned: Tensor | None = None) -> Tensor:
        """A unit feature for each packed prompt. `learned` is [vectors, width]."""
        if learned is not None and learned.requires_grad and len(trees) > TREES_HELD:
            return torch.cat([checkpoint(self._encode, tree, learned, use_reentrant=False) for tree in trees])
        return torch.cat([self._encode(tree, learned) for tree in trees])

    def _encode(self, tree: Tree, learned: Tensor | None) -> Tensor:
        x = (self.embedded(tree.tokens, learned) + self.positions[tree.positions])[None]
        for block in self.blocks:
            x = block(x, tree.ancestors)
        return self.feature(x[0, tree.ends])

    def feature(self, last: Tensor) -> Tensor:
        """From the token that sums a prompt up. It is in float32, whatever the blocks are in."""
        with torch.autocast(last.device.type, enabled=False):
            return F.normalize(self.norm(last.float()) @ self.projection + self.bias, dim=-1)
