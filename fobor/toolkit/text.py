"""CLIP's text encoder, which runs each shared prefix of the prompts once, and no padding.

The encoder is causal, so prompts that start alike have the same results for those tokens. The prompts are packed into
prefix trees, and each token attends to its own ancestors.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# Attention costs the square of a tree's size, so many prompts go in several trees.
TOKENS_A_TREE = 384
# Past this many trees, training recomputes their activations in place of holding them all.
TREES_HELD = 8

# A prompt's tokens. A negative token stands for a learned vector: -1 for the first, -2 for the second, and so on.
type Prompt = tuple[int, ...]


class Tree(NamedTuple):
    """A row for each token. `ancestors` is the attention mask, and `ends` are the rows where prompts finish."""

    tokens: Tensor
    ancestors: Tensor
    ends: Tensor


@lru_cache(maxsize=2)  # tuning asks for the same prompts at every step
def pack(prompts: tuple[Prompt, ...], device: torch.device) -> list[Tree]:
    """Prefix trees of the prompts, in their order."""
    trees = []
    nodes: dict[tuple[int, int], int] = {}  # (parent row, token) -> row
    ends: list[int] = []
    for number, prompt in enumerate(prompts, 1):
        row = -1
        for token in prompt:
            row = nodes.setdefault((row, token), len(nodes))
        ends.append(row)
        if len(nodes) >= TOKENS_A_TREE or number == len(prompts):
            ancestors = np.eye(len(nodes), dtype=bool)
            for (parent, _), child in nodes.items():
                if parent >= 0:
                    ancestors[child] |= ancestors[parent]
            parts = [token for _, token in nodes], ancestors, ends
            trees.append(Tree(*(torch.tensor(part, device=device) for part in parts)))
            nodes, ends = {}, []
    return trees


class TextEncoder(nn.Module):
    # How many common words are averaged to make the feature of a class name that says nothing.
    GENERIC_WORDS = 500
    # How much longer the token vectors are than CLIP's. Learned ones are scaled by it, so one learning rate suits all.
    CONTEXT_GAIN = 1.0

    def __init__(self, tower: Any) -> None:
        """`tower` is open_clip's text encoder, whose layers this one runs."""
        super().__init__()
        self.tokens, self.positions = tower.token_embedding.weight, tower.positional_embedding
        self.blocks, self.norm, self.projection = tower.transformer.resblocks, tower.ln_final, tower.text_projection
        self.requires_grad_(False).eval()

    def embedded(self, tokens: Tensor, learned: Tensor | None) -> Tensor:
        """Each token's vector, from the vocabulary or from `learned`."""
        words = self.tokens[tokens.clamp(min=0)]
        if learned is None:
            return words
        context = F.embedding((-1 - tokens).clamp(min=0), learned * self.CONTEXT_GAIN)
        return torch.where(tokens[..., None] < 0, context, words)

    def forward(self, prompts: Sequence[Prompt], learned: Tensor | None = None, start: Tensor | None = None) -> Tensor:
        """A unit feature for each prompt. `learned` is [vectors, width], and `start` is where their tuning began."""
        trees = pack(tuple(prompts), self.positions.device)
        if learned is not None and learned.requires_grad and len(trees) > TREES_HELD:
            return torch.cat([checkpoint(self._encode, tree, learned, use_reentrant=False) for tree in trees])
        return torch.cat([self._encode(tree, learned) for tree in trees])

    def _encode(self, tree: Tree, learned: Tensor | None) -> Tensor:
        x = (self.embedded(tree.tokens, learned) + self.positions[tree.ancestors.sum(1) - 1])[None]
        for block in self.blocks:
            x = block(x, attn_mask=tree.ancestors)
        return self.feature(x[0, tree.ends])

    def feature(self, last: Tensor) -> Tensor:
        """A prompt's unit feature, from its last token. It is in float32, whatever type the blocks use."""
        with torch.autocast(last.device.type, enabled=False):
            x = self.norm(last.float())
            return F.normalize(self.projection(x) if callable(self.projection) else x @ self.projection, dim=-1)
