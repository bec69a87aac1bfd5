"""A served graph that runs the large encoder only for the photos that the scout does not pass.

It gives what the plain graph gives, and takes less time. The choice is ONNX's own If, so every runtime makes it.
"""

from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fobor.bundle.bundle import INPUT
from fobor.bundle.graphs import needed, set_nodes
from fobor.head.forward import LEAVES
from fobor.head.terms import SCOUT

EARLY = "early."


def add_skipping(graph: onnx.GraphProto, early: onnx.GraphProto) -> None:
    """Change `graph` in place. `early` is the trace of `forward_early`, whose names start with `EARLY`."""
    outputs = [value.name for value in graph.output]
    scouted = [value.name for value in early.input if value.name.startswith(SCOUT)]
    first, rest = needed(graph.node, scouted), deepcopy(needed(graph.node, outputs, given=scouted))
    # Both parts start from the pixels, and the second works on fewer photos, so it has its own copy of what they share.
    taken = {INPUT, *outputs, *(name for node in first for name in node.output)}
    for each in rest:
        for names in (each.input, each.output):
            names[:] = [f"rest.{name}" if name in taken else name for name in names]

    def branch(name: str, nodes: list[onnx.NodeProto]) -> onnx.GraphProto:
        results = [helper.make_value_info(f"{name}.{value.name}", value.type) for value in graph.output]
        return helper.make_graph(nodes, name, [], results)

    node = helper.make_node
    some_stay = [
        node("NonZero", ["stays"], ["row_numbers"]),
        node("Transpose", ["row_numbers"], ["rows"]),
        *(node("GatherND", [name, "rows"], [f"rest.{name}"]) for name in (INPUT, *scouted)),
        *rest,
        *(node("ScatterND", [EARLY + name, "rows", f"rest.{name}"], [f"some.{name}"]) for name in outputs),
    ]
    all_leave = [node("Identity", [EARLY + name], [f"none.{name}"]) for name in outputs]
    choice = [
        node("Sub", ["one", EARLY + LEAVES], ["stays"]),
        node("ReduceMax", ["stays"], ["most"], keepdims=0),
        node("Cast", ["most"], ["any"], to=onnx.TensorProto.BOOL),
        node("If", ["any"], outputs, then_branch=branch("some", some_stay), else_branch=branch("none", all_leave)),
    ]
    set_nodes(graph, [*first, *early.node, *choice])
    stored = {tensor.name for tensor in graph.initializer}
    graph.initializer.extend(tensor for tensor in early.initializer if tensor.name not in stored)
    graph.initializer.append(numpy_helper.from_array(np.array(1, np.float32), "one"))
