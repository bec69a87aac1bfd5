"""An encoder's features of some photos, kept so that many heads can be tried on them."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fobor.errors import FoborError

ROWS_AT_ONCE = 32


class NotFiniteError(FoborError):
    """The encoder overflowed."""


class Recording:
    """Patch features are hundreds of times larger than the rest, so they wait in a temporary file."""

    def __init__(self, batches: Iterable[Mapping[str, np.ndarray]], folder: Path | None = None) -> None:
        self._patches = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as the recording)
        self._patch_shape: tuple[int, ...] = ()
        parts: dict[str, list[np.ndarray]] = {}
        for batch in batches:
            for name, values in batch.items():
                if not np.isfinite(values).all():
                    raise NotFiniteError(f"the encoder's {name} features are not finite")
                if name == "patches":
                    self._patch_shape = values.shape[1:]
                    self._patches.write(torch.from_numpy(values).half().numpy().tobytes())
                else:
                    parts.setdefault(name, []).append(values)
        self.small = {name: torch.from_numpy(np.concatenate(values)) for name, values in parts.items()}

    def __len__(self) -> int:
        return len(self.small["pooled"])

    def __del__(self) -> None:
        self._patches.close()

    def features(self, rows: np.ndarray) -> dict[str, Tensor]:
        features = {name: values[rows] for name, values in self.small.items()}
        if self._patch_shape:
            patches = np.empty((len(rows), *self._patch_shape), np.float16)
            for row, target in zip(rows, patches, strict=True):
                self._patches.seek(int(row) * target.nbytes)
                self._patches.readinto(target.data)
            features["patches"] = torch.from_numpy(patches).float()
        return features

    @torch.no_grad()
    def apply(
        self, work: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        """What `work` makes of those rows' features."""
        results = [work(self.features(part)) for part in np.array_split(rows, -(-len(rows) // ROWS_AT_ONCE))]
        return {name: torch.cat([result[name] for result in results]).numpy() for name in results[0]}
