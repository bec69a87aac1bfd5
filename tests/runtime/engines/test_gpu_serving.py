"""From files to results on stand-in GPUs: the decoder feeds each engine on the device."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

import fobor
from bench.photos import class_photo
from fobor.bundle.bundle import Bundle
from fobor.runtime.engines import torch_runner, why_unavailable
from fobor.runtime.engines.base import EngineOptions, Graph
from fobor.runtime.engines.onnxruntime import OnnxRuntimeEngine, with_half_products
from fobor.runtime.engines.tensorrt import TensorRtEngine
from fobor.runtime.pixels import DevicePhoto, device_of
from tests.helpers import run_python
from tests.runtime.engines.samples import CPU_INT8, cpu_scores, noise
from tests.runtime.engines.standins.driver import CARD


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """JPEGs, of which every fifth is a PNG instead."""
    folder = tmp_path_factory.mktemp("photos")
    paths = [folder / f"{number}.{'png' if number % 5 == 2 else 'jpg'}" for number in range(40)]
    for number, path in enumerate(paths):
        class_photo(number % 3, number, 42, 32).save(path, quality=95)
    return paths


@pytest.fixture(scope="module")
def expected(seeded_bundle, files):
    with fobor.Detector.load(seeded_bundle("fp32").folder, device="cpu", workers=1) as detector:
        return {result.path: result.score for result in detector.predict(files)}


@pytest.fixture
def load(seeded_bundle, codec):
    return lambda **choice: fobor.Detector.load(
        seeded_bundle("fp32").folder, batch_size=12, workers=1, throughput=True, **choice
    )


def assert_right(results, expected):
    np.testing.assert_allclose([result.score for result in results], [expected[r.path] for r in results], atol=0.05)


@pytest.mark.parametrize("engine", ["tensorrt", "onnxruntime"])
def test_jpegs_reach_the_engine_with_no_trip_through_the_host(load, trt, ort, driver, files, expected, engine):
    jpegs = [path for path in files if path.suffix == ".jpg"]
    with load(engine=engine) as detector:
        driver.copied.clear()
        assert_right(detector.predict(jpegs), expected)
        square = 3 * 32 * 32
        assert driver.copied["within"] == len(jpegs) * square
        assert driver.copied["up"] + driver.copied["down"] < len(jpegs) * square / 10, "only plans and scores"
        assert_right(detector.predict(files), expected)


def test_warming_up_runs_each_size_that_a_batch_is_padded_to(load, trt, monkeypatch):
    with load() as detector:
        sizes, execute = [], TensorRtEngine.execute
        monkeypatch.setattr(TensorRtEngine, "execute", lambda self, x: sizes.append(len(x)) or execute(self, x))
        detector.warm_up()
    assert sorted(sizes) == [1, 2, 4, 8, 12]


def test_each_gpu_scores_the_photos_that_it_decoded(load, trt, cards, driver, files, expected, monkeypatch):
    cards.append(replace(CARD, index=1))
    with load() as detector:
        used, execute = set(), TensorRtEngine.execute
        monkeypatch.setattr(TensorRtEngine, "execute", lambda self, x: used.add(self.gpu.index) or execute(self, x))
        assert_right(detector.predict(files * 2), expected)
    assert used == {0, 1}
    assert not driver.copied["across"]


def test_a_gpu_that_dies_in_a_run_loses_no_row(load, trt, ort, driver, files, expected, caplog):
    with load() as detector:
        stream = detector.stream(files * 4)
        results = [next(stream)]
        driver.failed = True
        ort.InferenceSession = lambda path, options, providers, real=ort.InferenceSession, **keywords: (
            1 / 0 if len(providers) > 1 else real(path, options, providers, **keywords)
        )
        results += stream
        assert detector.describe()["device"] == "cpu"
    assert [result.path for result in results] == list(map(str, files * 4))
    assert_right(results, expected)
    assert "Passing over tensorrt on cuda: CUDA failed" in caplog.text


def test_the_next_gpu_engine_is_fed_on_the_device_too(load, trt, ort, driver, files, expected):
    with load() as detector:
        trt.fault = "an internal error"
        assert_right(detector.predict(files), expected)
        driver.copied.clear()
        assert_right(detector.predict(files), expected)
        assert detector.describe()["engine"] == "onnxruntime"
    assert driver.copied["within"]


def test_an_engine_that_misreads_device_photos_is_fed_from_the_host(load, trt, files, expected, monkeypatch, caplog):
    def execute(engine, photos, real=TensorRtEngine.execute):
        outputs = real(engine, photos)
        return outputs if device_of(photos) is None else outputs | {"score": outputs["score"] + 5}

    monkeypatch.setattr(TensorRtEngine, "execute", execute)
    with load() as detector:
        assert_right(detector.predict(files), expected)
    assert "when tensorrt is given photos on the GPU" in caplog.text


def test_onnx_runtime_takes_a_cpus_bundle_without_tf32_and_prints_nothing(trt, ort, capsys):
    with fobor.Detector.load(CPU_INT8) as detector:
        assert (detector.engines[0].name, detector.engines[0].gpu) == ("onnxruntime", CARD)
    assert ort.settings["use_tf32"] == 0
    assert not capsys.readouterr().out


def test_onnx_runtime_multiplies_int8_in_half_precision_on_a_gpu(ort):
    graph = Graph.of(Bundle.open(CPU_INT8))
    converted = onnx.shape_inference.infer_shapes(onnx.load_from_string(with_half_products(graph.path))).graph
    types = {value.name: value.type.tensor_type.elem_type for value in converted.value_info}
    halves = {name for name in types if types[name] == onnx.TensorProto.FLOAT16}
    products = [node for node in converted.node if node.op_type in ("MatMul", "Gemm") and node.output[0] in halves]
    assert len(products) == len(graph.encoder["quantised"]) > 0
    engine, photos = OnnxRuntimeEngine(graph, CARD, EngineOptions()), noise(graph, 6)
    assert engine.precision == "fp16 products of int8 values"
    tolerance = Bundle.open(CPU_INT8).manifest.probe_tolerance
    np.testing.assert_allclose(engine.run(photos)["score"], cpu_scores(graph, photos), atol=tolerance)


def test_a_driver_older_than_onnx_runtimes_cuda_is_named(ort, cards):
    assert why_unavailable(OnnxRuntimeEngine, "cuda") is None
    cards[0] = replace(CARD, cuda=12)
    assert "runs only CUDA 12" in why_unavailable(OnnxRuntimeEngine, "cuda")


def test_a_batch_is_gathered_in_order_wherever_its_photos_lie(driver):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    address = driver.allocate(pixels.nbytes, 0)
    driver.view(address, pixels.nbytes, 0)[:] = pixels.ravel()
    first, last = (DevicePhoto(0, address + row * pixels[0].nbytes, driver, None) for row in (0, 2))
    from fobor.runtime.gpu.cuda import Gatherer

    gatherer = Gatherer(0, 8)
    np.testing.assert_array_equal(gatherer.download([last, first, pixels[1], last]), pixels[[2, 0, 1, 2]])
    np.testing.assert_array_equal(gatherer.download([first, last]), pixels[[0, 2]])


def test_pytorch_captures_without_tf32_and_leaves_the_programs_setting():
    with torch_runner.without_tf32():
        assert not torch.backends.cudnn.allow_tf32
        assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_the_gpu_path_imports_no_torch(driver):
    ran = run_python(
        "import sys, fobor.runtime.gpu.decoder_self_test, fobor.runtime.engines.tensorrt.loading\n"
        "print('torch' in sys.modules, 'triton' in sys.modules)"
    )
    assert ran.stdout == "False False\n", ran.stderr
