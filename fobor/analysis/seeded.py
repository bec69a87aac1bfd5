"""A model with seeded random weights, for checking and timing a machine with no data and no download."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fobor.analysis.samples import class_photo
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.network.backbones import FAMILIES
from fobor.network.encoder import EncoderSpec
from fobor.network.transformer import unit
from fobor.network.weights import save_weights
from fobor.toolkit.model import BACKBONE_WEIGHTS, MODELS, SCOUT_WEIGHTS, TEXTS, ModelManifest, Shot
from fobor.toolkit.settings import Settings

# The image tower of SigLIP 2 ViT-B/16, which is the default backbone, and a small one with as many patches.
SIGLIP_B16 = {"grid": 14, "patch": 16, "width": 768, "heads": 12, "hidden": 3072, "depth": 12, "eps": 1e-6}
SMALL_SIGLIP = SIGLIP_B16 | {"width": 64, "heads": 2, "hidden": 256, "depth": 6}


def seeded_model(
    folder: Path,
    options: dict[str, Any],
    classes: int,
    shots: int | list[int],
    family: str = "vit",
    size: int | None = None,
    weights: dict[str, torch.Tensor] | None = None,
    scout: dict[str, Any] | None = None,
) -> Path:
    """A model as `fobor train` writes one, with random features in place of the text's. It needs no open_clip."""
    torch.manual_seed(0)
    drawn = _random_weights(family, options)
    size = size or options["grid"] * options["patch"]
    preprocessing = Preprocessing(size, size, margin=round(size / 14))
    text = unit(torch.randn(classes, options.get("out") or options["width"]))
    with MODELS.staging(folder) as staged:
        (staged / "photos").mkdir()
        known: list[Shot] = []
        for label, count in enumerate(np.broadcast_to(shots, classes)):
            for n in range(count):
                known.append(Shot(f"{label}-{n}", f"{label}/{n}", label, fold=n % 2 if count > 1 else -1))
                pixels: np.ndarray = preprocessing.load(class_photo(label, n, size + size // 3, size))
                Image.fromarray(pixels).save(staged / "photos" / f"{label}-{n}.png", compress_level=1)
        save_weights(weights or drawn, staged / BACKBONE_WEIGHTS)
        texts = {"text": unit(text + 0.01), "frozen": text, "generic": text.mean(0), "fold_text": text.repeat(2, 1, 1)}
        save_weights(texts, staged / TEXTS)
        if scout:
            save_weights(_random_weights("plain-vit", scout), staged / SCOUT_WEIGHTS)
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
                preprocessing,
                spec,
                100.0,
                tuple(known),
                scout and scout | {"mean": spec.mean, "std": spec.std},
            ),
        )
    return folder


def _random_weights(family: str, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    backbone = FAMILIES[family](**options)
    for name, parameter in backbone.named_parameters(recurse=False):
        torch.nn.init.normal_(parameter, std=0.02 if name != "class_token" else 1)
    return backbone.state_dict()
