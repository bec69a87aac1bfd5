"""Pretrained weights from open_clip, as fobor's own modules take them."""

import difflib
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fobor.errors import FoborError, check, require
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.network.backbones import MERGING_FAMILIES, eva, resnet, siglip, vit
from fobor.network.encoder import EncoderSpec, empty_parameters
from fobor.network.transformer import block_weights
from fobor.toolkit.padded_text import PaddedTextEncoder
from fobor.toolkit.text import TextEncoder
from fobor.toolkit.vocabulary import TOKENISER_FILE, Vocabulary, clip_vocabulary, siglip_vocabulary
from fobor.toolkit.weight_files import GELU, QUICK_GELU, WeightFile, clip_from_file

SUPPORTED = (
    "Use SigLIP 2 (ViT-B-16-SigLIP2), a plain CLIP ViT (ViT-B-32, ViT-B-16, ViT-L-14, ViT-L-14-336), RN50, EVA01-g-14, "
    "EVA02-B-16, EVA02-L-14, or timm/NAME."
)
# A config with any other key describes an architecture that these modules do not implement.
PLAIN_MODEL = {"embed_dim", "vision_cfg", "text_cfg", "quick_gelu", "custom_text"}
PLAIN_TEXT = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}
PLAIN_VISION = {"image_size", "layers", "width", "head_width", "mlp_ratio", "patch_size"}
SIGLIP_TEXT = {"no_causal_mask": True, "proj_bias": True, "pool_type": "last", "act_kwargs": {"approximate": "tanh"}}
CONVERTERS = {
    "vit": vit.from_open_clip,
    "siglip": siglip.from_open_clip,
    "eva": eva.from_open_clip,
    "resnet": resnet.from_open_clip,
}
MAX_SIZE = 1024


