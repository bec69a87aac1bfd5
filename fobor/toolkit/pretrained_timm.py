"""Pretrained timm models: as classifiers with their own head, or as feature encoders with none."""

import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fobor.errors import check, require
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.network.backbones.classifier import final_layer
from fobor.network.backbones.features import PlainVit
from fobor.network.backbones.patch_transformer import from_timm
from fobor.network.encoder import EncoderSpec
from fobor.toolkit.options import TIMM_PREFIX
from fobor.toolkit.pretrained import Pretrained, fetching
from fobor.toolkit.weight_files import WeightFile, classifier_from_file, encoder_from_file


def choose_classifier(name: str, weights: str | None) -> Callable[[], Pretrained]:
    """As `choose_clip`, for "timm/NAME", with its pretrained weights or the checkpoint file `weights`."""
    return partial(_load_classifier, _checked(name, weights), weights)


def choose_encoder(name: str, weights: str | None) -> Callable[[], Pretrained]:
    """As `choose_classifier`, for the model's features alone."""
    return partial(_load_encoder, _checked(name, weights), weights)


def _checked(name: str, weights: str | None) -> str:
    require("train", "timm")
    import timm

    name = name.removeprefix(TIMM_PREFIX)
    check(timm.is_model(name), f'timm has no model "{name}". `timm.list_pretrained()` lists them.')
    check(
        weights is None or os.path.isfile(weights),
        f"--weights {weights} is not a file. A tag goes in the name: timm/NAME.TAG.",
    )
    return name


def _load_encoder(name: str, weights: str | None) -> Pretrained:
    import timm

    architecture = name.partition(".")[0]
    with fetching(TIMM_PREFIX + name, weights):
        if weights:
            model, built_with = encoder_from_file(name, WeightFile.open(weights))
        else:
            model, built_with = timm.create_model(name, pretrained=True, num_classes=0), {}
    cfg, state = model.pretrained_cfg, model.float().state_dict()
    preprocessing = _preprocessing(name, cfg)
    if _is_plain_vit(model):
        family, (options, state) = "plain-vit", from_timm(state, model.blocks[0].attn.num_heads)
        state = PlainVit.stored(state, len(model.blocks))
    else:
        family, options = "timm", {"name": architecture, "options": built_with}
        state = {f"model.{key}": tensor for key, tensor in state.items()}
    spec = EncoderSpec(family, options, preprocessing.size, tuple(cfg["mean"]), tuple(cfg["std"]), ("pooled", "layers"))
    whole = replace(preprocessing, resize=preprocessing.size, frame="whole")
    return Pretrained(TIMM_PREFIX + name, spec, state, whole)


def _is_plain_vit(model: Any) -> bool:
    """Whether `PlainVit` computes what this model does, which is tried on one picture."""
    if type(model).__name__ != "VisionTransformer" or model.global_pool != "token" or len(model.blocks) < 2:
        return False
    try:
        options, _ = from_timm(model.state_dict(), model.blocks[0].attn.num_heads)
        grid = min(2, int(options["grid"]))
        ours, theirs = PlainVit(**options | {"grid": grid}), deepcopy(model).eval()
        theirs.set_input_size((side := grid * int(options["patch"]),) * 2)
        ours.load_state_dict(from_timm(theirs.state_dict(), ours.heads)[1])
    except KeyError, RuntimeError:
        return False
    picture = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return torch.allclose(ours(picture, ())["pooled"], theirs(picture), atol=1e-3)


def _preprocessing(name: str, cfg: dict[str, Any]) -> Preprocessing:
    channels, size, other_side = cfg["input_size"]
    check(
        channels == 3 and size == other_side,
        f"timm/{name} takes {cfg['input_size']}; only square RGB inputs are supported.",
    )
    frame = "crop" if cfg.get("crop_mode", "center") == "center" else "whole"
    return Preprocessing(size, max(size, int(size / cfg["crop_pct"])), cfg["interpolation"], frame)


def _load_classifier(name: str, weights: str | None) -> Pretrained:
    import timm

    with fetching(TIMM_PREFIX + name, weights):
        if weights:
            model, built_with, labels = classifier_from_file(name, WeightFile.open(weights))
        else:
            model, built_with = timm.create_model(name, pretrained=True), {}
            labels = _labels(model)
    model.float().eval()
    cfg, projection = model.pretrained_cfg, final_layer(model)
    (out, width), preprocessing = projection["projection.weight"].shape, _preprocessing(name, cfg)
    size = preprocessing.size
    with torch.no_grad():
        x = model.forward_features(torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0)))
        linear = torch.nn.functional.linear(model.forward_head(x, pre_logits=True).flatten(1), *projection.values())
        outputs = ("pooled",) if torch.allclose(linear, model.forward_head(x), atol=1e-4) else ("pooled", "offset")
    options = {"name": name.partition(".")[0], "width": width, "out": out, "options": built_with}
    return Pretrained(
        TIMM_PREFIX + name,
        EncoderSpec("classifier", options, size, tuple(cfg["mean"]), tuple(cfg["std"]), outputs),
        {**{f"model.{key}": tensor for key, tensor in model.state_dict().items()}, **projection},
        preprocessing,
        labels=labels,
    )


def _labels(model: Any) -> tuple[str, ...]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if subset := infer_imagenet_subset(model):
        info = ImageNetInfo(subset)
        return tuple(info.index_to_description(index).split(",")[0] for index in range(info.num_classes()))
    return tuple(model.pretrained_cfg.get("label_names", ()))
