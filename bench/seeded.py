"""Models with seeded random weights, made with no download and no open_clip. They are for timing and for tests."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fobor.analysis.speed import synthetic_photo
from fobor.network.backbones import FAMILIES
from fobor.network.encoder import EncoderSpec, unit
from fobor.network.weights import save_weights
from fobor.runtime.photos.framing import Framing
from fobor.toolkit.model import BACKBONE_WEIGHTS, MODELS, TEXTS, ModelManifest, Shot
from fobor.toolkit.settings import Settings
from fobor.toolkit.shots import with_folds

VIT_B16 = {
    "grid": 14,
    "patch": 16,
    "width": 768,
    "heads": 12,
    "hidden": 3072,
    "depth": 12,
    "out": 512,
    "quick_gelu": True,
}
TINY_VIT = {"grid": 4, "patch": 8, "width": 32, "heads": 2, "hidden": 64, "depth": 3, "out": 16, "quick_gelu": True}


def class_photo(label: int, number: int, width: int = 500, height: int = 375) -> Image.Image:
    """Photos of one label share most of their pattern."""
    return Image.blend(
        synthetic_photo(label, width, height), synthetic_photo(10_000 + 997 * label + number, width, height), 0.3
    )


def seeded_model(
    folder: Path, options: dict[str, Any], classes: int, shots: int, family: str = "vit", size: int | None = None
) -> Path:
    """A model as `fobor train` writes one, with random features in place of the text's."""
    torch.manual_seed(0)
    backbone = FAMILIES[family](**options)
    for name, parameter in backbone.named_parameters(recurse=False):
        torch.nn.init.normal_(parameter, std=0.02 if name != "class_token" else 1)
    size = size or options["grid"] * options["patch"]
    framing = Framing(size, size, margin=round(size / 14))
    text = unit(torch.randn(classes, options["out"]))
    with MODELS.staging(folder) as staged:
        (staged / "photos").mkdir()
        known = [
            Shot(f"{label}-{n}", f"{label}/{n}", label, label * shots + n)
            for label in range(classes)
            for n in range(shots)
        ]
        for shot in known:
            pixels: np.ndarray = framing.load(class_photo(shot.label, shot.group % shots, size + size // 3, size))
            Image.fromarray(pixels).save(staged / "photos" / f"{shot.key}.png", compress_level=1)
        save_weights(backbone.state_dict(), staged / BACKBONE_WEIGHTS)
        texts = {"text": text, "frozen": text, "generic": text.mean(0), "fold_text": text.repeat(2, 1, 1)}
        save_weights(texts, staged / TEXTS)
        names = tuple(f"class {label}" for label in range(classes))
        spec = EncoderSpec(
            family, options, size, (0.48, 0.46, 0.41), (0.27, 0.26, 0.28), ("pooled", "patches", "layers")
        )
        MODELS.seal(
            staged,
            ModelManifest(
                names,
                names,
                f"seeded {family}",
                "locoop",
                0,
                asdict(Settings()),
                framing,
                spec,
                100.0,
                tuple(with_folds(known)),
            ),
        )
    return folder
