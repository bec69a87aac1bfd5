"""Any timm classifier, split in front of its final linear layer."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from fobor.errors import check
from fobor.network.backbones.base import Backbone, Features
from fobor.network.backbones.timm_models import build_timm


class Classifier(Backbone):
    """`projection` is a copy of the model's final layer.

    A few models have a second head: VOLO adds its best patch's logits, and distilled ones average two layers. What
    that adds is `offset`, so that the logits stay the model's own.
    """

    def __init__(self, name: str, width: int, out: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.model = build_timm(name, {**options, "num_classes": out})
        self.projection = nn.Linear(width, out)

    def forward(self, images: Tensor, wanted: Collection[str]) -> Features:
        x = self.model.forward_features(images)
        features = {"pooled": self.model.forward_head(x, pre_logits=True).flatten(1)}
        if "offset" in wanted:
            features["offset"] = self.model.forward_head(x) - self.projection(features["pooled"])
        return features


def final_layer(model: Any) -> dict[str, Tensor]:
    """The `projection` weights for a timm model: its classifier's, or the mean of its two."""
    heads = model.get_classifier()
    layers = [
        [layer for layer in head.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        for head in (heads if isinstance(heads, tuple) else (heads,))
    ]
    check(all(layers), "these timm weights have no classifier. Choose fine-tuned ones, or pass --weights FILE.")
    last = [found[-1] for found in layers]
    biases = [torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in last]
    return {
        "projection.weight": torch.stack([layer.weight.detach().flatten(1) for layer in last]).mean(0),
        "projection.bias": torch.stack(biases).detach().mean(0),
    }
