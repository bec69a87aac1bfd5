"""EVA-CLIP's image tower (EVA01 and EVA02), on timm's own blocks."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fobor.network.backbones.base import Backbone, Features, relevance, tapped_blocks
from fobor.network.backbones.timm_models import build_timm


class Eva(Backbone):
    def __init__(self, name: str, out: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.trunk = build_timm(name, {**options, "num_classes": 0, "global_pool": "token"})
        self.projection = nn.Linear(self.trunk.num_features, out)

    def forward(self, images: Tensor, wanted: Collection[str]) -> Features:
        trunk = self.trunk
        x, rope = trunk._pos_embed(trunk.patch_embed(images))
        *body, last = trunk.blocks
        taps, means = tapped_blocks(len(trunk.blocks)), {}
        for index, block in enumerate(body):
            x = block(x, rope=rope)
            if "layers" in wanted and index in taps:
                means[index] = x[:, 1:].float().mean(1)

        if "patches" in wanted:
            # The class token attends to all, and each patch to itself alone.
            # Not torch.eye, which past 256 tokens exports with a uint16 that TensorRT refuses.
            tokens = torch.arange(x.shape[1], device=x.device)
            allowed = (tokens[:, None] == 0) | (tokens[:, None] == tokens)
            out = trunk.norm(last(x, rope=rope, attn_mask=allowed))
            features = {"pooled": out[:, 0], "patches": self.projection(out)[:, 1:]}
        else:
            features = {"pooled": trunk.norm(last(x, rope=rope)[:, 0])}
        if "layers" in wanted:
            features["layers"] = torch.stack([means[index] for index in taps], 1)
        if "relevance" in wanted:
            queries, keys = _queries_and_keys(last.attn, last.norm1(x))
            features["relevance"] = relevance(last.attn.proj(queries[:, 1:]), last.attn.proj(keys[:, :1]))
        return features


def _queries_and_keys(attention: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if attention.qkv is None:
        return attention.q_proj(x), attention.k_proj(x)
    queries, keys, _ = F.linear(x, attention.qkv.weight).chunk(3, -1)
    return queries + attention.q_bias, keys


def from_open_clip(config: dict[str, Any], state: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The options and weights for an open_clip model's config and its `visual` weights."""
    vision = config["vision_cfg"]
    options = {
        "name": vision["timm_model_name"],
        "out": config["embed_dim"],
        "options": vision.get("timm_model_kwargs") or {},
    }
    return options, {key.replace("trunk.head.", "projection."): tensor for key, tensor in state.items()}
