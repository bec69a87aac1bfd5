"""CLIP's text encoder, run on each distinct beginning of a prompt once and on no padding.

The encoder is causal, so prompts that start alike share those tokens' results exactly. The prompts are packed into
trees of tokens, and each token attends to its own ancestors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fobor.network.transformer import Block

# Attention costs the square of a tree's size, so many prompts go in several trees.
TOKENS_A_TREE = 384
# Past this many trees, training recomputes their activations in place of holding them all.
TREES_HELD = 8


@dataclass(frozen=True)
class Tree:
    """`ends` are the rows where prompts finish. A token below 0 stands for learned vector number -1 - token."""

    tokens: Tensor
    positions: Tensor
    ancestors: Tensor
    ends: Tensor


def pack(prompts: Sequence[Sequence[int]], device: torch.device) -> list[Tree]:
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
    def __init__(
        self, vocabulary: int, length: int, width: int, heads: int, hidden: int, depth: int, out: int, quick_gelu: bool
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(vocabulary, width))
        self.positions = nn.Parameter(torch.empty(length, width))
        self.blocks = nn.ModuleList(Block(width, heads, hidden, quick_gelu) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.projection = nn.Parameter(torch.empty(width, out))

    def forward(self, trees: list[Tree], learned: Tensor | None = None) -> Tensor:
        """A unit feature for each packed prompt. `learned` is [vectors, width]."""
        if learned is not None and learned.requires_grad and len(trees) > TREES_HELD:
            return torch.cat([checkpoint(self._encode, tree, learned, use_reentrant=False) for tree in trees])
        return torch.cat([self._encode(tree, learned) for tree in trees])

    def _encode(self, tree: Tree, learned: Tensor | None) -> Tensor:
        x = self.tokens[tree.tokens.clamp(min=0)]
        if learned is not None:
            x = torch.where(tree.tokens[:, None] < 0, F.embedding((-1 - tree.tokens).clamp(min=0), learned), x)
        x = (x + self.positions[tree.positions])[None]
        for block in self.blocks:
            x = block(x, tree.ancestors)
        return F.normalize(self.norm(x[0, tree.ends]).float() @ self.projection, dim=-1)
