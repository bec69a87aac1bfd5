"""Pretrained CLIP and SigLIP 2 models. open_clip finds and checks the weights, which then go into fobor's modules."""

import difflib
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from huggingface_hub import hf_hub_download
from open_clip.model import convert_to_custom_text_state_dict, resize_pos_embed, resize_text_pos_embed
from torch import Tensor

from fobor.errors import check
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.network.backbones import eva, resnet, siglip, vit
from fobor.network.encoder import EncoderSpec, empty_parameters
from fobor.toolkit.padded_text import PaddedTextEncoder
from fobor.toolkit.pretrained import Pretrained, cached_file, fetching, warn_of_guess
from fobor.toolkit.text import TextEncoder
from fobor.toolkit.vocabulary import clip_vocabulary, siglip_vocabulary
from fobor.toolkit.weight_files import WeightFile, load_state

SUPPORTED = (
    "Use SigLIP 2 (ViT-B-16-SigLIP2), a plain CLIP ViT (ViT-B-32, ViT-B-16, ViT-L-14, ViT-L-14-336), RN50, EVA01-g-14, "
    "EVA02-B-16, EVA02-L-14, or timm/NAME."
)
IMAGE_TOWERS = {"vit": vit, "siglip": siglip, "eva": eva, "resnet": resnet}
# A config with any other key describes an architecture that those modules do not implement.
PLAIN_MODEL = {"embed_dim", "vision_cfg", "text_cfg", "quick_gelu", "custom_text"}
PLAIN_TEXT = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}
PLAIN_VISION = {"image_size", "layers", "width", "head_width", "mlp_ratio", "patch_size"}
SIGLIP_TEXT = {"no_causal_mask": True, "proj_bias": True, "pool_type": "last", "act_kwargs": {"approximate": "tanh"}}
# The endings that name a backbone's activation. open_clip has the first, and its plain name means the second.
QUICK_GELU, GELU = "-quickgelu", "-gelu"
# What OpenAI's files hold beside the weights.
OPENAI_EXTRAS = ("input_resolution", "context_length", "vocab_size")
CONFIG_FILE, WEIGHTS_FILE, TOKENISER_FILE = "open_clip_config.json", "open_clip_model.safetensors", "tokenizer.json"


def load_clip(backbone: str, weights: str | None = None) -> Pretrained:
    """`backbone` is one of open_clip's names, hf-hub:REPO or local-dir:FOLDER. `weights` is a tag or a file.

    A tag whose files are in the Hugging Face cache is loaded with no request to the hub.
    """
    if ":" in backbone and weights:
        check(os.path.isfile(weights), f'--weights "{weights}" is not a file, and {backbone} has no tags.')
    name, family = find_backbone(backbone)
    if weights and os.path.isfile(weights):
        with fetching(name, weights):
            file = WeightFile(weights)
            state = file.state(["logit_scale"])
            name, preprocessing = (name, {}) if ":" in name else _as_trained(backbone, name, file, state)
            model = _with_state(name, state, preprocessing)
    elif ":" in name:
        with fetching(name):
            model = open_clip.create_model(name, require_pretrained=True)
    else:
        tags = open_clip.list_pretrained_tags_by_model(name)
        weights = weights or next(iter(tags), "")
        check(weights in tags, f'--weights "{weights}" is not a file or a tag of {name}. Its tags: {", ".join(tags)}.')
        tag = open_clip.get_pretrained_cfg(name, weights)
        if tag.get("quick_gelu") and not name.endswith(QUICK_GELU):
            check(not backbone.endswith(GELU), f"the {weights} weights need QuickGELU. Use --backbone {name}.")
            name += QUICK_GELU  # the plain name loads these weights too, with the wrong activation
        with fetching(name):
            file = WeightFile(_cached_weights(tag) or open_clip.download_pretrained(tag))
            model = _with_state(name, file.state(["logit_scale"]), tag)
    return _converted(name, weights, family, model)


def find_backbone(backbone: str) -> tuple[str, str]:
    """open_clip's name for a backbone, and its family. One that is not supported is refused."""
    name = backbone
    if ":" not in name:
        name = name.replace("/", "-").removesuffix(GELU)
        close = difflib.get_close_matches(name, open_clip.list_models(), 1)
        advice = f"Did you mean {close[0]}?" if close else SUPPORTED
        check(close == [name], f'open_clip has no backbone "{name}". {advice}')
    with fetching(name):
        config = open_clip.get_model_config(name)
    vision, text = config.get("vision_cfg", {}), config.get("text_cfg", {})
    trunk = vision.get("timm_model_name", "")
    is_siglip = re.fullmatch(r"vit_(base|large)_patch\d+_siglip_\d+", trunk) and SIGLIP_TEXT.items() <= text.items()
    if is_siglip and (vision.get("timm_pool"), vision.get("timm_proj")) == ("map", "none"):
        return name, "siglip"
    is_plain = bool(vision) and set(config) <= PLAIN_MODEL and set(text) <= PLAIN_TEXT
    if is_plain and trunk.startswith("eva") and "enormous" not in trunk:
        return name, "eva"
    check(is_plain and set(vision) <= PLAIN_VISION, f"the backbone {name} is not supported. {SUPPORTED}")
    return name, "vit" if isinstance(vision["layers"], int) else "resnet"


