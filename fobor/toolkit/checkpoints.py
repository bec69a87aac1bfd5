"""Prompts from the research programs' checkpoints, read without running anything in them."""

import pickle
import zipfile
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fobor.errors import FoborError, check
from fobor.storage import PathLike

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

    __setstate__ = __call__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return NEEDED.get((module, name), _Inert)


def read_prompts(path: PathLike) -> tuple[Tensor, Tensor | None]:
    """The context, [vectors, width] or one of those a class, and Mambo's background context if there is one."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load would hand a TorchScript archive to an interpreter.
            check(not any(name.lower().endswith("constants.pkl") for name in archive.namelist()), "it is TorchScript")
        restricted = SimpleNamespace(
            __name__="restricted", Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load()
        )
        checkpoint = torch.load(path, "cpu", pickle_module=restricted, weights_only=False)
        state = {key.removeprefix("module."): value for key, value in checkpoint.get("state_dict", checkpoint).items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise FoborError(f"{path} is not a checkpoint saved by torch 1.6 or later ({error}).") from None
    context = next((state[key] for key in CONTEXT_KEYS if key in state), None)
    if not isinstance(context, Tensor) or context.ndim not in (2, 3):
        raise FoborError(f"{path} holds no prompts: it has none of {', '.join(CONTEXT_KEYS)}.")
    background = state.get(BACKGROUND_KEY)
    return context.float(), background.float().flatten(0, -2) if isinstance(background, Tensor) else None
