"""The training photos' features, as the losses need them. They wait in the feature store, so memory holds a batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fobor.bundle.storage import digest
from fobor.errors import FoborError
from fobor.inputs.photos.jobs import random_crop
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.worker import Failure
from fobor.network.backbones import MERGING_FAMILIES
from fobor.network.encoder import Encoder, EncoderSpec
from fobor.network.transformer import unit
from fobor.runtime.engines.base import Outputs, joined
from fobor.runtime.feature_store import FeatureStore, View
from fobor.system.progress import log
from fobor.system.streams import batched
from fobor.teaching.encode import ROWS_AT_ONCE
from fobor.toolkit.arithmetic import fast_dtype, in_dtype, narrowed
from fobor.toolkit.model import Shot, read_copy
from fobor.toolkit.settings import Settings

OUTPUTS = ("pooled", "patches", "layers", "relevance")
PLAIN = "0"


class ViewEncoder:
    """The frozen encoder, in the device's fastest arithmetic."""

    def __init__(self, spec: EncoderSpec, weights: dict[str, Tensor], device: torch.device) -> None:
        self.encoder = Encoder(
            replace(spec, outputs=OUTPUTS if "patches" in spec.outputs else spec.outputs), weights
        ).to(device)
        self.device, self.dtype = device, fast_dtype(device)
        if self.dtype and spec.family in MERGING_FAMILIES:
            self.encoder = narrowed(self.encoder, self.dtype)
        self.batch = 64 if device.type == "cuda" else 8
        self.id = digest(self.encoder.spec, device.type, str(self.dtype))

    def map(self, pixels: Iterable[np.ndarray]) -> Iterator[Outputs]:
        """The outputs of each batch."""
        return map(self._encode, batched(pixels, self.batch))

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


class FeatureFeed:
    """Gives the trainer one view of each photo that it asks for: a stored one, or with `views` = 0 a fresh one."""

    def __init__(
        self,
        encode: ViewEncoder,
        weights_id: str,
        preprocessing: Preprocessing,
        folder: Path,
        originals: dict[Shot, str],
        pool: DecodePool,
        settings: Settings,
        seed: int,
    ) -> None:
        """`originals` are the training shots, each with the file that it came from."""
        self.encode, self.preprocessing, self.folder, self.pool = encode, preprocessing, folder, pool
        self.shots, self.settings, self.seed = list(originals), settings, seed
        self._sources = {shot.key: (shot, path) for shot, path in originals.items()}
        self.store = FeatureStore(
            digest(weights_id, encode.id, preprocessing), lambda views: encode.map(self._pixels(views))
        )
        crops = [f"crop {settings.crop} {seed} {view}" for view in range(settings.views)]
        self.views = [PLAIN] if settings.crop == 1 else crops

    def fill(self) -> None:
        """Encode the views that the store lacks. The plain ones are always needed, to find near copies by."""
        views = [(shot.key, view) for view in dict.fromkeys([PLAIN, *self.views]) for shot in self.shots]
        if (new := self.store.fill(views)) < len(views):
            log.info("Reused %d encoded views; %d were new.", len(views) - new, new)

    def __call__(self, photos: list[int], epoch: int) -> dict[str, Tensor]:
        if not self.views:
            return self.encode(self._pixels([(self.shots[photo].key, f"{self.seed} {epoch}") for photo in photos]))
        views = [(self.shots[photo].key, self.views[(photo + epoch) % len(self.views)]) for photo in photos]
        return self.encode.for_losses(self.store(views))

    def plain_features(self) -> Outputs:
        """Each photo's unit `features` [N, D], and its `layers`."""
        stored = map(self.store, batched(((shot.key, PLAIN) for shot in self.shots), ROWS_AT_ONCE))
        return joined(
            {"features": self.encode.for_losses(outputs)["features"].cpu().numpy(), "layers": outputs["layers"]}
            for outputs in stored
        )

    def _pixels(self, views: Sequence[View]) -> Iterator[np.ndarray]:
        for view, members in groupby(views, lambda view: view[1]):
            shots, paths = zip(*(self._sources[key] for key, _ in members), strict=True)
            if view == PLAIN:
                yield from (read_copy(self.folder, shot, self.preprocessing.margin) for shot in shots)
                continue
            crops = self.pool.map(partial(random_crop, self.preprocessing, self.settings.crop, view), paths)
            for path, crop in zip(paths, crops, strict=True):
                if isinstance(crop, Failure):
                    raise FoborError(f"{path} can no longer be read ({crop.cause}). Run the command again to go on.")
                yield crop
