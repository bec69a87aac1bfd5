"""CLIP's ResNet, which ends in an attention pool."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from fobor.network.backbones.base import Backbone, Features, relevance
from fobor.network.transformer import attend


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    """It reduces by average pooling, not by a strided convolution."""

    def __init__(self, inputs: int, inner: int, stride: int) -> None:
        super().__init__()
        self.step1, self.step2 = _convolution(inputs, inner, 1), _convolution(inner, inner, 3)
        self.step3 = _convolution(inner, 4 * inner, 1)
        self.pool = nn.AvgPool2d(stride) if stride > 1 else nn.Identity()
        self.downsample = _convolution(inputs, 4 * inner, 1) if inputs != 4 * inner or stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        branch = self.step3(self.pool(self.step2(self.step1(x).relu()).relu()))
        return (branch + self.downsample(self.pool(x))).relu()


class ResNet(Backbone):
    def __init__(self, grid: int, width: int, heads: int, depths: list[int], out: int) -> None:
        super().__init__()
        self.heads = heads
        self.step1, self.step2 = _convolution(3, width // 2, 3, 2), _convolution(width // 2, width // 2, 3)
        self.step3, self.pool = _convolution(width // 2, width, 3), nn.AvgPool2d(2)
        self.stages, channels = nn.ModuleList(), width
        for index, depth in enumerate(depths):
            inner = width << index
            first = Bottleneck(channels, inner, 2 if index else 1)
            channels = 4 * inner
            self.stages.append(nn.Sequential(first, *(Bottleneck(channels, inner, 1) for _ in range(depth - 1))))
        self.positional_embedding = nn.Parameter(torch.empty(1 + grid**2, channels))
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(channels, channels) for _ in range(3))
        self.projection = nn.Linear(channels, out)

    def forward(self, images: Tensor, wanted: Collection[str]) -> Features:
        x = self.pool(self.step3(self.step2(self.step1(images).relu()).relu()).relu())
        for stage in self.stages[:-1]:
            x = stage(x)
        cells = self.stages[-1](x).flatten(2).transpose(1, 2)
        tokens = torch.cat([cells.mean(1, keepdim=True), cells], 1) + self.positional_embedding
        keys = self.k_proj(tokens)
        features = {"pooled": attend(self.q_proj(tokens[:, :1]), keys, self.v_proj(tokens), self.heads)[:, 0]}
        if "patches" in wanted:
            features["patches"] = self.projection(self.v_proj(cells))
        if "layers" in wanted:
            features["layers"] = x.float().mean((2, 3))[:, None]
        if "relevance" in wanted:
            features["relevance"] = relevance(self.q_proj(tokens[:, 1:]), keys[:, :1])
        return features


def from_open_clip(config: dict[str, Any], state: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The options and weights for an open_clip model's config and its `visual` weights."""
    vision = config["vision_cfg"]
    options = {
        "grid": vision.get("image_size", 224) // 32,
        "width": vision["width"],
        "heads": vision["width"] * 32 // vision.get("head_width", 64),
        "depths": list(vision["layers"]),
        "out": config["embed_dim"],
    }

    def renamed(key: str) -> str:
        key = re.sub(r"conv(\d)", r"step\1.0", re.sub(r"bn(\d)", r"step\1.1", key))
        key = re.sub(r"layer(\d)", lambda stage: f"stages.{int(stage[1]) - 1}", key)
        return key.removeprefix("attnpool.").replace("c_proj", "projection")

    return options, {renamed(key): tensor for key, tensor in state.items()}
