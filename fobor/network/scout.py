"""The scout: a small second encoder, which is enough for the photos that are plainly known."""

from typing import Any

from torch import Tensor

from fobor.head.terms import SCOUT
from fobor.network.backbones.base import Features
from fobor.network.backbones.features import PlainVit
from fobor.network.normalising import Normalise
from fobor.network.summaries import SUMMARIES

SCOUT_OUTPUTS = tuple(SCOUT + name for name in ("pooled", *SUMMARIES))


class Scout(PlainVit):
    """It takes photos of `size` pixels a side, and reduces and normalises them in its own way."""

    def __init__(self, size: int, mean: list[float], std: list[float], **options: Any) -> None:
        super().__init__(**options)
        self.normalise = Normalise(size, self.grid * self.patch, mean, std)

    def features(self, photos: Tensor) -> Features:
        """[N, 3, size, size] in 0 to 255 -> `SCOUT_OUTPUTS`."""
        return {SCOUT + name: x for name, x in self(self.normalise(photos), SUMMARIES).items()}
