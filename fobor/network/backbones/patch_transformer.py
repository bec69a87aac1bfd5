"""A vision transformer (ViT; Dosovitskiy et al., 2021), less the pooling, which each family does in its own way."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fobor.network.backbones.base import Backbone, Features, tapped_blocks
from fobor.network.merging import SHARPNESS, Groups, patch_mean, regroup, spread
from fobor.network.summaries import summarise, summarised_block
from fobor.network.transformer import Block, attend


class PatchTransformer(Backbone):
    """A ViT's patch embedding and blocks.

    `merges` pairs the index of a block with the number of groups that it merges the patch tokens into.
    `merge_sharpness` is that of the softmax by which tokens join groups. `lead` counts the class tokens, 1 or 0.
    """

    lead = 1
    resampling: ClassVar[dict[str, Any]] = {"mode": "bicubic", "antialias": True}

    def __init__(
        self,
        grid: int,
        patch: int,
        width: int,
        heads: int,
        hidden: int,
        depth: int,
        quick_gelu: bool = False,
        eps: float = 1e-5,
        merges: Sequence[tuple[int, int]] = (),
        merge_sharpness: float = SHARPNESS,
    ) -> None:
        super().__init__()
        self.grid, self.patch, self.heads, self.merges = grid, patch, heads, dict(merges)
        self.merge_sharpness = merge_sharpness
        self.embed = nn.Linear(3 * patch**2, width, bias=False)  # a model's bias is part of `positions`
        if self.lead:
            self.class_token = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Parameter(torch.empty(self.lead + grid**2, width))
        self.norm_out = nn.LayerNorm(width, eps)
        self.blocks = nn.ModuleList(Block(width, heads, hidden, quick_gelu, eps) for _ in range(depth))

    def embedded(self, images: Tensor) -> Tensor:
        """[N, lead + P, W]."""
        tiles = images.permute(0, 2, 3, 1).reshape(-1, self.grid, self.patch, self.grid, self.patch * 3)
        x = self.embed(tiles.transpose(2, 3).reshape(-1, self.grid**2, 3 * self.patch**2))
        return (torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1) if self.lead else x) + self.positions

    def likeness(self, tokens: Tensor, keys: Tensor) -> Tensor:
        """What tokens are compared by, to be merged."""
        return keys

    @classmethod
    def regrid(cls, positions: Tensor, grid: int) -> Tensor:
        """Position embeddings for another number of patches a side."""
        plane = positions[cls.lead :].T.unflatten(1, (round((len(positions) - cls.lead) ** 0.5), -1))[None]
        return torch.cat([positions[: cls.lead], F.interpolate(plane, grid, **cls.resampling)[0].flatten(1).T])

    def run(self, x: Tensor, count: int, wanted: Collection[str]) -> tuple[Tensor, Groups | None, Features]:
        """Through the first `count` blocks. Gives the tokens, their groups, and the features from along the way."""
        taps, means, features = tapped_blocks(len(self.blocks)), {}, {}
        groups: Groups | None = None
        bias = None
        for index, block in enumerate(list(self.blocks)[:count]):
            assert isinstance(block, Block)
            if index in self.merges:  # the queries are merged, and attend to the tokens as they were before
                queries, keys, values = block.project(x)
                groups = regroup(groups, x, self.likeness(x, keys), self.merges[index], self.merge_sharpness, self.lead)
                x = block.finish(groups.merge(x), attend(groups.merge(queries), keys, values, self.heads, bias))
                bias = attention_bias(groups, x)
            else:
                x = block(x, bias)
            if "layers" in wanted and index in taps:
                means[index] = patch_mean(groups, x[:, self.lead :])
            if "tokens" in wanted and index == taps[0]:
                features["tokens"] = spread(groups, x[:, self.lead :])
            if "middle" in wanted and index == summarised_block(len(self.blocks)):
                features |= summarise(groups, x[:, self.lead :], self.grid)
        if means:
            features["layers"] = torch.stack([means[index] for index in taps], 1)
        return x, groups, features


def attention_bias(groups: Groups | None, tokens: Tensor) -> Tensor | None:
    return groups.attention_bias().to(tokens.dtype) if groups else None


def from_timm(trunk: dict[str, Tensor], heads: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The options and weights that any plain timm ViT's state gives. Its layer scales go into the layers."""
    width, _, patch, _ = trunk["patch_embed.proj.weight"].shape
    lead, positions = int("cls_token" in trunk), trunk["pos_embed"][0]
    weights = {
        "embed.weight": trunk["patch_embed.proj.weight"].permute(0, 2, 3, 1).flatten(1),
        "positions": torch.cat([positions[:lead], positions[lead:] + trunk["patch_embed.proj.bias"]]),
        **({"class_token": trunk["cls_token"]} if lead else {}),
        **{f"norm_out.{part}": trunk[f"norm.{part}"] for part in ("weight", "bias")},
    }
    depth = sum(key.endswith(".attn.qkv.weight") for key in trunk)
    layers = {
        "norm1": "norm1",
        "norm2": "norm2",
        "qkv": "attn.qkv",
        "out": "attn.proj",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
    }
    for block in (f"blocks.{index}" for index in range(depth)):
        scales = {"out": trunk.get(f"{block}.ls1.gamma"), "down": trunk.get(f"{block}.ls2.gamma")}
        for ours, theirs in layers.items():
            weight, bias = trunk[f"{block}.{theirs}.weight"], trunk[f"{block}.{theirs}.bias"]
            if (scale := scales.get(ours)) is not None:
                weight, bias = weight * scale[:, None], bias * scale
            weights |= {f"{block}.{ours}.weight": weight, f"{block}.{ours}.bias": bias}
    grid, hidden = round((len(positions) - lead) ** 0.5), len(weights["blocks.0.up.bias"])
    sizes = {"grid": grid, "patch": patch, "width": width, "heads": heads, "hidden": hidden, "depth": depth}
    return {**sizes, "eps": 1e-6}, weights
