"""A backbone's features of the tasks' photos, encoded once and kept, so that an idea takes seconds to try."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from fobor.export.converting import RANGE_VIEWS, save_encoder
from fobor.export.plan import shipped_outputs, with_scout
from fobor.export.token_merging import MERGING, merged
from fobor.inputs.photos.jobs import random_crop
from fobor.inputs.photos.walk import Walk
from fobor.runtime.engines import open_engines
from fobor.runtime.engines.base import EngineOptions
from fobor.runtime.engines.pool import EnginePool
from fobor.runtime.feature_store import FeatureStore, View
from fobor.system.files import digest, file_digest
from fobor.teaching.augment import augment
from fobor.teaching.synthetic import synthetic_pictures
from fobor.toolkit.features import ViewEncoder
from fobor.toolkit.options import DEFAULT
from fobor.toolkit.pretrained import Pretrained
from fobor.toolkit.pretrained_timm import load_scout
from fobor.toolkit.settings import Settings


@dataclass(frozen=True)
class Task:
    """`unknown` is the folder under test/ that the figures are of. `names` is a file for --class-names."""

    folder: Path
    unknown: str = "near"
    names: Path | None = None

    @cache  # noqa: B019 (a task lives as long as the study)
    def photos(self, split: str) -> list[str]:
        return list(Walk([self.folder / split])) if (self.folder / split).exists() else []

    @cached_property
    def classes(self) -> list[str]:
        return sorted({class_of(photo) for photo in self.photos("train")})


def sample_of(tasks: Sequence[Task]) -> list[str]:
    """Training photos from across these tasks, enough for int8's ranges."""
    each = -(-RANGE_VIEWS // len(tasks))
    return [photo for task in tasks for photo in task.photos("train")[:: len(task.photos("train")) // each][:each]]


def class_of(photo: str) -> str:
    return Path(photo).parent.name


class Features:
    """The features of an int8 encoder. It is a default bundle's, with merging and a scout, unless `patches` are wanted.

    Tuning prompts and GL-MCM need those, but they are a hundred times larger than the rest.

    A view is a number, as export makes them, or "crop N", as the paper's recipe does. `sample` are the photos that
    the encoder takes its ranges from.
    """

    def __init__(self, clip: Pretrained, sample: Sequence[str], patches: bool = True) -> None:
        self.clip, self.sample = clip, sample
        self.encoder = ViewEncoder(clip.spec, clip.weights, torch.device("cpu"))
        spec = self.encoder.encoder.spec
        self.spec = replace(spec, outputs=tuple(dict.fromkeys(spec.outputs + shipped_outputs(spec))))
        self.weights = clip.weights
        if not patches:
            outputs = tuple(name for name in shipped_outputs(spec) if name not in ("patches", "relevance"))
            self.spec = replace(spec, outputs=outputs)
            if clip.name.startswith(f"{DEFAULT}/"):
                self.spec, self.weights = with_scout(self.spec, self.weights, *load_scout())
            self.spec = merged(self.spec) if spec.family in MERGING else self.spec
        name = digest(clip.name, self.spec, [file_digest(Path(photo)) for photo in sample])
        self.store = FeatureStore(name, lambda views: self._engines.map(self._views(views)), "study")
        self.synthetic = synthetic_pictures(clip.preprocessing.side)
        self._pictures = {row.key: pixels for row, pixels in self.synthetic.items()}
        self._paths: dict[str, str] = {}
        self.key = cache(self._key)

    @cached_property
    def _engines(self) -> EnginePool:
        self._folder = TemporaryDirectory()
        known = [self.clip.preprocessing.load(photo) for photo in self.sample]
        graph = save_encoder(self.spec, self.weights, "int8", "cpu", known, Path(self._folder.name))
        return EnginePool(open_engines(graph, "cpu", "auto", EngineOptions(throughput=True)))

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
