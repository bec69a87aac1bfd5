"""The compose stage: an encoder's graph and a fitted head become the graph that is served."""

import json
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import save

from fobor.bundle import bundle as files
from fobor.bundle.bundle import INPUT, SERVED
from fobor.bundle.graphs import prune
from fobor.head.forward import Head, forward_early
from fobor.head.spec import Arrays
from fobor.head.tracing import trace
from fobor.teaching.skipping import EARLY, add_skipping


def compose(folder: Path, encoder: Path, head: Head, pictures: np.ndarray, features: Arrays) -> None:
    """Write the head's files, the served graph and its self-test of `pictures`, whose `features` are given."""
    (folder / files.HEAD_WEIGHTS).write_bytes(save({name: np.ascontiguousarray(x) for name, x in head.tensors.items()}))
    graph = _pointing_into(folder / files.HEAD_WEIGHTS, trace(head, features))
    whole = onnx.load(encoder, load_external_data=False)
    alone = onnx.helper.make_model(graph, opset_imports=whole.opset_import, ir_version=whole.ir_version)
    (folder / files.HEAD_GRAPH).write_bytes(alone.SerializeToString())
    # The encoder's outputs are the head's inputs of the same name.
    whole.graph.node.extend(graph.node)
    whole.graph.initializer.extend(graph.initializer)
    del whole.graph.output[:], whole.graph.value_info[:]
    whole.graph.output.extend(graph.output)
    if head.exits_early:
        early = trace(head, features, forward_early, EARLY)
        add_skipping(whole.graph, _pointing_into(folder / files.HEAD_WEIGHTS, early))
    prune(whole.graph)
    (folder / files.GRAPH).write_bytes(whole.SerializeToString())

    outputs = head(features)
    (folder / files.SELF_TEST).write_bytes(save({INPUT: pictures, **{name: outputs[name] for name in SERVED}}))


def _pointing_into(weights: Path, graph: onnx.GraphProto) -> onnx.GraphProto:
    places = tensor_places(weights)
    for tensor in graph.initializer:
        if (place := places.get(tensor.name.removeprefix("head."))) and np.prod(tensor.dims) > 1:
            onnx.external_data_helper.set_external_data(tensor, weights.name, *place)
            tensor.ClearField("raw_data")
    return graph


def tensor_places(path: Path) -> dict[str, tuple[int, int]]:
    """The offset and length of each tensor in a safetensors file. A graph points there, so weights are stored once."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    spans = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
    return {name: (8 + size + start, end - start) for name, (start, end) in spans.items()}
