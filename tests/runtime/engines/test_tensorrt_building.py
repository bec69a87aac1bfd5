"""Real engines are built with TensorRT-RTX, which needs no GPU for that."""

import json
from dataclasses import replace

import pytest

from fobor import FoborError
from fobor.bundle.bundle import INPUT, Bundle
from fobor.runtime.engines.base import Graph
from fobor.runtime.engines.tensorrt import build
from fobor.runtime.engines.tensorrt.messages import create, messages
from tests.runtime.engines.samples import CPU_INT8


@pytest.fixture
def trt():
    return pytest.importorskip("tensorrt_rtx")


@pytest.mark.parametrize("tta", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_real_engine_builds(trt, seeded_bundle, precision, tta, tmp_path):
    graph, builder = Graph.of(seeded_bundle(precision, tta)), create(trt, "Builder")
    network, _parser = build.parse(trt, builder, graph)
    side = 36 if tta else 32
    tensors = [network.get_input(0), *(network.get_output(index) for index in range(network.num_outputs))]
    assert [(tensor.name, tuple(tensor.shape), tensor.dtype) for tensor in tensors] == [
        (INPUT, (-1, side, side, 3), trt.uint8),
        ("score", (-1,), trt.float32),
        ("probabilities", (-1, 3), trt.float32),
    ]
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    products = {layer.get_output(0).dtype for layer in layers if layer.type == trt.LayerType.MATRIX_MULTIPLY}
    assert products == ({trt.float16, trt.float32} if precision == "fp16" else {trt.float32})
    assert {layer.get_input(0).dtype for layer in layers if layer.type == trt.LayerType.NORMALIZATION} == {trt.float32}
    assert any(layer.type == trt.LayerType.QUANTIZE for layer in layers) == (precision == "int8")

    build.build(trt, graph, tmp_path / "engine", None, "8.9")
    assert (tmp_path / "engine").stat().st_size > 20_000
    assert build.is_own(tmp_path / "engine")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_engine_that_merges_patches_builds(trt, seeded_bundle, precision, tmp_path):
    graph = Graph.of(seeded_bundle(precision, fast=True))
    assert graph.encoder["options"]["merges"]
    build.build(trt, graph, tmp_path / "engine", None, "8.9")
    assert (tmp_path / "engine").stat().st_size > 20_000


def test_export_builds_an_engine_with_no_gpu(trt, model, cli, tmp_path):
    assert cli("export", model, "-o", tmp_path / "b", "--trt", "--compute-capability", "12.0").exit_code == 0
    held = json.loads(cli("info", tmp_path / "b", "--json").stdout)["bundle"]
    assert (held["target"], held["precision"]) == ("gpu", "fp16")
    assert held["engine_built_for"].endswith("compute capability 12.0")
    assert "7.5, 8.0" in cli("export", model, "-o", tmp_path / "c", "--trt", "--compute-capability", "3.5").stderr


def test_a_graph_that_does_not_parse_is_an_error(trt, seeded_bundle, tmp_path):
    (tmp_path / "graph.onnx").write_bytes(b"not a graph")
    graph = replace(Graph.of(seeded_bundle("fp32")), path=tmp_path / "graph.onnx")
    with pytest.raises(FoborError, match="could not read the graph"):
        build.build(trt, graph, tmp_path / "engine", None, "8.9")


def test_a_warning_that_changes_the_arithmetic_is_logged_once_and_stops_the_build(trt, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(messages, "_logged", set())
    with pytest.raises(FoborError, match=r"would change the graph's arithmetic.*Defaulting to INT8"):
        build.build(trt, Graph.of(Bundle.open(CPU_INT8)), tmp_path / "engine", None, "8.9")
    assert caplog.text.count("UINT8 zero_point") == 1
    assert not (tmp_path / "engine").exists()
