"""CLIP's vision transformer, giving global and patch features in one pass."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from fobor.network.backbones.base import Features, relevance
from fobor.network.backbones.patch_transformer import PatchTransformer, attention_bias
from fobor.network.merging import spread
from fobor.network.transformer import Block, attend

QUICK_GELU = 1.702


class VisionTransformer(PatchTransformer):
    def __init__(self, width: int, out: int, **options: Any) -> None:
        super().__init__(width=width, **options)
        self.norm_in = nn.LayerNorm(width)
        self.projection = nn.Linear(width, out, bias=False)

    def forward(self, images: Tensor, wanted: Collection[str]) -> Features:
        x, groups, features = self.run(self.norm_in(self.embedded(images)), len(self.blocks) - 1, wanted)
        last = self.blocks[-1]
        assert isinstance(last, Block)
        # In the last block only the class token attends. A patch keeps its own value, which aligns it with text.
        queries, keys, values = last.project(x)
        mixed = attend(queries[:, :1], keys, values, self.heads, attention_bias(groups, x))
        if "patches" in wanted:
            x = self.norm_out(last.finish(x, torch.cat([mixed, values[:, 1:]], 1)))
            features |= {"pooled": x[:, 0], "patches": spread(groups, self.projection(x)[:, 1:])}
        else:
            features |= {"pooled": self.norm_out(last.finish(x[:, :1], mixed))[:, 0]}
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
        **_block_weights(state, quick_gelu),
    }
    return options, weights


def _block_weights(state: dict[str, Tensor], quick_gelu: bool) -> dict[str, Tensor]:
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
