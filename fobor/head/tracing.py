"""The head as an ONNX graph, written down while its arithmetic runs on an example. It needs no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fobor.head.forward import Head, forward
from fobor.head.ops import NUMPY, Array, Ops

BATCH = "batch"


def _operator(kind: str, work: Callable[..., np.ndarray], reflected: bool = False) -> Callable[..., Value]:
    return lambda self, other: self.tracer.apply(kind, work, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph. `example` is what it holds for the example features, which gives its shape and type."""

    tracer: Tracer
    name: str
    example: np.ndarray

    __array_ufunc__ = None  # so numpy leaves `array * value` to the operators below
    __add__, __radd__ = _operator("Add", np.add), _operator("Add", np.add, True)
    __sub__, __rsub__ = _operator("Sub", np.subtract), _operator("Sub", np.subtract, True)
    __mul__, __rmul__ = _operator("Mul", np.multiply), _operator("Mul", np.multiply, True)
    __truediv__, __rtruediv__ = _operator("Div", np.divide), _operator("Div", np.divide, True)
    __matmul__ = _operator("MatMul", np.matmul)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.example.shape

    def __neg__(self) -> Value:
        return self.tracer.apply("Neg", np.negative, self)

    def __getitem__(self, index: tuple[Any, ...]) -> Value:
        """One axis is added by None or taken by a number, after `:` for those before it or `...` for all."""
        axis = -1 if index[0] is ... else len(index) - 1
        if index[-1] is None:
            return self.tracer.node("Unsqueeze", self.example[index], self, np.array([axis]))
        return self.tracer.take(self, np.array(index[-1]), axis)


class Tracer(Ops):
    """Each operation adds a node. Arithmetic on the head's own tensors is plain numpy, and ends as a constant."""

    def __init__(self, stored: Mapping[str, np.ndarray], prefix: str = "") -> None:
        self.stored, self.prefix = stored, prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}

    def node(self, kind: str, example: np.ndarray, *inputs: Array, outputs: int = 1, **attributes: Any) -> Value:
        """The value is the node's last output."""
        sources = [self._name(value) for value in inputs]
        name = f"{self.prefix}head.{kind}_{len(self.nodes)}"
        names = [f"{name}.{number}" for number in range(outputs)]
        self.nodes.append(helper.make_node(kind, sources, names, name, **attributes))
        return Value(self, names[-1], example)

    def apply(self, kind: str, work: Callable[..., np.ndarray], *inputs: Array) -> Value:
        return self.node(kind, work(*map(_example, inputs)), *inputs)

    def _name(self, value: Array) -> str:
        if isinstance(value, Value):
            return value.name
        name = f"{self.prefix}head.constant_{len(self.constants)}"
        array = np.asarray(value, getattr(value, "dtype", np.float32))
        for key, tensor in self.stored.items():
            if value is tensor:
                name = f"head.{key}"
            elif tensor.ndim == 2 and array.__array_interface__ == tensor.T.__array_interface__:
                return self.node("Transpose", array, tensor).name
        self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def _reduce(self, kind: str, example: np.ndarray, x: Value, axis: int, keepdims: bool) -> Value:
        return self.node(kind, example, x, np.array([axis]), keepdims=int(keepdims))

    def _top_indices(self, x: Value, count: int) -> Value:
        indices = np.argsort(-x.example, kind="stable")[..., :count]
        return self.node("TopK", indices, x, np.array([count]), outputs=2)

    def exp(self, x: Array) -> Array:
        return self.apply("Exp", np.exp, x)

    def log(self, x: Array) -> Array:
        return self.apply("Log", np.log, x)

    def sqrt(self, x: Array) -> Array:
        return self.apply("Sqrt", np.sqrt, x)

    def sign(self, x: Array) -> Array:
        return self.apply("Sign", np.sign, x)

    def maximum(self, x: Array, y: Array) -> Array:
        return self.apply("Max", np.maximum, x, y)

    def minimum(self, x: Array, y: Array) -> Array:
        return self.apply("Min", np.minimum, x, y)

    def softmax(self, x: Array) -> Array:
        return self.apply("Softmax", NUMPY.softmax, x)

    def sum(self, x: Array, axis: int = -1, keepdims: bool = False) -> Array:
        return self._reduce("ReduceSum", NUMPY.sum(x.example, axis, keepdims), x, axis, keepdims)

    def mean(self, x: Array, axis: int = -1) -> Array:
        return self._reduce("ReduceMean", NUMPY.mean(x.example, axis), x, axis, False)

    def max(self, x: Array, axis: int = -1, keepdims: bool = False) -> Array:
        return self._reduce("ReduceMax", NUMPY.max(x.example, axis, keepdims), x, axis, keepdims)

    def argmax(self, x: Array) -> Array:
        return self.node("ArgMax", NUMPY.argmax(x.example), x, axis=-1, keepdims=0)

    def top(self, x: Array, count: int) -> Array:
        self._top_indices(x, count)
        return Value(self, self.nodes[-1].output[0], NUMPY.top(x.example, count))

    def keep_top(self, x: Array, count: int) -> Array:
        indices = self._top_indices(x, count)
        values = Value(self, self.nodes[-1].output[0], NUMPY.top(x.example, count))
        return self.node("ScatterElements", NUMPY.keep_top(x.example, count), x * 0, indices, values, axis=-1)

    def stack(self, parts: Sequence[Array]) -> Array:
        example = NUMPY.stack([part.example for part in parts])
        return self.node("Concat", example, *(part[:, None] for part in parts), axis=1)

    def reshape(self, x: Array, *shape: int) -> Array:
        example = NUMPY.reshape(x.example, *shape)
        return self.node("Reshape", example, x, np.array([-1, *example.shape[1:]]))

    def transpose(self, x: Array) -> Array:
        *rest, second_last, last = range(x.example.ndim)
        return self.node("Transpose", NUMPY.transpose(x.example), x, perm=[*rest, last, second_last])

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return self.node("Gather", NUMPY.take(_example(x), _example(indices), axis), x, indices, axis=axis)

    def pick(self, x: Array, indices: Array) -> Array:
        spread = indices[:, None][:, None] + np.zeros((x.shape[1], 1), np.int64)
        return self.node("GatherElements", np.take_along_axis(x.example, spread.example, 2), x, spread, axis=2)[..., 0]


def _example(value: Array) -> np.ndarray:
    return value.example if isinstance(value, Value) else value


def trace(
    head: Head, example: Mapping[str, np.ndarray], work: Callable[..., dict[str, Array]] = forward, prefix: str = ""
) -> onnx.GraphProto:
    """A graph from the features in `example` to all of the outputs that `work` gives.

    A stored tensor is named "head.NAME". The outputs and all other values start with `prefix`.
    """
    tracer = Tracer(head.tensors, prefix)
    inputs = {name: Value(tracer, name, values) for name, values in example.items()}
    outputs = {prefix + name: value for name, value in work(tracer, head, inputs).items()}
    for name, value in outputs.items():
        tracer.nodes.append(helper.make_node("Identity", [value.name], [name], f"head.{name}_output"))
    described = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [BATCH, *v.shape[1:]]) for name, v in side.items()]
        for side in (inputs, outputs)
    )
    return helper.make_graph(tracer.nodes, "head", next(described), next(described), list(tracer.constants.values()))
