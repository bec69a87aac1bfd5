from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from fobor.export.ordered_sums import order_sums
from fobor.runtime.engines.onnxruntime import import_onnxruntime
from fobor.runtime.engines.openvino import import_openvino, restore_operators

# `rounded` only marks what comes before a rounding. `after` comes after it, and is to be left alone.
GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
test (float[N, 50, 96] x) => (float[N, 50, 96] y, float[N, 50, 96] after)
<int64[1] last = {-1}, float one = {1}, float[N, 50, 1] sizes>
{
    normal = LayerNormalization<epsilon = 0.01>(x, gain, shift)
    turned = Transpose<perm = [0, 2, 1]>(normal)
    likeness = MatMul(normal, turned)
    shares = Softmax(likeness)
    squares = Mul(x, x)
    sizes = ReduceSum(squares, last)
    mixed = MatMul(shares, sizes)
    logarithms = Log(mixed)
    inverse = Reciprocal(logarithms)
    y = Mul(normal, inverse)
    rounded = QuantizeLinear(y, one)
    restored = DequantizeLinear(rounded, one)
    after = Softmax(restored)
}
"""


@pytest.fixture
def model():
    parsed, random = onnx.parser.parse_model(GRAPH), np.random.default_rng(0)
    for name in ("gain", "shift"):
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(random.random(96, np.float32) / 4, name))
    return parsed


def run(model, x):
    return import_onnxruntime().InferenceSession(model.SerializeToString()).run(["y"], {"x": x})[0]


def test_it_computes_the_same_with_none_of_the_operators_whose_order_varies(model):
    x = np.random.default_rng(1).normal(3, 2, (5, 50, 96)).astype(np.float32)
    expected = run(model, x)
    order_sums(model.graph)
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_allclose(run(model, x), expected, atol=1e-6)
    np.testing.assert_array_equal(run(model, x[3:4]), run(model, x)[3:4])
    varying = ("LayerNormalization", "Softmax", "ReduceSum", "Reciprocal")
    assert [node.output[0] for node in model.graph.node if node.op_type in varying] == ["after"]
    assert next(node.op_type for node in model.graph.node if node.output[0] == "mixed") == "ReduceMax"


@pytest.mark.skipif(not find_spec("openvino"), reason="openvino is not installed")
def test_openvino_gets_its_own_operators_back(model):
    x = np.random.default_rng(1).normal(0, 0.2, (5, 50, 96)).astype(np.float32)  # so small that epsilon counts
    expected, core = run(model, x), import_openvino().Core()
    order_sums(model.graph)
    restore_operators(read := core.read_model(model.SerializeToString()))
    kinds = [node.get_type_name() for node in read.get_ordered_ops()]
    assert [kinds.count(kind) for kind in ("MVN", "Softmax", "Exp")] == [1, 2, 0]
    compiled = core.compile_model(read, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(compiled(x)["y"], expected, atol=1e-5)
