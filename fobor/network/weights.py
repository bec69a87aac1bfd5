"""Writing a network's weights to disk."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor


def save_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    owners: set[int] = set()
    separate = {}
    for name, tensor in weights.items():  # safetensors refuses tensors that share memory
        owner = tensor.untyped_storage().data_ptr()
        separate[name] = (tensor.clone() if owner in owners else tensor).detach().cpu().contiguous()
        owners.add(owner)
    save_file(separate, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
