"""Test-time augmentation: augmented views of each photo, drawn once at export and computed within the graph.

The ranges are those of "Solution for OOD-CV Workshop SSB Challenge 2024 (Open-Set Recognition Track)".
"""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fobor.inputs.photos.preprocessing import inside_margin

# Degrees of rotation, smallest crop area, then brightness, contrast, saturation and hue.
CHALLENGE_RANGES = (
    (10, 0.8, (0.2, 0.2, 0.1, 0.1)),
    (15, 0.8, (0.1, 0.1, 0.0, 0.0)),
    (13, 0.9, (0.1, 0.1, 0.0, 0.0)),
)
RGB_TO_YIQ = ((0.299, 0.587, 0.114), (0.596, -0.274, -0.322), (0.211, -0.523, 0.312))


@dataclass(frozen=True)
class Augmentation:
    """One augmentation. `x` and `y` place the crop, from -1 to 1; the colour values are changes, 0 for none."""

    degrees: float
    area: float
    x: float
    y: float
    flip: bool
    brightness: float
    contrast: float
    saturation: float
    hue: float

    def grid(self, size: int, margin: int) -> Tensor:
        """Where each pixel of the view lies on the uploaded square. [size, size, 2]."""
        zoom = math.sqrt(self.area)
        crop = torch.tensor([[-zoom if self.flip else zoom, 0, self.x * (1 - zoom)], [0, zoom, self.y * (1 - zoom)]])
        placement = _rotation(math.radians(self.degrees)) @ crop * size / (size + 2 * margin)
        return F.affine_grid(placement[None], [1, 3, size, size], align_corners=False)[0]

    def colours(self) -> Tensor:
        """Brightness, saturation and hue as one matrix on RGB."""
        chroma = (1 + self.saturation) * _rotation(2 * math.pi * self.hue)
        to_yiq = torch.tensor(RGB_TO_YIQ)
        return (1 + self.brightness) * to_yiq.inverse() @ torch.block_diag(torch.ones(1, 1), chroma) @ to_yiq


def _rotation(radians: float) -> Tensor:
    return torch.tensor([[math.cos(radians), -math.sin(radians)], [math.sin(radians), math.cos(radians)]])


def draw_views(seed: int) -> tuple[Augmentation, ...]:
    """The three views that join the plain one."""
    draw = random.Random(seed).uniform
    return tuple(
        Augmentation(
            draw(-turn, turn), draw(area, 1), draw(-1, 1), draw(-1, 1), draw(0, 1) < 0.5, *(draw(-c, c) for c in hues)
        )
        for turn, area, hues in CHALLENGE_RANGES
    )


class Views(nn.Module):
    """[B, 3, side, side] in 0 to 255 -> [B * V, 3, size, size]. Each photo's plain view comes first."""

    grid: Tensor
    colours: Tensor
    contrast: Tensor
    luma: Tensor

    def __init__(self, views: tuple[Augmentation, ...], size: int, margin: int) -> None:
        super().__init__()
        self.size, self.margin = size, margin
        self.register_buffer("grid", torch.cat([view.grid(size, margin) for view in views])[None])
        self.register_buffer("colours", torch.stack([view.colours() for view in views])[..., None, None])
        self.register_buffer("contrast", torch.tensor([view.contrast for view in views]).view(-1, 1, 1, 1))
        self.register_buffer("luma", torch.tensor(RGB_TO_YIQ[0]).view(3, 1, 1))

    def forward(self, photos: Tensor) -> Tensor:
        inner = inside_margin(self.size, self.margin)
        grid = self.grid.expand(photos.shape[0], -1, -1, -1)
        views = F.grid_sample(photos, grid, padding_mode="border", align_corners=False)
        red, green, blue = views.unflatten(2, (-1, self.size)).unsqueeze(3).unbind(1)  # each [B, V - 1, 1, size, size]
        from_red, from_green, from_blue = self.colours.unbind(2)
        views = red * from_red + green * from_green + blue * from_blue
        grey = (views.mean((-2, -1), keepdim=True) * self.luma).sum(2, keepdim=True)
        views = (views + self.contrast * (views - grey)).clamp(0, 255)
        return torch.cat([photos[:, None, :, inner, inner], views], 1).flatten(0, 1)
