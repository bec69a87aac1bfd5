"""SigLIP 2's image tower (Tschannen et al., 2025). It has no class token, and pools its patches by attention."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fobor.network.backbones.base import Features
from fobor.network.backbones.patch_transformer import PatchTransformer, from_timm
from fobor.network.merging import spread
from fobor.network.transformer import unit


class Siglip(PatchTransformer):
    """The pooled feature is in the text's space already, so there is no projection.

    The pooling's query is learned and the same for every photo, so it is folded into its keys as `pool_scores`.
    """

    lead = 0
    # Its position embeddings are not smooth, so the nearest one is taken and none are blended.
    resampling: ClassVar[dict[str, Any]] = {"mode": "nearest-exact"}

    def __init__(self, width: int, heads: int, hidden: int, eps: float, **options: Any) -> None:
        super().__init__(width=width, heads=heads, hidden=hidden, eps=eps, **options)
        self.pool_scores = nn.Parameter(torch.empty(width, heads))
        self.pool_values, self.pool_out = nn.Linear(width, width), nn.Linear(width, width)
        self.pool_norm = nn.LayerNorm(width, eps)
        self.pool_mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        self.projection = nn.Identity()

    def likeness(self, tokens: Tensor, keys: Tensor) -> Tensor:
        """Merging by the tokens' own directions moves its features less than merging by their keys."""
        return unit(tokens.float())

    def forward(self, images: Tensor, wanted: Collection[str]) -> Features:
        x, groups, features = self.run(self.embedded(images), len(self.blocks), wanted)
        x = self.norm_out(x)
        scores, values = (x @ self.pool_scores).float(), self.pool_values(x)
        shares = (scores + groups.sizes.log() if groups else scores).mT.softmax(-1)  # [N, heads, tokens]
        by_head = values.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        mixed = (shares[:, :, None].to(values.dtype) @ by_head).flatten(1)[:, None]
        # A patch is pooled alone, which aligns it with text as MaskCLIP does (Zhou et al., 2022).
        x = self.pool_out(torch.cat([mixed, values], 1) if "patches" in wanted else mixed)
        x = x + self.pool_mlp(self.pool_norm(x))
        features["pooled"] = x[:, 0]
        if "patches" in wanted:
            features["patches"] = spread(groups, x[:, 1:])
        if "relevance" in wanted:
            features["relevance"] = shares.mean(1)
        return features


def from_open_clip(config: dict[str, Any], state: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The options and weights for an open_clip model's config and its `visual` weights."""
    trunk = {key.removeprefix("trunk."): tensor for key, tensor in state.items()}
    pool = {key.removeprefix("attn_pool."): tensor for key, tensor in trunk.items() if "attn_pool." in key}
    heads = config["text_cfg"]["heads"]  # the towers of each SigLIP have as many
    options, weights = from_timm(trunk, heads)
    (keys, values), value_bias = pool["kv.weight"].chunk(2), pool["kv.bias"].chunk(2)[1]
    query = (pool["q.weight"] @ pool["latent"][0, 0] + pool["q.bias"]).view(heads, -1)
    # The keys' bias adds the same to every patch's score, so the softmax drops it.
    scores = torch.einsum("hd,hdw->wh", query, keys.unflatten(0, (heads, -1))) / query.shape[1] ** 0.5
    weights |= {"pool_scores": scores.contiguous(), "pool_values.weight": values, "pool_values.bias": value_bias}
    layers = {"pool_out": "proj", "pool_norm": "norm", "pool_mlp.0": "mlp.fc1", "pool_mlp.2": "mlp.fc2"}
    for ours, theirs in layers.items():
        weights |= {f"{ours}.{part}": pool[f"{theirs}.{part}"] for part in ("weight", "bias")}
    return options, weights
