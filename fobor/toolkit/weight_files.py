"""Reading a checkpoint without running anything in it, however its trainer wrapped the tensors."""

import json
import pickle
import re
import zipfile
from collections import ChainMap, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from fobor.errors import FoborError, check
from fobor.system.files import PathLike

# Where trainers keep the tensors, the likeliest first. Like timm, this prefers the averaged weights.
STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
# Where trainers keep their settings. A later one overrides an earlier one.
SETTING_KEYS = ("default_cfg", "pretrained_cfg", "data_config", "config", "cfg", "hyper_parameters", "args")
# Where the research programs keep their learned prompts.
CONTEXT_KEYS, BACKGROUND_KEY = ("ctx", "prompt_learner.ctx"), "background_prompt_learner.ctx"
# All that unpickling may call.
ALLOWED = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
}


class WeightFile:
    """A safetensors file, or one that `torch.save` wrote. Opening a damaged one can raise any error."""

    def __init__(self, path: PathLike) -> None:
        self.path, self.content = Path(path), _read(path)

    def state(self, anchors: Collection[str]) -> dict[str, Tensor]:
        """The model's tensors, without the prefixes that wrappers added. `anchors` are keys that it is known by."""
        for tensors in _states(self.content):
            state = {key.replace("_orig_mod.", ""): tensor for key, tensor in tensors.items()}  # from torch.compile
            prefixes = {key.removesuffix(end) for key in state for end in anchors if f".{key}".endswith(f".{end}")}
            # A model's own part can end like an anchor, and a trainer can hold a teacher beside its model.
            outermost = sorted(one for one in prefixes if not one.startswith(tuple(prefixes - {one})))
            if chosen := [prefix for prefix in outermost if prefix in ("model.", "module.model.")] or outermost:
                check(
                    len(chosen) == 1,
                    f"{self.path} holds several models, under {' and '.join(chosen)} Save the one to use on its own.",
                )
                return {key.removeprefix(chosen[0]): x for key, x in state.items() if key.startswith(chosen[0])}
        raise ValueError(f"it has no tensor called {' or '.join(anchors)}")

    def settings(self) -> dict[str, Any]:
        """The settings that the checkpoint stores beside its tensors. Those that are None are left out."""
        parts = [part for part in (self.content, *map(self.content.get, SETTING_KEYS)) if isinstance(part, Mapping)]
        return {key: value for part in parts for key, value in part.items() if value is not None}

    def beside(self, name: str) -> dict[str, Any]:
        """The JSON file of this name next to the weights, as in a download from a hub. Empty if there is none."""
        try:
            return dict(json.loads((path := self.path.with_name(name)).read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError) as error:
            raise FoborError(f"{path} can't be read ({error}). It describes the weights: mend or remove it.") from None


def load_state(model: torch.nn.Module, state: dict[str, Tensor]) -> None:
    """Give the model these tensors, in float32. A trainer's own, such as its loss's class weights, are passed over."""
    parts, foreign = {key.partition(".")[0] for key in model.state_dict()}, "loss|criterion|metric|n_averaged"
    own = {key: x for key, x in state.items() if key.partition(".")[0] in parts or not re.match(foreign, key)}
    model.load_state_dict(own, assign=True)
    model.float()


def read_prompts(path: PathLike) -> tuple[Tensor, Tensor | None]:
    """A research program's context, [vectors, width] or one of those a class, and Mambo's background context if any."""
    try:
        tensors = ChainMap(*_states(WeightFile(path).content))
    except Exception as error:  # a damaged pickle can raise anything
        raise FoborError(f"{path} does not load as a checkpoint ({error}).") from None
    state = {re.sub(r"^((module|model|_orig_mod)\.)+", "", key): tensor for key, tensor in tensors.items()}
    context, background = next((state[key] for key in CONTEXT_KEYS if key in state), None), state.get(BACKGROUND_KEY)
    if context is None or context.ndim not in (2, 3):
        raise FoborError(f"{path} holds no prompts: it has none of {', '.join(CONTEXT_KEYS)}.")
    return context.float(), None if background is None else background.float().flatten(0, -2)


def _states(content: Mapping[str, Any], depth: int = 2) -> Iterator[dict[str, Tensor]]:
    """The tensors at the top of a checkpoint, then those in each dictionary within it, the likeliest first."""
    yield {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
    for key in dict.fromkeys([*STATE_KEYS, *content]) if depth else ():
        if isinstance(content.get(key), Mapping):
            yield from _states(content[key], depth - 1)


class _Inert(dict[Any, Any]):
    """Stands in for every class or function that is not allowed, such as a scheduler.

    torch's `weights_only` would refuse such a file, and most trainers write them.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_arguments: Any, **_keywords: Any) -> None:
        """Ignores whatever the pickle hands it."""

    def __setstate__(self, state: Any) -> None:
        """An object's attributes, such as a training script's arguments, are kept as items."""
        if isinstance(state, dict):
            self.update(state)

    __call__ = append = extend = add = __init__


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return ALLOWED.get((module, name), _Inert)


def _read(path: PathLike) -> Mapping[str, Any]:
    with open(path, "rb") as file:
        if file.read(9).endswith(b"{"):  # safetensors starts with eight bytes of length, then JSON
            return load_file(path)
    if not zipfile.is_zipfile(path):  # written by torch before 1.6
        return dict(torch.load(path, "cpu", weights_only=True))
    with zipfile.ZipFile(path) as archive:
        if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
            raise ValueError("it is TorchScript, which holds code. Use the model's safetensors file, or its tag")
    restricted = SimpleNamespace(
        __name__="restricted", Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load()
    )
    content = torch.load(path, "cpu", pickle_module=restricted, weights_only=False)
    if "_modules" in content:
        raise ValueError("it is a whole pickled model. Save model.state_dict() instead")
    return content
