"""The scout: a small second encoder, which is enough for the photos that are plainly known."""

from typing import Any

import torch
from torch import Tensor

from fobor.head.terms import SCOUT
from fobor.network.backbones.base import Features
from fobor.network.backbones.features import PlainVit
from fobor.network.summaries import SUMMARIES
from fobor.network.views import resampling

SCOUT_OUTPUTS = tuple(SCOUT + name for name in ("pooled", *SUMMARIES))


class Scout(PlainVit):
    """It takes photos of `size` pixels a side, and reduces and normalises them in its own way."""

    reduce: Tensor
    mean: Tensor
    gain: Tensor

    def __init__(self, size: int, mean: list[float], std: list[float], **options: Any) -> None:
        super().__init__(**options)
        side = self.grid * self.patch
        means, deviations = (255 * torch.tensor(x).view(3, 1, 1).repeat(1, 1, side) for x in (mean, std))
        for name, tensor in {"reduce": resampling(size, side), "mean": means, "gain": 1 / deviations}.items():
            self.register_buffer(name, tensor, persistent=False)

    def features(self, photos: Tensor) -> Features:
        """[N, 3, size, size] in 0 to 255 -> `SCOUT_OUTPUTS`."""
        reduced = ((photos.to(self.reduce.dtype) @ self.reduce).mT @ self.reduce).mT
        return {SCOUT + name: x for name, x in self((reduced - self.mean) * self.gain, SUMMARIES).items()}
