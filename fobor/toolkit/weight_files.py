"""What a `--weights` file holds: a model's tensors, however a trainer wrapped them, and how it saw its photos."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fobor.errors import FoborError, check
from fobor.network.backbones.timm_models import build_timm
from fobor.toolkit.checkpoints import STATE_KEYS, load_checkpoint

# Where trainers keep their settings. A later one wins.
SETTING_KEYS = ("default_cfg", "pretrained_cfg", "data_config", "config", "cfg", "hyper_parameters", "args")
COMPILED = "_orig_mod."
# The endings that name a CLIP backbone's activation. open_clip has the first; its plain name means the second.
QUICK_GELU, GELU = "-quickgelu", "-gelu"
# What OpenAI's files hold beside the weights.
OPENAI_EXTRAS = ("input_resolution", "context_length", "vocab_size")


@dataclass(frozen=True)
class WeightFile:
    path: Path
    content: Mapping[str, Any]

    @classmethod
    def open(cls, path: str) -> WeightFile:
        return cls(Path(path), load_checkpoint(path))

    def state(self, anchors: Collection[str]) -> dict[str, Tensor]:
        """The tensors of the model that has one of the keys `anchors`, less the prefixes that wrappers gave them."""
        for tensors in _states(self.content):
            state = {key.replace(COMPILED, ""): tensor for key, tensor in tensors.items()}
            prefixes = {key.removesuffix(end) for key in state for end in anchors if f".{key}".endswith(f".{end}")}
            # A model's own part can end like an anchor, and a trainer can hold a teacher beside its model.
            outermost = sorted(
                one for one in prefixes if not any(one != other and one.startswith(other) for other in prefixes)
            )
            if not outermost:
                continue
            chosen = [prefix for prefix in outermost if prefix in ("model.", "module.model.")] or outermost
            check(
                len(chosen) == 1,
                f"{self.path} holds several models, under {' and '.join(chosen)} Save the one to use on its own.",
            )
            return {key.removeprefix(chosen[0]): tensor for key, tensor in state.items() if key.startswith(chosen[0])}
        raise ValueError(f"it has no tensor called {next(iter(anchors))}")

    def settings(self) -> dict[str, Any]:
        """What the checkpoint says beside its tensors, less the values that were left unset."""
        parts = [self.content, *(self.content.get(key) for key in SETTING_KEYS)]
        return {
            key: value
            for part in parts
            if isinstance(part, Mapping)
            for key, value in part.items()
            if value is not None
        }

    def beside(self, name: str) -> dict[str, Any]:
        """A JSON file that lies next to the weights, as in a download from a hub."""
        if not (path := self.path.with_name(name)).is_file():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise FoborError(
                f"{path} describes these weights, but can't be read ({error}). Mend or remove it."
            ) from None


def _states(content: Mapping[str, Any], depth: int = 2) -> Iterator[dict[str, Tensor]]:
    inner = [*(key for key in STATE_KEYS if key in content), *(key for key in content if key not in STATE_KEYS)]
    yield {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
    for key in inner if depth else ():
        if isinstance(content[key], Mapping):
            yield from _states(content[key], depth - 1)


def clip_from_file(name: str, file: WeightFile, is_settled: bool) -> tuple[str, Any]:
    """The model, and its name with the activation that the weights were trained with."""
    import open_clip
    from open_clip.model import convert_to_custom_text_state_dict, resize_pos_embed, resize_text_pos_embed

    state = file.state(["logit_scale"])
    described = {} if ":" in name else file.beside("open_clip_config.json")
    if described and _shape_of(described.get("model_cfg", {})) != _shape_of(open_clip.get_model_config(name)):
        described = {}  # it is about another model in the same folder
    has_twin = not is_settled and name + QUICK_GELU in open_clip.list_models()
    is_quick = described["model_cfg"].get("quick_gelu", False) if described else _is_openais(state)
    used = name + QUICK_GELU if has_twin and is_quick else name
    model = open_clip.create_model(used, load_weights=False, force_preprocess_cfg=described.get("preprocess_cfg"))
    state = {key: tensor for key, tensor in state.items() if key not in OPENAI_EXTRAS}
    if not hasattr(model, "positional_embedding"):
        state = convert_to_custom_text_state_dict(state) if "positional_embedding" in state else state
    state["logit_scale"] = state["logit_scale"].reshape(model.logit_scale.shape)
    resize_pos_embed(state, model)
    resize_text_pos_embed(state, model)
    _load_state(model, state)
    check(
        not has_twin or is_quick or bool(described),
        f"{file.path} does not say which activation it was trained with. Use --backbone {name}{QUICK_GELU} for weights "
        f"that come from OpenAI's, MetaCLIP or DFN, or {name}{GELU} for those from LAION-2B or DataComp.",
    )
    return used, model


def _shape_of(config: dict[str, Any]) -> list[Any]:
    return [config.get("embed_dim"), *(config.get("vision_cfg", {}).get(key) for key in ("layers", "patch_size"))]


def _is_openais(state: dict[str, Tensor]) -> bool:
    """OpenAI published its matrices in float16 and its norms in float32, and copies keep those values."""

    def is_half(key: str) -> bool:
        return key in state and torch.equal(state[key].half().to(state[key].dtype), state[key])

    is_mixed = is_half("text_projection") and "ln_final.weight" in state and not is_half("ln_final.weight")
    return is_mixed or OPENAI_EXTRAS[0] in state


def _load_state(model: torch.nn.Module, state: dict[str, Tensor]) -> None:
    """A trainer's own tensors, such as its loss's class weights, may lie beside the model's parts but not within."""
    parts = {key.partition(".")[0] for key in model.state_dict()}
    foreign = re.compile(r"loss|criterion|metric|n_averaged")
    model.load_state_dict({k: v for k, v in state.items() if k.partition(".")[0] in parts or not foreign.match(k)})


