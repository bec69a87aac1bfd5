"""The training photos' features, as the losses need them. They wait in the feature store, so memory holds a batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from fobor.network.backbones import MERGING_FAMILIES
from fobor.network.encoder import Encoder, EncoderSpec
from fobor.network.precision import fast_dtype, in_dtype, narrowed
from fobor.network.transformer import unit
from fobor.runtime.engines.base import Outputs, joined
from fobor.runtime.feature_store import FeatureStore
from fobor.system.files import digest
from fobor.system.progress import log
from fobor.toolkit.settings import Settings

OUTPUTS = ("pooled", "patches", "layers", "relevance")
# The name of the view that serving would see. Any other name is the seed of a random crop.
PLAIN = "0"


class ViewEncoder:
    """The frozen image encoder, in the device's fastest arithmetic."""

    def __init__(self, spec: EncoderSpec, weights: dict[str, Tensor], device: torch.device) -> None:
        spec = replace(spec, outputs=OUTPUTS) if "patches" in spec.outputs else spec
        self.encoder, self.device, self.dtype = Encoder(spec, weights).to(device), device, fast_dtype(device)
        if self.dtype and spec.family in MERGING_FAMILIES:
            self.encoder = narrowed(self.encoder, self.dtype)
        self.id = digest(spec, device.type, str(self.dtype))

    def map(self, pixels: Iterable[np.ndarray]) -> Iterator[Outputs]:
        """The encoder's outputs, a batch at a time."""
        return map(self._encode, batched(pixels, 64 if self.device.type == "cuda" else 8, strict=False))

    @torch.no_grad()
    def _encode(self, pixels: Sequence[np.ndarray]) -> Outputs:
        with in_dtype(self.device, self.dtype):
            outputs = self.encoder(torch.from_numpy(np.stack(pixels)).to(self.device))
        return {name: values.cpu().numpy() for name, values in outputs.items()}

    def for_losses(self, outputs: Outputs) -> dict[str, Tensor]:
        """`features` [B, D], `patches` [B, P, D] and `relevance` [B, P], on the device."""
        pooled, patches, relevance = (
            torch.from_numpy(outputs[name][:, 0]).to(self.device) for name in ("pooled", "patches", "relevance")
        )
        return {"features": unit(self.encoder.backbone.projection(pooled)), "patches": patches, "relevance": relevance}

    def __call__(self, pixels: Iterable[np.ndarray]) -> dict[str, Tensor]:
        return self.for_losses(joined(self.map(pixels)))


@dataclass(frozen=True)
class FeatureFeed:
    """Gives the trainer one view of each photo that it asks for. The photos are numbered by their place in `keys`."""

    encoder: ViewEncoder
    store: FeatureStore
    keys: Sequence[str]
    settings: Settings
    seed: int

    @property
    def views(self) -> list[str]:
        """The views that are cached and used in turn. With none, each epoch gets fresh crops."""
        crop = self.settings.crop
        return [PLAIN] if crop == 1 else [f"crop {crop} {self.seed} {view}" for view in range(self.settings.views)]

    def fill(self) -> np.ndarray:
        """Encode the views that the cache lacks. Returns the plain views' `layers`, which show near copies."""
        views = [(key, view) for view in dict.fromkeys([PLAIN, *self.views]) for key in self.keys]
        if (new := self.store.fill(views)) < len(views):
            log.info("Reused %d encoded views; %d were new.", len(views) - new, new)
        return np.concatenate([outputs["layers"] for outputs in self.store.batches(views[: len(self.keys)])])

    def __call__(self, photos: list[int], epoch: int) -> dict[str, Tensor]:
        store = self.store if self.views else replace(self.store, id=None)
        names = self.views or [f"{self.seed} {epoch}"]
        views = [(self.keys[photo], names[(photo + epoch) % len(names)]) for photo in photos]
        return self.encoder.for_losses(store(views))
