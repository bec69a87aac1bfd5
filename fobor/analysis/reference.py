"""A bundle's graph in plain float32 arithmetic, which needs no torch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fobor.bundle.bundle import INPUT, Bundle
from fobor.errors import require
from fobor.runtime.engines.base import Graph, Outputs, joined
from fobor.runtime.engines.onnxruntime import WEIGHTS_FOLDER, import_onnxruntime
from fobor.system.machine import usable_cores


def widened(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with float32 wherever it had float16. Its weights stay in their files, and are cast when read."""
    graph, casts = model.graph, []
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            name, tensor.name = tensor.name, f"{tensor.name}.stored"
            casts.append(helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
    for node in graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT16):
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type == TensorProto.FLOAT16:
                attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
    for cast in casts:
        graph.node.insert(0, cast)
    del graph.value_info[:]
    return model


def right_outputs(bundle: Bundle, photos: Sequence[np.ndarray]) -> list[Outputs]:
    """Each set of outputs that is right. Within rounding of the scout's bars, a photo may leave early or not."""
    if not (head := bundle.head()).exits_early:
        return [run_in_float32(Graph.of(bundle), photos)]
    features, bars = run_in_float32(Graph.encoder_of(bundle), photos), head.exit
    moved = (
        replace(bars, least_score=bars.least_score + step, least_lead=bars.least_lead + step * bars.sharpness)
        for step in (-bundle.manifest.probe_tolerance, bundle.manifest.probe_tolerance)
    )
    return [replace(head, exit=each)(features) for each in moved]


def run_in_float32(graph: Graph, photos: Sequence[np.ndarray]) -> Outputs:
    """On the CPU, with no fused or integer kernels. Values that an int8 graph rounds are still rounded."""
    require("cpu", "onnxruntime")
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
    options.add_session_config_entry(WEIGHTS_FOLDER, str(graph.path.parent))
    model = widened(onnx.load(graph.path, load_external_data=False))
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    step = max(1, 8 // graph.views)
    batches = (np.stack(photos[start : start + step]) for start in range(0, len(photos), step))
    return joined(
        dict(zip(graph.outputs, session.run(list(graph.outputs), {INPUT: batch}), strict=True)) for batch in batches
    )