def classifier_from_file(name: str, file: WeightFile) -> tuple[Any, dict[str, Any], tuple[str, ...]]:
    """The model with the preprocessing that it was trained with, the options that build it, and its classes' names."""
    import timm

    architecture, hub = name.partition(".")[0], file.beside("config.json")
    hub = hub if hub.get("architecture") == architecture else {}
    said = {**hub, **hub.get("pretrained_cfg", {}), **file.settings()}
    if "." not in name and isinstance(tagged := said.get("model"), str) and tagged.startswith(f"{name}."):
        name = tagged
    cfg = timm.models.get_pretrained_cfg(name).to_dict()
    head = f"{cfg['classifier'] if isinstance(cfg['classifier'], str) else cfg['classifier'][0]}.weight"
    state = file.state([head])
    side = said.get("img_size", said.get("image_size"))
    size = said.get("input_size", side or cfg["input_size"])
    size = (3, size, size) if isinstance(size, int) else (3, *size)[-3:]
    own = {key: said[key] for key in ("crop_pct", "crop_mode", "interpolation") if said.get(key)}
    own |= {key: np.broadcast_to(np.ravel(said[key]), 3).tolist() for key in ("mean", "std") if key in said}
    if own.get("interpolation") == "random":  # training's alone
        del own["interpolation"]
    built_with = {**said.get("model_args", {}), **said.get("model_kwargs", {})}
    if pooling := said.get("gp") or said.get("global_pool"):
        built_with["global_pool"] = pooling
    if cfg["fixed_input_size"] and size != tuple(cfg["input_size"]):
        built_with["img_size"] = size[-1]
    model = build_timm(architecture, {**built_with, "num_classes": len(state[head])})
    _load_state(model, state)
    model.pretrained_cfg = cfg | own | {"input_size": size}
    names: list[Any] = next(
        (said[key] for key in ("label_names", "class_names", "classes") if isinstance(said.get(key), list)), []
    )
    if isinstance(numbers := said.get("class_to_idx"), dict):
        names = sorted(numbers, key=numbers.__getitem__)
    return model, built_with, tuple(map(str, names))


def encoder_from_file(name: str, file: WeightFile) -> tuple[Any, dict[str, Any]]:
    """As `classifier_from_file`, with no head. The file may have one or not."""
    import timm

    bare = build_timm(name.partition(".")[0], {"num_classes": 0})
    state = file.state([next(iter(bare.state_dict()))])
    if set(state) - set(bare.state_dict()):
        model, built_with, _ = classifier_from_file(name, file)
        model.reset_classifier(0)
        return model, built_with
    _load_state(bare, state)
    bare.pretrained_cfg = timm.models.get_pretrained_cfg(name).to_dict()
    return bare, {}