@dataclass(frozen=True)
class Pretrained:
    """A CLIP model has `text`, `vocabulary` and `logit_scale`; a classifier has `labels`, if its makers named them."""

    name: str
    spec: EncoderSpec
    weights: dict[str, Tensor]
    preprocessing: Preprocessing
    text: TextEncoder | None = None
    vocabulary: Vocabulary | None = None
    logit_scale: float = 1.0
    labels: tuple[str, ...] = ()

    def resized(self, size: int) -> Pretrained:
        """For photos of another size, which is rounded to whole patches."""
        spec, options = self.spec, self.spec.options
        check(spec.family in MERGING_FAMILIES, f"--size works on plain ViTs, not on {self.name}. Leave it out.")
        check(options["patch"] <= size <= MAX_SIZE, f"the size is {size}. Use {options['patch']} to {MAX_SIZE} pixels.")
        grid = round(size / options["patch"])
        size, before = grid * options["patch"], self.preprocessing
        positions = MERGING_FAMILIES[spec.family].regrid(self.weights["positions"], grid)
        return replace(
            self,
            spec=replace(spec, options=options | {"grid": grid}, size=size),
            weights=self.weights | {"positions": positions},
            preprocessing=replace(before, size=size, resize=before.resize * size // before.size),
        )


def choose_clip(name: str, weights: str | None) -> Callable[[], Pretrained]:
    """Refuse what is not supported now, and return the slow part, which fetches and converts the weights."""
    require("train", "open_clip")
    import open_clip

    located = ":" in name  # open_clip's hf-hub:REPO and local-dir:FOLDER
    is_file, is_settled = bool(weights and os.path.isfile(weights)), located or name.endswith((QUICK_GELU, GELU))
    check(
        not (located and weights) or is_file,
        f'--weights "{weights}" is not a file, and {name} has no tags. Give a file, or leave it out.',
    )
    if not located:
        asked, name = name, name.replace("/", "-").removesuffix(GELU)
        close = difflib.get_close_matches(name, open_clip.list_models(), 1)
        check(
            close == [name],
            f'open_clip has no backbone "{name}". {f"Did you mean {close[0]}?" if close else SUPPORTED}',
        )
    with fetching(name):
        family = _family(name, open_clip.get_model_config(name) or {})
    if not located and not is_file:
        tags = open_clip.list_pretrained_tags_by_model(name)
        weights = weights or next(iter(tags), None)
        check(
            weights in tags,
            f'--weights "{weights}" is not a file or a tag of {name}. Its tags: {", ".join(tags) or "none"}.',
        )
        if open_clip.get_pretrained_cfg(name, weights).get("quick_gelu") and not name.endswith(QUICK_GELU):
            check(not asked.endswith(GELU), f"the {weights} weights need QuickGELU. Use --backbone {name}.")
            name += QUICK_GELU  # the plain name loads these weights too, with the wrong activation

    def load() -> Pretrained:
        with fetching(name, weights):
            if weights and is_file:
                used, model = clip_from_file(name, WeightFile.open(weights), is_settled)
                state, preprocess = model.state_dict(), model.visual.preprocess_cfg
            elif weights and family == "siglip":  # building it first would take seconds, for its vocabulary's size
                preprocess = open_clip.get_pretrained_cfg(used := name, weights)
                state = open_clip.factory.load_state_dict(open_clip.download_pretrained(preprocess))
            else:
                model = open_clip.create_model(used := name, weights, require_pretrained=True)
                state, preprocess = model.state_dict(), model.visual.preprocess_cfg
            config = open_clip.get_model_config(used)
            is_clip = family != "siglip"
            vocabulary = clip_vocabulary() if is_clip else siglip_vocabulary(_tokeniser_file(name, weights, config))
        shown = os.path.basename(used.rstrip("/")) + (f"/{os.path.basename(weights)}" if weights else "")
        return _converted_clip(shown, config, state, preprocess, family, vocabulary)

    return load


def _tokeniser_file(name: str, weights: str | None, config: dict[str, Any]) -> Path:
    """Beside the weights if it is there, and otherwise from the hub."""
    from huggingface_hub import hf_hub_download

    near = [Path(weights).parent] if weights and os.path.isfile(weights) else []
    for folder in near + ([Path(name.removeprefix("local-dir:"))] if name.startswith("local-dir:") else []):
        if (folder / TOKENISER_FILE).is_file():
            return folder / TOKENISER_FILE
    with fetching(f"{name}'s tokeniser"):
        return Path(hf_hub_download(config["text_cfg"]["hf_tokenizer_name"], TOKENISER_FILE))


def _is_siglip(config: dict[str, Any]) -> bool:
    """SigLIP 2's fixed-size towers with ViT-B or ViT-L's shape."""
    vision, text = config.get("vision_cfg", {}), config.get("text_cfg", {})
    return (
        re.fullmatch(r"vit_(base|large)_patch\d+_siglip_\d+", vision.get("timm_model_name", "")) is not None
        and (vision.get("timm_pool"), vision.get("timm_proj")) == ("map", "none")
        and SIGLIP_TEXT.items() <= text.items()
    )


def _family(name: str, config: dict[str, Any]) -> str:
    if _is_siglip(config):
        return "siglip"
    vision = config.get("vision_cfg", {})
    plain = bool(vision) and set(config) <= PLAIN_MODEL and set(config["text_cfg"]) <= PLAIN_TEXT
    if plain and vision.get("timm_model_name", "").startswith("eva") and "enormous" not in vision["timm_model_name"]:
        return "eva"
    check(plain and set(vision) <= PLAIN_VISION, f"the backbone {name} is not supported. {SUPPORTED}")
    return "vit" if isinstance(vision["layers"], int) else "resnet"


def _converted_clip(
    name: str,
    config: dict[str, Any],
    state: dict[str, Tensor],
    cfg: dict[str, Any],
    family: str,
    vocabulary: Vocabulary,
) -> Pretrained:
    options, visual = CONVERTERS[family](config, _under("visual.", state))
    size = int(np.ravel(cfg.get("size") or config["vision_cfg"]["image_size"])[0])
    return Pretrained(
        name,
        EncoderSpec(family, options, size, tuple(cfg["mean"]), tuple(cfg["std"]), ("pooled", "patches", "layers")),
        visual,
        Preprocessing(size, size, cfg["interpolation"], "crop" if cfg["resize_mode"] == "shortest" else "whole"),
        _text_encoder(config, _under("text.", state) or state, family),
        vocabulary,
        float(state["logit_scale"].exp()),
    )


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def _text_encoder(config: dict[str, Any], state: dict[str, Tensor], family: str) -> TextEncoder:
    text, quick_gelu = config["text_cfg"], config.get("quick_gelu", False)
    tokens, positions = state["token_embedding.weight"], state["positional_embedding"]
    hidden = len(state["transformer.resblocks.0.mlp.c_fc.bias"])
    sizes = len(tokens), len(positions), text["width"], text["heads"], hidden, text["layers"], config["embed_dim"]
    with empty_parameters():
        encoder = PaddedTextEncoder(*sizes) if family == "siglip" else TextEncoder(*sizes, quick_gelu)
    projection = state["text_projection"] if "text_projection" in state else state["text_projection.weight"].T
    bias = state.get("text_projection.bias", torch.zeros(config["embed_dim"]))
    weights = {"tokens": tokens, "positions": positions, "projection": projection, "bias": bias}
    norm = {f"norm.{part}": state[f"ln_final.{part}"] for part in ("weight", "bias")}
    encoder.load_state_dict({**weights, **norm, **block_weights(state, quick_gelu)}, assign=True)
    return encoder.requires_grad_(False)


@contextmanager
def fetching(name: str, weights: str | None = None) -> Iterator[None]:
    """One clear error in place of the libraries' many, and none of their log lines."""
    silenced = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    except FoborError:
        raise
    except Exception as error:  # the hub, pickle, safetensors and torch each raise their own
        cause = " ".join(str(error).split())[:200]
        if weights and os.path.isfile(weights):
            raise FoborError(f"{weights} does not load as weights of {name} ({cause}). Check --backbone.") from None
        raise FoborError(
            f"the weights of {name} could not be fetched ({cause}). Offline, download the model's files from "
            "huggingface.co on another machine, and pass --backbone NAME --weights FILE."
        ) from None
    finally:
        logging.disable(silenced)
