"""What every backbone family provides."""

from collections.abc import Collection
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

Features = dict[str, Tensor]


class Backbone(nn.Module):
    """Normalised images [N, 3, size, size] -> the features that are wanted, of these:

    - `pooled` [N, W]: what enters `projection`, the final linear layer, if there is one. Always given.
    - `patches` [N, P, D]: in the space of the text features, not yet of unit length.
    - `relevance` [N, P]: each patch's share of attention. Comes only with `patches`.
    - `layers` [N, L, W']: the mean patch token at some depths.
    - `tokens` [N, P, W']: each patch's token at the first of those depths. Only the plain ViTs give it.
    - The `SUMMARIES` of `network.summaries`, which come together. Only the plain ViTs give them.
    - `offset` [N, C]: the part of a classifier's logits that does not come from `pooled`.
    """

    projection: nn.Module
    scout: Any  # the encoder adds one where its spec has one

    def forward(self, images: Tensor, wanted: Collection[str]) -> Features:
        raise NotImplementedError


def tapped_blocks(depth: int) -> tuple[int, int]:
    """The blocks whose outputs make `layers`: the 7th and 10th of 12, and in proportion for other depths."""
    return max(0, depth * 7 // 12 - 1), max(0, depth * 10 // 12 - 1)


def relevance(patch_queries: Tensor, global_key: Tensor) -> Tensor:
    """[N, P, W], [N, 1, W] -> [N, P]."""
    return F.softmax((patch_queries.float() * global_key).sum(-1) / patch_queries.shape[-1] ** 0.5, -1)
