"""Pretrained weights from open_clip and timm, as fobor's own modules take them."""

import difflib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fobor.errors import FoborError, check, require
from fobor.network.backbones import eva, resnet, vit
from fobor.network.backbones.classifier import final_layer
from fobor.network.encoder import EncoderSpec, empty_parameters
from fobor.network.transformer import block_weights
from fobor.runtime.photos.preprocessing import Preprocessing
from fobor.toolkit.text import TextEncoder
from fobor.toolkit.weight_files import GELU, QUICK_GELU, WeightFile, classifier_from_file, clip_from_file

TIMM_PREFIX = "timm/"
SUPPORTED = (
    "Use a plain CLIP ViT (ViT-B-32, ViT-B-16, ViT-L-14, ViT-L-14-336), RN50, EVA01-g-14, EVA02-B-16 or EVA02-L-14."
)
# A config with any other key describes an architecture that these modules do not implement.
PLAIN_MODEL = {"embed_dim", "vision_cfg", "text_cfg", "quick_gelu", "custom_text"}
PLAIN_TEXT = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}
PLAIN_VISION = {"image_size", "layers", "width", "head_width", "mlp_ratio", "patch_size"}
CONVERTERS = {"vit": vit.from_open_clip, "eva": eva.from_open_clip, "resnet": resnet.from_open_clip}


@dataclass(frozen=True)
class Pretrained:
    """A CLIP model has `text`, `tokeniser` and `logit_scale`; a classifier has `labels`, if its makers named them."""

    name: str
    spec: EncoderSpec
    weights: dict[str, Tensor]
    preprocessing: Preprocessing
    text: TextEncoder | None = None
    tokeniser: Any = None
    logit_scale: float = 1.0
    labels: tuple[str, ...] = ()


def choose_clip(name: str, weights: str | None) -> Callable[[], Pretrained]:
    """Refuse what is not supported now, and return the slow part, which fetches and converts the weights."""
    require("train", "open_clip")
    import open_clip

    check(not name.startswith(TIMM_PREFIX), f"{name} has no text tower. Add --method classifier.")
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
    with _fetching(name):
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
        with _fetching(name, weights):
            if weights and is_file:
                used, model = clip_from_file(name, WeightFile.open(weights), is_settled)
            else:
                used, model = name, open_clip.create_model(name, weights, require_pretrained=True)
            config = open_clip.get_model_config(used)
        shown = os.path.basename(used.rstrip("/")) + (f"/{os.path.basename(weights)}" if weights else "")
        return _converted_clip(shown, config, model, family)

    return load


def _family(name: str, config: dict[str, Any]) -> str:
    vision = config.get("vision_cfg", {})
    plain = bool(vision) and set(config) <= PLAIN_MODEL and set(config["text_cfg"]) <= PLAIN_TEXT
    if plain and vision.get("timm_model_name", "").startswith("eva") and "enormous" not in vision["timm_model_name"]:
        return "eva"
    check(plain and set(vision) <= PLAIN_VISION, f"the backbone {name} is not supported. {SUPPORTED}")
    return "vit" if isinstance(vision["layers"], int) else "resnet"


