"""TensorRT: real engines are built, and the code that runs one is driven against stand-ins."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fobor import FoborError
from fobor.runtime.bundle import INPUT, SERVED
from fobor.runtime.engines.base import EngineOptions, Graph
from fobor.runtime.engines.tensorrt import TensorRtEngine, build
from fobor.runtime.engines.torch_runner import CpuRunner
from fobor.runtime.machine import Gpu
from fobor.runtime.probe import probe_pixels
from tests.runtime.engines import standins

CARD = Gpu(0, "a stand-in", "8.9")


@pytest.fixture
def trt():
    return pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def host_driver(monkeypatch):
    cuda = pytest.importorskip("fobor.runtime.engines.tensorrt.cuda")
    monkeypatch.setattr(cuda, "driver", standins.HostDriver(cuda.driver))
    yield cuda.driver
    gc.collect()


@pytest.mark.parametrize("tta", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_real_engine_builds(trt, seeded_bundle, precision, tta, tmp_path):
    graph, builder = Graph.of(seeded_bundle(precision, tta)), trt.Builder(build.logger(trt))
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
    profile = build.batch_profile(builder, graph, graph.default_batch(on_gpu=True))
    assert [tuple(shape) for shape in profile.get_shape(INPUT)] == [
        (n, side, side, 3) for n in (1, *[64 if tta else 256] * 2)
    ]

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


def check_execution(trt, engine, graph):
    from fobor.runtime.engines.tensorrt.cuda import Context
    from fobor.runtime.engines.tensorrt.execution import Execution

    photos = list(np.random.default_rng(0).integers(0, 256, (40, graph.side, graph.side, 3), np.uint8))
    expected = CpuRunner(graph).run(photos, 40)["score"]
    execution = Execution(trt, standins.Checked(engine, "ICudaEngine"), Context(0), SERVED, 16)
    spans = [slice(start % 24, start % 24 + (1, 2, 16, 11)[start % 4]) for start in range(48)]
    with ThreadPoolExecutor(2) as threads:
        for span, got in zip(spans, threads.map(lambda span: execution.run(photos[span]), spans), strict=True):
            np.testing.assert_allclose(got["score"], expected[span], rtol=5e-3, atol=0.02)
    return engine.enqueued


@pytest.mark.parametrize("rtx", [False, True])
def test_execution_keeps_to_the_real_signatures(trt, host_driver, seeded_bundle, rtx):
    graph = Graph.of(seeded_bundle("fp32"))
    enqueued = check_execution(
        trt if rtx else standins.plain_tensorrt(), standins.Engine(graph, 3, "cpu", host_driver), graph
    )
    assert enqueued == 48 if rtx else enqueued <= 24 + 8, "small batches should be replayed, not enqueued"
    gc.collect()
    assert not host_driver.blocks


@pytest.mark.gpu
def test_buffers_streams_and_graphs_on_the_real_driver(seeded_bundle):
    pytest.importorskip("cuda.bindings")
    graph = Graph.of(seeded_bundle("fp32"))
    assert check_execution(standins.plain_tensorrt(), standins.Engine(graph, 3, "cuda"), graph) <= 24 + 8


@pytest.fixture
def load(trt, host_driver, seeded_bundle, monkeypatch, tmp_path, caplog):
    """Opens the engine class on a new machine, with the real builder. Gives what it said, and the plans it loaded."""
    graph = replace(
        Graph.of(seeded_bundle("fp32")), engine_file=tmp_path / "shipped", engine_built_for=build.built_for(trt, CARD)
    )
    build.build(trt, graph, graph.engine_file, CARD, "8.9", 2)
    plans = []

    def deserialise(plan):
        plans.append(plan)
        return standins.Checked(standins.Engine(graph, 3, "cpu", host_driver), "ICudaEngine")

    runtime = standins.Checked(SimpleNamespace(deserialize_cuda_engine=deserialise), "Runtime")
    monkeypatch.setattr(trt, "Runtime", lambda _logger: runtime)
    monkeypatch.setattr(build, "installed", lambda: ["tensorrt_rtx"])

    def open_engine(machine, gpu=CARD, **tuning):
        if machine:
            monkeypatch.setenv("FOBOR_CACHE", str(tmp_path / machine))
        caplog.clear()
        engine = TensorRtEngine(graph, gpu, EngineOptions(**tuning))
        assert engine.run(list(probe_pixels(graph.side)))["score"].shape == (3,)
        return caplog.text, plans[-1] == graph.engine_file.read_bytes()

    return open_engine


def test_only_an_own_or_trusted_engine_loads_and_any_other_is_rebuilt_once(load):
    assert load(None) == ("", True)
    assert load("trusting", trust_engine=True) == ("", True)
    said, shipped = load("elsewhere")
    assert "compiled elsewhere" in said
    assert not shipped
    assert load("elsewhere") == ("", False)
    said, shipped = load("other card", replace(CARD, capability="8.0"), trust_engine=True)
    assert "engine is for TensorRT-RTX" in said
    assert not shipped