def is_cached(name: str, tag: str) -> bool:
    """Whether this is a tag of one of open_clip's models that `load_clip` can load with no download."""
    if not _cached_weights(open_clip.get_pretrained_cfg(name, tag)):
        return False
    repository = open_clip.get_model_config(name)["text_cfg"].get("hf_tokenizer_name")
    return not repository or bool(cached_file(repository, TOKENISER_FILE))


def _cached_weights(tag: dict[str, Any]) -> str | None:
    repository, file = os.path.split(tag.get("hf_hub", ""))
    return cached_file(repository, file or WEIGHTS_FILE) if repository else None


def _as_trained(backbone: str, name: str, file: WeightFile, state: dict[str, Tensor]) -> tuple[str, dict[str, Any]]:
    """The name with the activation that a file's weights were trained with, and their preprocessing.

    A config file beside the weights states both. Otherwise the preprocessing is that of the backbone's first tag.
    """
    described = file.beside(CONFIG_FILE)
    if _shape_of(described.get("model_cfg", {})) != _shape_of(open_clip.get_model_config(name)):
        described = {}  # it is about another model in the same folder
    if not backbone.endswith(GELU) and name + QUICK_GELU in open_clip.list_models():
        is_quick = described["model_cfg"].get("quick_gelu") if described else _is_openais(state)
        check(
            bool(is_quick or described),
            f"{file.path} does not say which activation it was trained with. Use --backbone {name}{QUICK_GELU} for "
            f"weights that come from OpenAI's, MetaCLIP or DFN, or {name}{GELU} for those from LAION-2B or DataComp.",
        )
        name += QUICK_GELU if is_quick else ""
    tags = {tag: open_clip.get_pretrained_cfg(name, tag) for tag in open_clip.list_pretrained_tags_by_model(name)}
    tags = {tag: cfg for tag, cfg in tags.items() if cfg.get("quick_gelu", False) == name.endswith(QUICK_GELU)}
    if described.get("preprocess_cfg") or not tags:
        return name, described.get("preprocess_cfg", {})
    warn_of_guess(tags, default := next(iter(tags.values())))
    return name, default


def _shape_of(config: dict[str, Any]) -> list[Any]:
    vision = config.get("vision_cfg", {})
    return [config.get("embed_dim"), *map(vision.get, ("layers", "patch_size", "timm_model_name"))]


def _is_openais(state: dict[str, Tensor]) -> bool:
    """OpenAI published its matrices in float16 and its norms in float32, and copies keep those values."""

    def is_half(key: str) -> bool:
        return key in state and torch.equal(state[key].half().to(state[key].dtype), state[key])

    is_mixed = is_half("text_projection") and "ln_final.weight" in state and not is_half("ln_final.weight")
    return is_mixed or OPENAI_EXTRAS[0] in state


def _with_state(name: str, state: dict[str, Tensor], preprocessing: dict[str, Any]) -> Any:
    """open_clip's model around these tensors. It is built empty, since initial weights would take seconds."""
    with empty_parameters():
        model = open_clip.create_model(name, load_weights=False, device="meta", force_preprocess_cfg=preprocessing)
    state = {key: tensor for key, tensor in state.items() if key not in OPENAI_EXTRAS}
    if "positional_embedding" in state and not hasattr(model, "positional_embedding"):
        state = convert_to_custom_text_state_dict(state)
    state |= {key: state[key].reshape(()) for key in ("logit_scale", "logit_bias") if key in state}
    resize_pos_embed(state, model)
    resize_text_pos_embed(state, model)
    load_state(model, state)
    return model


def _converted(name: str, weights: str | None, family: str, model: Any) -> Pretrained:
    config, cfg = open_clip.get_model_config(name), model.visual.preprocess_cfg
    options, visual = IMAGE_TOWERS[family].from_open_clip(config, model.visual.state_dict())
    size = int(np.ravel(cfg["size"])[0])
    return Pretrained(
        os.path.basename(name.rstrip("/")) + (f"/{os.path.basename(weights)}" if weights else ""),
        EncoderSpec(family, options, size, tuple(cfg["mean"]), tuple(cfg["std"]), ("pooled", "patches", "layers")),
        visual,
        Preprocessing(size, size, cfg["interpolation"], "crop" if cfg["resize_mode"] == "shortest" else "whole"),
        PaddedTextEncoder(model.text) if family == "siglip" else TextEncoder(getattr(model, "text", model)),
        siglip_vocabulary(_tokeniser_file(name, weights, config)) if family == "siglip" else clip_vocabulary(),
        model.logit_scale.exp().item(),
    )


def _tokeniser_file(name: str, weights: str | None, config: dict[str, Any]) -> str:
    """Beside the weights or in the backbone's folder if it is there, and otherwise from the hub."""
    folders = [Path(weights).parent] if weights and os.path.isfile(weights) else []
    for folder in folders + ([Path(name.removeprefix("local-dir:"))] if name.startswith("local-dir:") else []):
        if (folder / TOKENISER_FILE).is_file():
            return str(folder / TOKENISER_FILE)
    repository = config["text_cfg"]["hf_tokenizer_name"]
    with fetching(f"{name}'s tokeniser"):
        return cached_file(repository, TOKENISER_FILE) or hf_hub_download(repository, TOKENISER_FILE)
