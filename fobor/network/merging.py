"""Token merging (Bolya et al., 2023): a ViT's redundant patch tokens become groups, so later blocks have less to do.

The groups are formed by density peaks and not by that paper's bipartite matching, and their number is fixed.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Tokens join groups by a sharp softmax, so that a rounding error moves a near tie a little and does not flip it.
SHARPNESS = 400


class Groups(NamedTuple):
    """G groups, made from the T tokens of the merge before and so from P patches. A class token is never merged."""

    members: Tensor  # [N, G, P]: each patch's share in each group
    sizes: Tensor  # [N, G, 1]
    averaging: Tensor  # [N, G, T]
    lead: int  # the class tokens, 1 or 0

    def merge(self, tokens: Tensor) -> Tensor:
        """[N, lead + T, W] -> [N, lead + G, W]."""
        merged = self.averaging.to(tokens.dtype) @ tokens[:, self.lead :]
        return torch.cat([tokens[:, : self.lead], merged], 1) if self.lead else merged

    def attention_bias(self) -> Tensor:
        """With it a group draws as much attention as its patches would together. [N, 1, 1, lead + G]."""
        return F.pad(self.sizes.mT.log(), (self.lead, 0))[:, None]


def regroup(
    groups: Groups | None, tokens: Tensor, keys: Tensor, count: int, sharpness: float = SHARPNESS, lead: int = 1
) -> Groups:
    """`count` leaders are chosen, each far in its key from every weightier token, and each token joins the nearest.

    Weight goes by length, since CLIP gathers what it has read, and the photo as a whole, in a few long tokens.
    """
    keys, weights = keys[:, lead:].float(), _squares(tokens.float())[:, lead:]
    before = groups.sizes if groups else torch.ones_like(weights)
    weights, squares = weights * before.sqrt(), _squares(keys)
    distances = squares + squares.mT - 2 * (keys @ keys.mT)
    # No sum or mean runs along the tokens: ONNX Runtime's order for it follows the batch size, which int8 magnifies.
    distances = distances / (distances.amax((1, 2), keepdim=True) + 1e-12)
    novelty = torch.where(weights.mT > weights, distances, 100.0).amin(-1, keepdim=True)
    leaders = (novelty * weights).mT.topk(count).indices
    shares = (-sharpness * distances.gather(2, leaders.expand(-1, keys.shape[1], -1))).softmax(-1).mT
    sizes = shares @ before + 1e-6
    return Groups(shares @ groups.members if groups else shares, sizes, shares * before.mT / sizes, lead)


def _squares(rows: Tensor) -> Tensor:
    return (rows * rows).sum(-1, keepdim=True)


def patch_mean(groups: Groups | None, patches: Tensor) -> Tensor:
    """[N, G, W] -> [N, W], in float32."""
    patches = patches.float()
    return (groups.sizes.mT @ patches)[:, 0] / groups.members.shape[2] if groups else patches.mean(1)


def spread(groups: Groups | None, values: Tensor) -> Tensor:
    """Each patch gets its group's value. [N, G, D] -> [N, P, D]."""
    return groups.members.mT.to(values.dtype) @ values if groups else values
