"""Makes an int8 graph give the same bits on x86 and on Arm, in ONNX Runtime.

Rounding to int8 magnifies a difference in a float's last bit: one value rounds the other way, which moves all of the
next layer's, and within three blocks most values differ. ONNX Runtime's layer norm, softmax and sums add in an order
that depends on the CPU and on the release, while its matrix products add in one order. So every sum that comes before
a rounding is written as a product.
"""

from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fobor.bundle.bundle import SPELLED_NORM, SPELLED_SOFTMAX
from fobor.bundle.graphs import needed, set_nodes


def order_sums(graph: onnx.GraphProto) -> None:
    """Changes the graph in place. What it computes stays the same, but for rounding."""
    rounded = (node.output[0] for node in graph.node if node.op_type == "QuantizeLinear")
    if not (sensitive := {node.output[0] for node in needed(graph.node, rounded)}):
        return
    writer = _Writer(graph)
    for node in graph.node:
        if node.output[0] in sensitive and writer.rewrite(node):
            writer.nodes[-1].output[0] = node.output[0]
        else:
            writer.nodes.append(node)
    set_nodes(graph, writer.nodes)


class _Writer:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.nodes = graph, list[onnx.NodeProto]()
        self._names = (f"ordered_{number}" for number in count())
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
        self._one, self._last_axis = self._constant(np.float32(1)), self._constant(np.array([-1]))
        self._two = self._constant(np.array([2]))

    def rewrite(self, node: onnx.NodeProto) -> str | None:
        """Write nodes that take this one's place, if it needs that. The last of them gives its result."""
        op, x = self._op, node.input[0] if node.input else ""
        options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        match node.op_type, [*node.input[1:]]:
            case "LayerNormalization", [gain, shift] if options.get("axis", -1) == -1:
                length = op("Shape", x, start=-1)
                width, ones = op("Cast", length, to=onnx.TensorProto.FLOAT), self._ones(length)
                centred = op("Sub", x, op("Div", self._times_column(x, ones), width))
                variance = op("Div", self._times_column(op("Mul", centred, centred), ones), width)
                epsilon = options.get("epsilon", 1e-5)
                deviation = op("Sqrt", op("Add", variance, self._constant(np.float32(epsilon))))
                normal = op("Mul", centred, op("Div", self._one, deviation), name=f"{SPELLED_NORM} {epsilon} {x}")
                return op("Add", op("Mul", normal, gain), shift)
            case "Softmax", [] if options.get("axis", -1) == -1:
                powers = op("Exp", op("Sub", x, op("ReduceMax", x, self._last_axis)))
                return op("Mul", powers, op("Div", self._one, self._sum(powers)), name=f"{SPELLED_SOFTMAX} {x}")
            case "ReduceSum", [axes] if options.get("keepdims", 1) and self._is_last_axis(axes):
                return self._sum(x)
            case "MatMul", [other] if len(shape := self._shapes.get(other, ())) > 1 and shape[-1].dim_value == 1:
                return self._times_column(x, op("Concat", other, other, axis=-1))
            case "Reciprocal", []:  # on Arm it is an estimate
                return op("Div", self._one, x)
            case "Log", []:  # its last bit differs too, but not once it is rounded from 64 bits
                return op("Cast", op("Log", op("Cast", x, to=onnx.TensorProto.DOUBLE)), to=onnx.TensorProto.FLOAT)
        return None

    def _sum(self, x: str) -> str:
        """[..., K] -> [..., 1]."""
        return self._times_column(x, self._ones(self._op("Shape", x, start=-1)))

    def _ones(self, length: str) -> str:
        """[length, 2]."""
        return self._op("Expand", self._one, self._op("Concat", length, self._two, axis=0))

    def _times_column(self, x: str, twice: str) -> str:
        """x86 has another kernel, with another order, for a single column. So the column is given `twice`."""
        return self._op("ReduceMax", self._op("MatMul", x, twice), self._last_axis)

    def _is_last_axis(self, axes: str) -> bool:
        return axes in self._stored and numpy_helper.to_array(self._stored[axes]).tolist() == [-1]

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [name := next(self._names)], **attributes))
        return name

    def _constant(self, value: Any) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name := next(self._names)))
        return name
