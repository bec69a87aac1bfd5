"""SigLIP's text encoder. It is not causal and it attends to its padding, so no two prompts share any work.

Most of a prompt's 64 tokens are padding. Tuning keeps the padding's keys and values as they were for the initial
context, and runs only the words and the last token, which gives the feature. That is exact at the first step, and
takes about an eighth of the work.
"""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fobor.network.transformer import attend
from fobor.system.progress import progress
from fobor.toolkit.text import Prompt, TextEncoder
from fobor.toolkit.vocabulary import PAD

PROMPTS_AT_ONCE = 32
# The padding of this many prompts stays in memory. Each takes 2.4 MB in ViT-B's tower, in 16 bits.
PROMPTS_HELD = 256


class PaddedTextEncoder(TextEncoder):
    GENERIC_WORDS = 64
    CONTEXT_GAIN = 20.0

    def __init__(self, tower: Any) -> None:
        super().__init__(tower)
        self._held: dict[Prompt, Tensor] = {}
        self._held_for: Tensor | None = None

    def forward(self, prompts: Sequence[Prompt], learned: Tensor | None = None, start: Tensor | None = None) -> Tensor:
        if start is None:
            batches = progress(list(batched(prompts, PROMPTS_AT_ONCE, strict=False)), "Encoding text", "batches")
            return torch.cat([self.feature(list(self._whole(batch, learned))[-1][:, -1]) for batch in batches])
        if start is not self._held_for:
            self._held, self._held_for = {}, start
        parts = batched(prompts, 2 * PROMPTS_AT_ONCE, strict=False)
        return torch.cat([self._words_only(part, start, learned) for part in parts])

    def _whole(self, prompts: Sequence[Prompt], learned: Tensor | None) -> Iterator[Tensor]:
        """Each block's keys and values, [N, length, 2 W], and then the last block's last token."""
        x = self.embedded(self._tokens(prompts), learned) + self.positions
        for index, block in enumerate(self.blocks):
            queries, keys, values = _project(block, x)
            yield torch.cat([keys, values], -1)
            queried = slice(-1 if index == len(self.blocks) - 1 else 0, None)
            x = _finish(block, x[:, queried], attend(queries[:, queried], keys, values, block.attn.num_heads))
        yield x

    def _words_only(self, prompts: Sequence[Prompt], start: Tensor, learned: Tensor | None) -> Tensor:
        """The prompts' features, from their words and last token, which attend to one another and to the padding."""
        length, tokens, fixed = len(self.positions), self._tokens(prompts), self._padding(prompts, start)
        lengths = torch.tensor([min(len(prompt), length - 1) for prompt in prompts], device=tokens.device)[:, None]
        live = torch.tensor([*range(int(lengths.max())), length - 1], device=tokens.device)
        every = torch.arange(length, device=tokens.device)
        is_run = (live < lengths) | (live == length - 1)
        seen = torch.cat([is_run, (every >= lengths) & (every < length - 1)], 1)[:, None, None]
        # The linear layers take the tokens that are run as one list. `rows` lays them out by prompt for attention.
        x = (self.embedded(tokens[:, live], learned) + self.positions[live])[is_run]
        rows = (is_run.flatten().cumsum(0) - 1).view_as(is_run)
        for block, padding in zip(self.blocks, fixed.unbind(1), strict=True):
            queries, *own = (F.embedding(rows, part) for part in _project(block, x))
            keys, values = (
                torch.cat(pair, 1) for pair in zip(own, padding.to(queries.dtype).chunk(2, -1), strict=True)
            )
            mixed = attend(queries, keys, values, block.attn.num_heads, seen)
            is_last = block is self.blocks[-1]
            x = _finish(block, x[rows[:, -1]], mixed[:, -1]) if is_last else _finish(block, x, mixed[is_run])
        return self.feature(x)

    @torch.no_grad()
    def _padding(self, prompts: Sequence[Prompt], start: Tensor) -> Tensor:
        """The keys and values with the context `start`. [N, blocks, length, 2 W]."""
        # Contexts that are tuned together lie one after another, and each began as `start`.
        keys = [tuple(token if token >= 0 else token % len(start) - len(start) for token in each) for each in prompts]
        found = {key: self._held[key] for key in keys if key in self._held}
        if missing := [key for key in dict.fromkeys(keys) if key not in found]:
            found |= zip(missing, torch.stack(list(self._whole(missing, start))[:-1], 1), strict=True)
            self._held |= {key: found[key] for key in missing if len(self._held) < PROMPTS_HELD}
        return torch.stack([found[key] for key in keys])

    def _tokens(self, prompts: Sequence[Prompt]) -> Tensor:
        rows = [[*prompt, *[PAD] * (len(self.positions) - len(prompt))] for prompt in prompts]
        return torch.tensor(rows, device=self.positions.device)


def _project(block: Any, x: Tensor) -> tuple[Tensor, ...]:
    """The queries, keys and values in one of open_clip's blocks."""
    return F.linear(block.ln_1(x), block.attn.in_proj_weight, block.attn.in_proj_bias).chunk(3, -1)


def _finish(block: Any, x: Tensor, mixed: Tensor) -> Tensor:
    """All that follows attention in that block."""
    x = x + block.ls_1(block.attn.out_proj(mixed))
    return x + block.ls_2(block.mlp(block.ln_2(x)))