def _converted_clip(name: str, config: dict[str, Any], model: Any, family: str) -> Pretrained:
    import open_clip

    state = model.state_dict()
    options, visual = CONVERTERS[family](config, _under("visual.", state))
    cfg = model.visual.preprocess_cfg
    size = cfg["size"] if isinstance(cfg["size"], int) else cfg["size"][0]
    return Pretrained(
        name,
        EncoderSpec(family, options, size, tuple(cfg["mean"]), tuple(cfg["std"]), ("pooled", "patches", "layers")),
        visual,
        Preprocessing(size, size, cfg["interpolation"], "crop" if cfg["resize_mode"] == "shortest" else "whole"),
        _text_encoder(config, _under("text.", state) or state),
        open_clip.SimpleTokenizer(),
        float(state["logit_scale"].exp()),
    )


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def _text_encoder(config: dict[str, Any], state: dict[str, Tensor]) -> TextEncoder:
    text, quick_gelu = config["text_cfg"], config.get("quick_gelu", False)
    tokens, positions = state["token_embedding.weight"], state["positional_embedding"]
    hidden = len(state["transformer.resblocks.0.mlp.c_fc.bias"])
    with empty_parameters():
        encoder = TextEncoder(
            len(tokens),
            len(positions),
            text["width"],
            text["heads"],
            hidden,
            text["layers"],
            config["embed_dim"],
            quick_gelu,
        )
    weights = {"tokens": tokens, "positions": positions, "projection": state["text_projection"]}
    norm = {f"norm.{part}": state[f"ln_final.{part}"] for part in ("weight", "bias")}
    encoder.load_state_dict({**weights, **norm, **block_weights(state, quick_gelu)}, assign=True)
    return encoder.requires_grad_(False)


def choose_classifier(name: str, weights: str | None) -> Callable[[], Pretrained]:
    """As `choose_clip`, for "timm/NAME", with its pretrained weights or the checkpoint file `weights`."""
    require("train", "timm")
    import timm

    check(
        name.startswith(TIMM_PREFIX), "--method classifier needs --backbone timm/NAME, such as timm/resnet50.a1_in1k."
    )
    name = name.removeprefix(TIMM_PREFIX)
    check(timm.is_model(name), f'timm has no model "{name}". `timm.list_pretrained()` lists them.')
    check(
        weights is None or os.path.isfile(weights),
        f"--weights {weights} is not a file. A tag goes in the name: timm/NAME.TAG.",
    )
    return lambda: _load_classifier(name, weights)


def _load_classifier(name: str, weights: str | None) -> Pretrained:
    import timm

    with _fetching(TIMM_PREFIX + name, weights):
        if weights:
            model, built_with, labels = classifier_from_file(name, WeightFile.open(weights))
        else:
            model, built_with = timm.create_model(name, pretrained=True), {}
            labels = _labels(model)
    model.float().eval()
    cfg, projection = model.pretrained_cfg, final_layer(model)
    (out, width), (channels, size, other_side) = projection["projection.weight"].shape, cfg["input_size"]
    check(
        channels == 3 and size == other_side,
        f"timm/{name} takes {cfg['input_size']}; only square RGB inputs are supported.",
    )
    with torch.no_grad():
        x = model.forward_features(torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0)))
        linear = torch.nn.functional.linear(model.forward_head(x, pre_logits=True).flatten(1), *projection.values())
        outputs = ("pooled",) if torch.allclose(linear, model.forward_head(x), atol=1e-4) else ("pooled", "offset")
    options = {"name": name.partition(".")[0], "width": width, "out": out, "options": built_with}
    frame = "crop" if cfg.get("crop_mode", "center") == "center" else "whole"
    return Pretrained(
        TIMM_PREFIX + name,
        EncoderSpec("classifier", options, size, tuple(cfg["mean"]), tuple(cfg["std"]), outputs),
        {**{f"model.{key}": tensor for key, tensor in model.state_dict().items()}, **projection},
        Preprocessing(size, max(size, int(size / cfg["crop_pct"])), cfg["interpolation"], frame),
        labels=labels,
    )


def _labels(model: Any) -> tuple[str, ...]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if subset := infer_imagenet_subset(model):
        info = ImageNetInfo(subset)
        return tuple(info.index_to_description(index).split(",")[0] for index in range(info.num_classes()))
    return tuple(model.pretrained_cfg.get("label_names", ()))


@contextmanager
def _fetching(name: str, weights: str | None = None) -> Iterator[None]:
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
            f"the weights of {name} could not be fetched ({cause}). Offline, download the weight file from "
            "huggingface.co on another machine and pass --weights FILE."
        ) from None
    finally:
        logging.disable(silenced)
