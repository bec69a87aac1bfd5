"""CLIP's features of the tasks' photos, encoded once and kept, so that an idea takes seconds to try."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch

from fobor.runtime.photos.jobs import random_crop
from fobor.runtime.photos.walk import Walk
from fobor.stages.augment import augment
from fobor.stages.feature_store import FeatureStore, View
from fobor.stages.synthetic import synthetic_pictures
from fobor.storage import digest, file_digest
from fobor.toolkit.features import ViewEncoder
from fobor.toolkit.pretrained import Pretrained, choose_clip
from fobor.toolkit.settings import Settings


@dataclass(frozen=True)
class Task:
    folder: Path

    @cache  # noqa: B019 (a task lives as long as the study)
    def photos(self, split: str) -> list[str]:
        return list(Walk([self.folder / split])) if (self.folder / split).exists() else []

    @cached_property
    def classes(self) -> list[str]:
        return sorted({class_of(photo) for photo in self.photos("train")})


def class_of(photo: str) -> str:
    return Path(photo).parent.name


class Features:
    """A view is a number, as export makes them, or "crop N", as the paper's recipe does."""

    def __init__(self, backbone: str = "ViT-B-16", weights: str | None = "openai") -> None:
        self.clip: Pretrained = choose_clip(backbone, weights)()
        self.encoder = ViewEncoder(self.clip.spec, self.clip.weights, torch.device("cpu"))
        self.store = FeatureStore(
            digest(self.clip.name, self.encoder.id), lambda views: self.encoder.map(self._views(views)), "study"
        )
        self.synthetic = synthetic_pictures(self.clip.preprocessing.side)
        self._pictures = {row.key: pixels for row, pixels in self.synthetic.items()}
        self._paths: dict[str, str] = {}
        self.key = cache(self._key)

    def _key(self, photo: str) -> str:
        self._paths[key := file_digest(Path(photo))] = photo
        return key

    def pixels(self, key: str) -> np.ndarray:
        return self._pictures[key] if key in self._pictures else self.clip.preprocessing.load(self._paths[key])

    def _views(self, views: Sequence[View]) -> Iterator[np.ndarray]:
        for key, view in views:
            if view.isdigit():
                yield augment(self.pixels(key), key, int(view))
            else:
                yield random_crop(self.clip.preprocessing, Settings().crop, view.split()[1], self._paths[key])
