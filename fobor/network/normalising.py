"""From pixels to what a backbone was trained on."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Normalise(nn.Module):
    """[N, 3, size, size] in 0 to 255 -> [N, 3, side, side], in deviations from the mean. It stores no weights."""

    mean: Tensor
    gain: Tensor
    reduce: Tensor | None

    def __init__(self, size: int, side: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        # A whole row of each, since ONNX Runtime keeps the channels last and is slow to repeat three values.
        means, deviations = (255 * torch.tensor(x).view(3, 1, 1).repeat(1, 1, side) for x in (mean, std))
        reduce = _resampling(size, side) if side != size else None
        for name, tensor in {"mean": means, "gain": 1 / deviations, "reduce": reduce}.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, photos: Tensor) -> Tensor:
        photos = photos.to(self.mean.dtype)
        if self.reduce is not None:
            photos = ((photos @ self.reduce).mT @ self.reduce).mT
        return (photos - self.mean) * self.gain


def _resampling(size: int, side: int) -> Tensor:
    """An antialiased resize of one axis as a matrix, since TensorRT has no such operator. [size, side]."""
    return F.interpolate(torch.eye(size)[None, None], (size, side), mode="bicubic", antialias=True)[0, 0]
