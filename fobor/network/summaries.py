"""Summaries of a ViT's patch tokens, which show the fine differences that its pooled feature leaves out.

They are fixed sums with nothing to fit. Each suits some tasks and not others, and a bundle's fit finds which.
"""

import torch
from torch import Tensor

from fobor.network.merging import Groups, patch_mean
from fobor.network.transformer import unit

SUMMARIES = ("texture", "middle", "middle_texture", "layout")
# The deviations of the Gaussians that weigh patches toward the middle, as shares of the way from there to an edge.
MIDDLE_WIDTH, LAYOUT_WIDTH = 0.3, 0.2


def summarised_block(depth: int) -> int:
    """The 9th block of 12, and in proportion for other depths. Its tokens still describe their own place."""
    return max(0, depth * 9 // 12 - 1)


def summarise(groups: Groups | None, patches: Tensor, grid: int) -> dict[str, Tensor]:
    """From the tokens of a square of `grid` patches a side, or of their groups. [N, G, W] -> each [N, W] or [N, 2, W].

    - `texture` is each channel's deviation over the photo, and `middle_texture` its deviation over the middle.
    - `middle` is how the middle differs from the photo as a whole.
    - `layout` is how the middle's right differs from its left, and its bottom from its top.
    """
    places = torch.linspace(-1, 1, grid, device=patches.device)
    wide, narrow = ((-0.5 * (places / width) ** 2).softmax(0) for width in (MIDDLE_WIDTH, LAYOUT_WIDTH))
    planes = wide[:, None] * wide, narrow[:, None] * (narrow * places), (narrow * places)[:, None] * narrow
    weights = torch.stack(planes, -1).flatten(0, 1)  # [P, 3]
    weights = (groups.members @ weights if groups else weights).mT
    patches = unit(patches.float())
    differences = patches - patch_mean(groups, patches)[:, None]
    sums, squares = weights @ differences, differences * differences
    middle_variance = (weights[..., :1, :] @ squares)[:, 0] - sums[:, 0] * sums[:, 0]
    return {
        "texture": patch_mean(groups, squares).sqrt(),
        "middle": sums[:, 0],
        "middle_texture": middle_variance.clamp(min=0).sqrt(),
        "layout": sums[:, 1:],
    }
