"""Image encoders with no text encoder and no classifier. Their features are compared only with other photos'."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from fobor.network.backbones.base import Backbone, Features, tapped_blocks
from fobor.network.backbones.patch_transformer import PatchTransformer, attention_bias
from fobor.network.backbones.timm_models import build_timm
from fobor.network.transformer import Block, attend

# In the last block these layers see one token a photo, too few to calibrate int8 on. They are stored in float16.
CLASS_TOKEN_LAYERS = ("out", "up", "down")


class _StoredInHalf(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight.to(x.dtype).T + self.bias


class PlainVit(PatchTransformer):
    """A ViT that pools by its class token, such as DINOv2 (Oquab et al., 2024). It can merge patches."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in CLASS_TOKEN_LAYERS:
            outputs, inputs = self.blocks[-1].get_parameter(f"{name}.weight").shape
            self.blocks[-1].set_submodule(name, _StoredInHalf(inputs, outputs))

    @staticmethod
    def stored(weights: dict[str, Tensor], depth: int) -> dict[str, Tensor]:
        """The weights as a model keeps them."""
        keys = [f"blocks.{depth - 1}.{name}.weight" for name in CLASS_TOKEN_LAYERS]
        return weights | {key: weights[key].half() for key in keys}

    def forward(self, images: Tensor, wanted: Collection[str]) -> Features:
        x, groups, features = self.run(self.embedded(images), len(self.blocks) - 1, wanted)
        last = self.blocks[-1]
        assert isinstance(last, Block)
        queries, keys, values = last.project(x)
        mixed = attend(queries[:, :1], keys, values, self.heads, attention_bias(groups, x))
        return features | {"pooled": self.norm_out(last.finish(x[:, :1], mixed))[:, 0]}


class TimmFeatures(Backbone):
    """Any other timm model. `layers` is the mean over positions at two depths, padded to one width."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        super().__init__()
        self.model = build_timm(name, {**options, "num_classes": 0})

    def forward(self, images: Tensor, wanted: Collection[str]) -> Features:
        model = self.model
        stages = len(model.feature_info)
        taps = sorted(set(tapped_blocks(stages) if stages > 6 else (max(0, stages - 3), max(0, stages - 2))))
        x, planes = model.forward_intermediates(images, indices=taps, output_fmt="NCHW")
        width = max(plane.shape[1] for plane in planes)
        means = [nn.functional.pad(plane.float().mean((2, 3)), (0, width - plane.shape[1])) for plane in planes]
        return {"pooled": model.forward_head(x, pre_logits=True).flatten(1), "layers": torch.stack(means, 1)}
