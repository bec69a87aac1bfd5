"""A network's weights: sharing them between copies of it, and writing them to disk."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn


def shared_copy[Network: nn.Module](network: Network) -> Network:
    """A copy that shares the network's tensors, so that its layers can be replaced at no cost in memory."""
    return deepcopy(network, {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())})


def save_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    owners: set[int] = set()
    separate = {}
    for name, tensor in weights.items():  # safetensors refuses tensors that share memory
        owner = tensor.untyped_storage().data_ptr()
        separate[name] = (tensor.clone() if owner in owners else tensor).detach().cpu().contiguous()
        owners.add(owner)
    save_file(separate, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
