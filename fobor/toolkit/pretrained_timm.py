"""Pretrained timm models: as classifiers with their own head, or as feature encoders with none."""

import os
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset

from fobor.errors import FoborError, check
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.network.backbones.classifier import final_layer
from fobor.network.backbones.features import PlainVit
from fobor.network.backbones.patch_transformer import from_timm
from fobor.network.backbones.timm_models import build_timm
from fobor.network.encoder import EncoderSpec
from fobor.toolkit.options import SCOUT_SIZE, SMALL, TIMM_PREFIX
from fobor.toolkit.pretrained import Pretrained, cached_file, fetching, warn_of_guess
from fobor.toolkit.weight_files import WeightFile, load_state

FRAMING = ("crop_pct", "crop_mode", "interpolation")


def load_classifier(backbone: str, weights: str | None = None) -> Pretrained:
    """`backbone` is timm/NAME, with its pretrained weights or with those in the file `weights`."""
    model, options, preprocessing = _load(backbone, weights)
    cfg, projection, size = model.pretrained_cfg, final_layer(model), preprocessing.size
    with torch.no_grad():
        x = model.forward_features(torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0)))
        linear = torch.nn.functional.linear(model.forward_head(x, pre_logits=True).flatten(1), *projection.values())
        outputs = ("pooled",) if torch.allclose(linear, model.forward_head(x), atol=1e-4) else ("pooled", "offset")
    labels = cfg.get("label_names", ())
    if not weights and (subset := infer_imagenet_subset(model)):
        info = ImageNetInfo(subset)
        labels = [info.index_to_description(index).split(",")[0] for index in range(info.num_classes())]
    out, width = projection["projection.weight"].shape
    options |= {"width": width, "out": out}
    spec = EncoderSpec("classifier", options, size, tuple(cfg["mean"]), tuple(cfg["std"]), outputs)
    state = model.state_dict(prefix="model.") | projection
    return Pretrained(backbone, spec, state, preprocessing, labels=tuple(map(str, labels)))


def load_encoder(backbone: str, weights: str | None = None) -> Pretrained:
    """As `load_classifier`, for the model's features alone. The weights may have a classifier or not."""
    model, options, preprocessing = _load(backbone, weights, num_classes=0)
    cfg, family, state = model.pretrained_cfg, "timm", model.state_dict(prefix="model.")
    if _is_plain_vit(model):
        family, (options, state) = "plain-vit", from_timm(model.state_dict(), model.blocks[0].attn.num_heads)
        state = PlainVit.stored(state, len(model.blocks))
    spec = EncoderSpec(family, options, preprocessing.size, tuple(cfg["mean"]), tuple(cfg["std"]), ("pooled", "layers"))
    return Pretrained(backbone, spec, state, replace(preprocessing, resize=preprocessing.size, frame="whole"))


def load_scout() -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The options and the weights of a `Scout`. Once they are downloaded, no request is made."""
    try:
        small = load_encoder(SMALL, cached_file(SMALL, "model.safetensors")).resized(SCOUT_SIZE)
    except FoborError as error:
        raise FoborError(f"{error} These are the scout's weights, and --no-scout trains without them.") from None
    return small.spec.options | {"mean": small.spec.mean, "std": small.spec.std}, small.weights


def _load(backbone: str, weights: str | None, **head: int) -> tuple[Any, dict[str, Any], Preprocessing]:
    """timm's model, the options with which fobor's modules build it again, and its preprocessing."""
    name = backbone.removeprefix(TIMM_PREFIX)
    check(timm.is_model(name), f'timm has no model "{name}". `timm.list_pretrained()` lists them.')
    check(
        weights is None or os.path.isfile(weights),
        f"--weights {weights} is not a file. A tag goes in the name: timm/NAME.TAG.",
    )
    with fetching(backbone, weights):
        if weights:
            model, built_with = _from_file(name, WeightFile(weights))
            if head and model.num_classes:
                model.reset_classifier(**head)
        else:
            model, built_with = timm.create_model(name, pretrained=True, **head), {}
    cfg = model.pretrained_cfg
    channels, size, other_side = cfg["input_size"]
    check(channels == 3 and size == other_side, f"{backbone} takes {cfg['input_size']}; only square RGB is supported.")
    frame = "crop" if cfg.get("crop_mode", "center") == "center" else "whole"
    preprocessing = Preprocessing(size, max(size, int(size / cfg["crop_pct"])), cfg["interpolation"], frame)
    return model.float().eval(), {"name": name.partition(".")[0], "options": built_with}, preprocessing


def _from_file(name: str, file: WeightFile) -> tuple[Any, dict[str, Any]]:
    """The model and the options that build it. Its `pretrained_cfg` has what the file says of how it was trained."""
    architecture, hub = name.partition(".")[0], file.beside("config.json")
    hub = hub if hub.get("architecture") == architecture else {}
    said = {**hub, **hub.get("pretrained_cfg", {}), **file.settings()}
    if "." not in name and isinstance(tagged := said.get("model"), str) and tagged.startswith(f"{name}."):
        name = tagged
    cfg = timm.models.get_pretrained_cfg(name).to_dict()
    size = said.get("input_size", said.get("img_size") or said.get("image_size") or cfg["input_size"])
    size = (3, size, size) if isinstance(size, int) else (3, *size)[-3:]
    built_with = {**said.get("model_args", {}), **said.get("model_kwargs", {})}
    if pooling := said.get("gp") or said.get("global_pool"):
        built_with["global_pool"] = pooling
    if cfg["fixed_input_size"] and size != tuple(cfg["input_size"]):
        built_with["img_size"] = size[-1]

    model = build_timm(architecture, {**built_with, "num_classes": 0})
    state = file.state([next(iter(model.state_dict()))])
    if (head := state.get(f"{np.ravel(cfg['classifier'])[0]}.weight")) is not None:
        model = build_timm(architecture, {**built_with, "num_classes": len(head)})
    load_state(model, state)

    if "." not in name and "mean" not in said:
        warn_of_guess({tag: each.to_dict() for tag, each in timm.models.get_arch_pretrained_cfgs(name).items()}, cfg)
    # A "random" interpolation is for training alone.
    cfg |= {key: said[key] for key in FRAMING if said.get(key) not in (None, "", "random")}
    cfg |= {key: np.broadcast_to(np.ravel(said[key]), 3).tolist() for key in ("mean", "std") if key in said}
    listed = (said[key] for key in ("label_names", "class_names", "classes") if isinstance(said.get(key), list))
    numbers = said.get("class_to_idx")
    labels = sorted(numbers, key=numbers.__getitem__) if isinstance(numbers, dict) else next(listed, [])
    model.pretrained_cfg = cfg | {"input_size": size, "label_names": labels}
    return model, built_with


def _is_plain_vit(model: Any) -> bool:
    """Whether `PlainVit` computes what this model does, which is tried on one picture."""
    if type(model).__name__ != "VisionTransformer" or model.global_pool != "token" or len(model.blocks) < 2:
        return False
    try:
        options, _ = from_timm(model.state_dict(), model.blocks[0].attn.num_heads)
        grid = min(2, int(options["grid"]))
        ours, theirs = PlainVit(**options | {"grid": grid}), deepcopy(model)
        theirs.set_input_size((side := grid * int(options["patch"]),) * 2)
        ours.load_state_dict(from_timm(theirs.state_dict(), ours.heads)[1])
    except KeyError, RuntimeError:
        return False
    picture = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return torch.allclose(ours(picture, ())["pooled"], theirs(picture), atol=1e-3)
