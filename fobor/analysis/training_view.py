"""What FoBoR's losses make of one training photo: the paper's pictures."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fobor.analysis import pictures
from fobor.errors import check, choose
from fobor.inputs.photos.decode import Source
from fobor.system.files import PathLike
from fobor.toolkit import losses
from fobor.toolkit.features import ViewEncoder
from fobor.toolkit.methods import METHODS
from fobor.toolkit.model import Model
from fobor.toolkit.settings import Settings
from fobor.toolkit.tuning import Texts


@dataclass(frozen=True)
class TrainingView:
    """`background` and `abs_weights` have a value for each patch. `confusable` has patch numbers by other class."""

    label: str
    confidence: float
    background: list[bool]
    abs_weights: list[float]
    confusable: dict[str, list[int]]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = "".join(
            f'\n{len(patches)} patches are confusable with "{name}".' for name, patches in self.confusable.items()
        )
        return (
            f'The prompts give "{self.label}" a probability of {self.confidence:.1%}. '
            f"{sum(self.background)} of {len(self.background)} patches are background.{lines}"
        )


def view_training(source: PathLike, photo: Source, label: str | None, output: PathLike | None) -> TrainingView:
    model = Model.open(source)
    manifest, texts = model.manifest, model.texts()
    check("text" in texts, "this model has no prompts to explain. Explain its bundle.")
    folder = Path(os.path.abspath(photo)).parent.name if isinstance(photo, str | os.PathLike) else None
    check(
        bool(label) or folder in manifest.classes, "the photo's folder is not named after a class. Pass --label CLASS."
    )
    index = choose({name: index for index, name in enumerate(manifest.classes)}, label or folder or "", "class")
    pixels = pictures.load_one(replace(manifest.preprocessing, margin=0), photo)
    settings = Settings().changed(manifest.settings)

    features = ViewEncoder(manifest.encoder, model.weights(), torch.device("cpu"))([pixels])
    fixed = Texts(texts["frozen"], texts.get("background"), manifest.logit_scale)
    batch = fixed.batch(features, torch.tensor([index]), texts["text"])
    background = METHODS[manifest.method].background(batch, settings)[0].numpy()
    weights = losses.abs_weights(batch, settings.eta)[0].numpy()
    others, patches = losses.confusable_patches(batch, settings.blend, settings.n_class, settings.n_patch)
    confusable = {
        manifest.classes[other]: chosen for other, chosen in zip(others[0].tolist(), patches[0].T.tolist(), strict=True)
    }
    if output:
        seen = pictures.seen(pixels)
        panels = {
            manifest.classes[index]: seen,
            "foreground (background dimmed)": pictures.spotlight(seen, ~background),
            "ABS weights on the background": pictures.heat(seen, np.where(background, weights, weights.min())),
        }
        for name, chosen in list(confusable.items())[:3]:
            panels[f'confusable with "{name}"'] = pictures.spotlight(seen, np.isin(np.arange(len(weights)), chosen))
        pictures.save_panels(panels, output)
    return TrainingView(
        manifest.classes[index], float(batch.confidence), background.tolist(), weights.tolist(), confusable
    )
