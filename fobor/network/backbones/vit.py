"""CLIP's vision transformer, giving global and patch features in one pass."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fobor.network.backbones.base import Backbone, Features, relevance, tapped_blocks
from fobor.network.merging import SHARPNESS, Groups, patch_mean, regroup, spread
from fobor.network.transformer import Block, attend, block_weights


class VisionTransformer(Backbone):
    """`merges` pairs the index of a block with the number of groups that it merges the patch tokens into.

    `merge_sharpness` is that of the softmax by which tokens join groups.
    """

    def __init__(
        self,
        grid: int,
        patch: int,
        width: int,
        heads: int,
        hidden: int,
        depth: int,
        out: int,
        quick_gelu: bool,
        merges: Sequence[tuple[int, int]] = (),
        merge_sharpness: float = SHARPNESS,
    ) -> None:
        super().__init__()
        self.grid, self.patch, self.heads, self.merges = grid, patch, heads, dict(merges)
        self.merge_sharpness = merge_sharpness
        self.embed = nn.Linear(3 * patch**2, width, bias=False)
        self.class_token = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Parameter(torch.empty(1 + grid**2, width))
        self.norm_in, self.norm_out = nn.LayerNorm(width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(width, heads, hidden, quick_gelu) for _ in range(depth))
        self.projection = nn.Linear(width, out, bias=False)

    def forward(self, images: Tensor, wanted: Collection[str]) -> Features:
        tiles = images.permute(0, 2, 3, 1).reshape(-1, self.grid, self.patch, self.grid, self.patch * 3)
        x = self.embed(tiles.transpose(2, 3).reshape(-1, self.grid**2, 3 * self.patch**2))
        x = self.norm_in(torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1) + self.positions)
        *body, last = self.blocks
        assert isinstance(last, Block)
        taps, means = tapped_blocks(len(self.blocks)), {}
        groups: Groups | None = None
        bias = None
        for index, block in enumerate(body):
            assert isinstance(block, Block)
            if index in self.merges:  # the groups ask, and the tokens that they were made from answer
                queries, keys, values = block.project(x)
                groups = regroup(groups, x, keys, self.merges[index], self.merge_sharpness)
                x = block.finish(groups.merge(x), attend(groups.merge(queries), keys, values, self.heads, bias))
                bias = groups.attention_bias().to(x.dtype)
            else:
                x = block(x, bias)
            if "layers" in wanted and index in taps:
                means[index] = patch_mean(groups, x)

        # In the last block only the class token attends. A patch keeps its own value, which aligns it with text.
        queries, keys, values = last.project(x)
        mixed = attend(queries[:, :1], keys, values, self.heads, bias)
        if "patches" in wanted:
            x = self.norm_out(last.finish(x, torch.cat([mixed, values[:, 1:]], 1)))
            features = {"pooled": x[:, 0], "patches": spread(groups, self.projection(x)[:, 1:])}
        else:
            features = {"pooled": self.norm_out(last.finish(x[:, :1], mixed))[:, 0]}
        if "layers" in wanted:
            features["layers"] = torch.stack([means[index] for index in taps], 1)
        if "relevance" in wanted:
            features["relevance"] = relevance(last.out(queries[:, 1:]), last.out(keys[:, :1]))
        return features


def from_open_clip(config: dict[str, Any], state: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The options and weights for an open_clip model's config and its `visual` weights."""
    vision, quick_gelu = config["vision_cfg"], config.get("quick_gelu", False)
    width, _, patch, _ = state["conv1.weight"].shape
    options = {
        "grid": vision.get("image_size", 224) // patch,
        "patch": patch,
        "width": width,
        "heads": width // vision.get("head_width", 64),
        "hidden": len(state["transformer.resblocks.0.mlp.c_fc.bias"]),
        "depth": vision["layers"],
        "out": config["embed_dim"],
        "quick_gelu": quick_gelu,
    }
    weights = {
        "embed.weight": state["conv1.weight"].permute(0, 2, 3, 1).flatten(1),
        "class_token": state["class_embedding"].view(1, 1, -1),
        "positions": state["positional_embedding"],
        "projection.weight": state["proj"].T.contiguous(),
        **{f"norm_in.{part}": state[f"ln_pre.{part}"] for part in ("weight", "bias")},
        **{f"norm_out.{part}": state[f"ln_post.{part}"] for part in ("weight", "bias")},
        **block_weights(state, quick_gelu),
    }
    return options, weights


def regrid(positions: Tensor, grid: int) -> Tensor:
    """Position embeddings for another number of patches a side."""
    plane = positions[1:].T.unflatten(1, (round((len(positions) - 1) ** 0.5), -1))[None]
    return torch.cat([positions[:1], F.interpolate(plane, grid, mode="bicubic", antialias=True)[0].flatten(1).T])
