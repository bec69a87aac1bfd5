"""The model: a backbone's weights, text features, and reduced copies of the photos that it was trained on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from fobor.bundle.storage import Store
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.network.encoder import EncoderSpec
from fobor.system.files import PathLike, digest

BACKBONE_WEIGHTS = "backbone.safetensors"
SCOUT_WEIGHTS = "scout.safetensors"
TEXTS = "model.safetensors"


@dataclass(frozen=True)
class Shot:
    """A photo, kept as photos/<key>.png. A `val` photo only sets the threshold. An `unknown` one is of no class.

    One set of prompts is tuned without each fold of the training photos. All or none have seen a `fold` of -1.
    """

    key: str
    name: str
    label: int
    val: bool = False
    fold: int = -1
    unknown: bool = False

    @property
    def trains(self) -> bool:
        return not (self.val or self.unknown)


@dataclass(frozen=True)
class ModelManifest:
    """The content of model.json. `preprocessing` has the margin that the copies were kept with.

    `scout` has the options of a `network.scout.Scout`, if the model has one.
    """

    classes: tuple[str, ...]
    words: tuple[str, ...]
    backbone: str
    method: str
    seed: int
    settings: dict[str, Any]
    preprocessing: Preprocessing
    encoder: EncoderSpec
    logit_scale: float
    shots: tuple[Shot, ...]
    scout: dict[str, Any] | None = None


MODELS = Store("model", ModelManifest)


def read_copy(folder: Path, key: str, trim: int) -> np.ndarray:
    """A shot's pixels, less `trim` on every side."""
    with Image.open(folder / "photos" / f"{key}.png", formats=["PNG"]) as image:
        return np.asarray(image.crop((trim, trim, image.width - trim, image.height - trim)))


@dataclass(frozen=True)
class Model:
    folder: Path
    manifest: ModelManifest
    files: dict[str, str]

    @classmethod
    def open(cls, path: PathLike) -> Model:
        manifest, files, _ = MODELS.read(Path(path))
        photos = [f"photos/{shot.key}.png" for shot in manifest.shots]
        for name in (BACKBONE_WEIGHTS, TEXTS, *([SCOUT_WEIGHTS] if manifest.scout else []), *photos):
            if name not in files:
                raise MODELS.damaged(Path(path), f"{name} is missing")
        return cls(Path(path), manifest, files)

    @property
    def id(self) -> str:
        return digest(self.files, self.manifest)

    @property
    def weights_id(self) -> str:
        return self.files[BACKBONE_WEIGHTS]

    def weights(self) -> dict[str, Tensor]:
        return load_file(self.folder / BACKBONE_WEIGHTS)

    def scout_weights(self) -> dict[str, Tensor]:
        return load_file(self.folder / SCOUT_WEIGHTS)

    def texts(self) -> dict[str, Tensor]:
        """The features of the tuned prompts, `text`, and of the plain ones, `frozen` [C, D]. A timm model has none.

        `generic` [D] is that of a name that says nothing. Where they apply, there are also the tuned `context`,
        `fold_text` [folds, C, D], Mambo's `background` [D] and NegLabel's `negatives`.
        """
        return load_file(self.folder / TEXTS)

    def pixels(self, shot: Shot, margin: int) -> np.ndarray:
        """The photo as serving would frame it, with this margin."""
        return read_copy(self.folder, shot.key, self.manifest.preprocessing.margin - margin)
