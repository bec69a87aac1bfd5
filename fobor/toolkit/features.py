"""The training photos' features. Each view is encoded once and kept on disk, so memory holds only a batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from fobor import cache
from fobor.errors import FoborError
from fobor.network.encoder import Encoder, EncoderSpec
from fobor.network.transformer import unit
from fobor.progress import log, progress
from fobor.runtime.photos.jobs import random_crop
from fobor.runtime.photos.pool import DecodePool
from fobor.runtime.photos.preprocessing import Preprocessing
from fobor.runtime.photos.worker import Failure
from fobor.runtime.streams import batched
from fobor.storage import digest, replacing
from fobor.toolkit.model import Shot, read_copy
from fobor.toolkit.settings import Settings

SECTION = "features"
OUTPUTS = ("pooled", "patches", "relevance")
FED = ("features", "patches", "relevance")
PLAIN = "plain"


def _fast_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that the device computes natively, if any."""
    if device.type == "cuda":
        return torch.float16
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else None


class ViewEncoder:
    """The frozen encoder, giving what the losses need of some pixels."""

    def __init__(self, spec: EncoderSpec, weights: dict[str, Tensor], device: torch.device) -> None:
        self.encoder = Encoder(replace(spec, outputs=OUTPUTS), weights).to(device)
        self.device, self.dtype = device, _fast_dtype(device)
        self.batch = 64 if device.type == "cuda" else 4

    @torch.no_grad()
    def __call__(self, pixels: Sequence[np.ndarray]) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None):
            parts = [
                self.encoder(torch.from_numpy(np.stack(part)).to(self.device)) for part in batched(pixels, self.batch)
            ]
        outputs = {name: torch.cat([part[name][:, 0] for part in parts]) for name in OUTPUTS}
        return {"features": unit(self.encoder.backbone.projection(outputs.pop("pooled"))), **outputs}


class FeatureFeed:
    """Gives the trainer one view of each photo that it asks for: a cached one, or with `views` = 0 a fresh one."""

    def __init__(
        self,
        encode: ViewEncoder,
        weights_id: str,
        preprocessing: Preprocessing,
        folder: Path,
        shots: list[Shot],
        originals: list[str],
        pool: DecodePool,
        settings: Settings,
        seed: int,
    ) -> None:
        self.encode, self.preprocessing, self.folder, self.pool = encode, preprocessing, folder, pool
        self.shots, self.originals, self.settings, self.seed = shots, originals, settings, seed
        self.id = digest(weights_id, encode.encoder.spec, preprocessing, encode.device.type, str(encode.dtype))
        self.section = cache.section(SECTION)
        self.views = (
            [PLAIN] if settings.crop == 1 else [f"{settings.crop} {seed} {view}" for view in range(settings.views)]
        )

    def fill(self) -> None:
        """Encode the views that the cache lacks."""
        missing: dict[str, list[int]] = {view: [] for view in self.views}
        for view in self.views:
            for photo in range(len(self.shots)):
                if self._path(photo, view).exists():
                    self._path(photo, view).touch()
                else:
                    missing[view].append(photo)
        total = sum(map(len, missing.values()))
        if reused := len(self.views) * len(self.shots) - total:
            log.info("Reusing %d encoded views; %d are new.", reused, total)
        with progress(None, "Encoding", "views", total) as bar:
            for view, photos in missing.items():
                for batch in batched(zip(photos, self._pixels(photos, view), strict=True), self.encode.batch):
                    outputs = self.encode([pixels for _, pixels in batch])
                    outputs["patches"] = outputs["patches"].half()
                    for row, (photo, _) in enumerate(batch):
                        with replacing(self._path(photo, view)) as file:
                            file.write(save({name: values[row].cpu().contiguous() for name, values in outputs.items()}))
                    bar.update(len(batch))
        cache.prune(SECTION)

    def __call__(self, photos: list[int], epoch: int) -> dict[str, Tensor]:
        if not self.views:
            return self.encode(list(self._pixels(photos, f"{self.seed} {epoch}")))
        return self._read(((photo, self.views[(photo + epoch) % len(self.views)]) for photo in photos), FED)

    def global_features(self) -> np.ndarray:
        """Each photo's, averaged over its cached views. [N, D]."""
        photos = range(len(self.shots))
        views = [self._read(((photo, view) for photo in photos), ["features"])["features"] for view in self.views]
        return unit(torch.stack(views).mean(0)).cpu().numpy()

    def _read(self, views: Iterable[tuple[int, str]], names: Sequence[str]) -> dict[str, Tensor]:
        """Some outputs of cached (photo, view) pairs, stacked."""
        files = (load_file(self._path(photo, view)) for photo, view in views)
        rows = [[file[name].clone() for name in names] for file in files]
        return {
            name: torch.stack(column).to(self.encode.device).float()
            for name, column in zip(names, zip(*rows, strict=True), strict=True)
        }

    def _path(self, photo: int, view: str) -> Path:
        return self.section / f"{digest(self.id, self.shots[photo].key, view)[:40]}.safetensors"

    def _pixels(self, photos: list[int], view: str) -> Iterator[np.ndarray]:
        if view == PLAIN:
            yield from (read_copy(self.folder, self.shots[photo], self.preprocessing.margin) for photo in photos)
            return
        paths = [self.originals[photo] for photo in photos]
        crops = self.pool.map(partial(random_crop, self.preprocessing, self.settings.crop, view), paths)
        for path, crop in zip(paths, crops, strict=True):
            if isinstance(crop, Failure):
                raise FoborError(f"{path} can no longer be read ({crop.cause}). Run the command again to go on.")
            yield crop
