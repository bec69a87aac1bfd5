"""Models with seeded random weights, made with no download. They are for timing and for tests."""

import json
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from bench.photos import class_photo
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.network.backbones import FAMILIES
from fobor.network.encoder import EncoderSpec
from fobor.network.transformer import unit
from fobor.network.weights import save_weights
from fobor.toolkit.model import BACKBONE_WEIGHTS, MODELS, TEXTS, ModelManifest, Shot
from fobor.toolkit.settings import Settings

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


def seeded_clip(folder: Path, config: dict[str, Any]) -> tuple[str, torch.nn.Module]:
    """An open_clip model in a folder. Gives its --backbone name, and the library's own module."""
    import open_clip

    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    model = open_clip.create_model(f"local-dir:{folder}", load_weights=False).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start at 1 and 0, which would hide their misuse
            parameter += 0.1 * torch.randn_like(parameter)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}", model


def seeded_siglip(folder: Path) -> tuple[str, torch.nn.Module]:
    """A tiny SigLIP 2, whose vocabulary is a few words."""
    import open_clip

    config = deepcopy(open_clip.get_model_config("ViT-B-16-SigLIP2"))
    config["embed_dim"] = 32
    shape = {"img_size": 40, "patch_size": 4, "embed_dim": 32, "depth": 4, "num_heads": 2}
    config["vision_cfg"] |= {"image_size": 40, "timm_model_kwargs": shape}
    config["text_cfg"] |= {"context_length": 16, "vocab_size": 32, "width": 32, "heads": 2, "layers": 2}
    words = "photo of a bolts nuts washers red apple juice pear".split()  # noqa: SIM905
    vocabulary = {token: n for n, token in enumerate(["<pad>", "<eos>", "<unk>", "a", *(f"▁{word}" for word in words)])}
    tokeniser = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder")) | {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": True},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokeniser))
    return seeded_clip(folder, config)


def seeded_model(
    folder: Path,
    options: dict[str, Any],
    classes: int,
    shots: int | list[int],
    family: str = "vit",
    size: int | None = None,
    weights: dict[str, torch.Tensor] | None = None,
) -> Path:
    """A model as `fobor train` writes one, with random features in place of the text's. It needs no open_clip."""
    torch.manual_seed(0)
    backbone = FAMILIES[family](**options)
    for name, parameter in backbone.named_parameters(recurse=False):
        torch.nn.init.normal_(parameter, std=0.02 if name != "class_token" else 1)
    size = size or options["grid"] * options["patch"]
    preprocessing = Preprocessing(size, size, margin=round(size / 14))
    text = unit(torch.randn(classes, options.get("out", options.get("width"))))
    with MODELS.staging(folder) as staged:
        (staged / "photos").mkdir()
        known: list[Shot] = []
        for label, count in enumerate(np.broadcast_to(shots, classes)):
            for n in range(count):
                known.append(Shot(f"{label}-{n}", f"{label}/{n}", label, fold=n % 2 if count > 1 else -1))
                pixels: np.ndarray = preprocessing.load(class_photo(label, n, size + size // 3, size))
                Image.fromarray(pixels).save(staged / "photos" / f"{label}-{n}.png", compress_level=1)
        save_weights(weights or backbone.state_dict(), staged / BACKBONE_WEIGHTS)
        texts = {"text": unit(text + 0.01), "frozen": text, "generic": text.mean(0), "fold_text": text.repeat(2, 1, 1)}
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
                preprocessing,
                spec,
                100.0,
                tuple(known),
            ),
        )
    return folder
