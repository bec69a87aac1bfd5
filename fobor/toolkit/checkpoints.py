"""Checkpoints, read without running anything in them, and the prompts in those of the research programs."""

import pickle
import re
import zipfile
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from fobor.bundle.storage import PathLike
from fobor.errors import FoborError

# Where trainers keep the tensors, the likeliest first. Like timm, this prefers the averaged weights.
STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
WRAPPERS = re.compile(r"^((module|model|_orig_mod)\.)+")
CONTEXT_KEYS = ("ctx", "prompt_learner.ctx")
BACKGROUND_KEY = "background_prompt_learner.ctx"
NEEDED = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
}


class _Inert(dict[Any, Any]):
    """Stands in for every other class or function that a checkpoint names, such as a scheduler."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_arguments: Any, **_keywords: Any) -> None:
        super().__init__()

    def _ignore(self, *_arguments: Any) -> None:
        """Takes whatever the pickle hands it."""

    def __setstate__(self, state: Any) -> None:
        """An object's attributes, such as a training script's arguments, are kept as items."""
        if isinstance(state, dict):
            self.update(state)

    __call__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return NEEDED.get((module, name), _Inert)


def load_checkpoint(path: PathLike) -> dict[str, Any]:
    """A safetensors file or one of `torch.save`. A damaged one can raise any error."""
    with open(path, "rb") as file:
        is_safetensors = file.read(9).endswith(b"{")
    if is_safetensors:
        return load_file(path)
    if not zipfile.is_zipfile(path):  # torch before 1.6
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


def read_prompts(path: PathLike) -> tuple[Tensor, Tensor | None]:
    """The context, [vectors, width] or one of those a class, and Mambo's background context if there is one."""
    try:
        checkpoint = load_checkpoint(path)
        tensors = next((checkpoint[key] for key in STATE_KEYS if key in checkpoint), checkpoint)
        state = {WRAPPERS.sub("", key): value for key, value in tensors.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise FoborError(f"{path} does not load as a checkpoint ({error}).") from None
    context = next((state[key] for key in CONTEXT_KEYS if key in state), None)
    if not isinstance(context, Tensor) or context.ndim not in (2, 3):
        raise FoborError(f"{path} holds no prompts: it has none of {', '.join(CONTEXT_KEYS)}.")
    background = state.get(BACKGROUND_KEY)
    return context.float(), background.float().flatten(0, -2) if isinstance(background, Tensor) else None
