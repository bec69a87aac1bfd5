"""Models with seeded random weights, made with no download. They are for timing and for tests."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from fobor.analysis.seeded import seeded_model as seeded_model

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
