"""The code that finds, loads and runs TensorRT engines, against stand-ins for TensorRT and the driver."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fobor import FoborError
from fobor.runtime.engines import open_engines, why_unavailable
from fobor.runtime.engines.base import EngineOptions, Graph
from fobor.runtime.engines.tensorrt import TensorRtEngine, build
from fobor.system import cache
from tests.runtime.engines.samples import cpu_scores, noise
from tests.runtime.engines.standins.driver import CARD

both_kinds = pytest.mark.parametrize("trt", [False, True], ids=["tensorrt", "rtx"], indirect=True)
only_rtx = pytest.mark.parametrize("trt", [True], ids=["rtx"], indirect=True)


@pytest.fixture
def graph(seeded_bundle):
    """As one engine, which is how a bundle of format 1 runs."""
    return replace(Graph.of(seeded_bundle("fp32")), parts=())


@pytest.fixture
def shipped(trt, graph, tmp_path):
    """A graph whose bundle holds an engine for batches of 256, built on this machine."""
    build.build(trt, graph, tmp_path / "shipped", CARD, "8.9")
    trt.built.clear()
    return replace(graph, engine_file=tmp_path / "shipped", engine_built_for=build.built_for(trt, CARD))


def opened(graph, gpu=CARD, **options):
    engine = TensorRtEngine(graph, gpu, EngineOptions(**options))
    photos = noise(graph, 3)
    np.testing.assert_allclose(engine.run(photos)["score"], cpu_scores(graph, photos), rtol=1e-3, atol=1e-3)
    return engine


def sizes_built(trt):
    return [plan["to"] for plan in trt.built]


@both_kinds
def test_workers_keep_to_the_documented_rules(trt, driver, graph):
    photos, engine = noise(graph, 40), TensorRtEngine(graph, CARD, EngineOptions(16))
    expected = cpu_scores(graph, photos)
    spans = [slice(start % 24, start % 24 + (1, 2, 16, 11)[start % 4]) for start in range(48)]
    with ThreadPoolExecutor(2) as threads:
        for span, got in zip(spans, threads.map(engine.run, [photos[span] for span in spans]), strict=True):
            np.testing.assert_allclose(got["score"], expected[span], rtol=1e-3, atol=1e-3)
    assert trt.enqueued == 48
    engine = None
    gc.collect()
    assert not driver.blocks


def test_a_batch_that_fails_is_an_error_with_tensorrts_cause(trt, graph):
    engine = opened(graph)
    trt.fault = "Myelin error in launch."
    with pytest.raises(FoborError, match=r"could not run a batch\. Myelin error"):
        engine.run(noise(graph, 20))


@pytest.mark.parametrize(
    ("gibibytes", "asked", "expected"),
    [(80, None, 256), (7.4, None, 128), (3.5, None, 64), (7.4, 8, 8), (80, 512, 512)],
)
def test_it_builds_for_what_was_asked_or_else_for_what_suits_the_gpu(trt, graph, gibibytes, asked, expected):
    shrunk = int(gibibytes * 2**30 * (graph.side / 224) ** 2)  # in proportion to this graph's small input
    assert opened(graph, replace(CARD, memory=shrunk), batch_size=asked).batch_size == expected
    assert sizes_built(trt) == [expected]


def test_a_shortage_that_the_builder_only_warns_of_halves_the_batch_once(trt, graph, caplog):
    trt.buildable = 100
    assert [opened(graph).batch_size for _ in range(2)] == [64, 64]
    assert sizes_built(trt) == [64]
    assert caplog.text.count("Device memory is insufficient") == 1


def test_an_engine_that_does_not_fit_now_gives_way_to_a_smaller_one_until_it_does(trt, driver, graph):
    trt.scratch_a_photo, driver.capacity = 2**17, 2**24
    assert opened(graph).batch_size == 32
    gc.collect()
    driver.capacity = 2**30
    assert opened(graph).batch_size == 256
    assert sizes_built(trt) == [256, 128, 64, 32]
    driver.capacity = 2**16
    with pytest.raises(FoborError, match="too little free memory for one photo"):
        opened(graph)


def test_the_bundles_engine_serves_a_smaller_batch_only_if_its_scratch_memory_fits(trt, driver, shipped, caplog):
    assert opened(shipped, batch_size=8).batch_size == 8
    assert not trt.built
    trt.scratch_a_photo, driver.capacity = 2**17, 2**23
    assert opened(shipped, batch_size=8).batch_size == 4
    assert "ran out of memory" in caplog.text
    assert opened(shipped, batch_size=4).batch_size == 4
    assert sizes_built(trt) == [4]


@both_kinds
def test_only_an_own_or_trusted_engine_loads_and_any_other_is_rebuilt_once(trt, shipped, monkeypatch, tmp_path, caplog):
    def on(machine, gpu=CARD, **options):
        monkeypatch.setenv("FOBOR_CACHE", str(tmp_path / machine))
        caplog.clear()
        trt.built.clear()
        opened(shipped, gpu, **options)
        return caplog.text, sizes_built(trt)

    assert on("cache") == on("trusting", trust_engine=True) == ("", [])
    for machine, gpu, options, cause in (
        ("elsewhere", CARD, {}, "compiled elsewhere"),
        ("other card", replace(CARD, capability="8.0", name="another"), {"trust_engine": True}, "is for TensorRT"),
        ("cache", CARD, {"batch_size": 300}, "batches of up to 256"),
    ):
        said, built = on(machine, gpu, **options)
        assert cause in said
        assert len(built) == 1
        assert on(machine, gpu, **options) == ("", [])


@both_kinds
def test_damaged_files_in_the_cache_are_made_again(trt, graph):
    opened(graph)
    gc.collect()
    for path in (files := list(cache.section(build.SECTION).iterdir())):
        path.write_bytes(b"damaged")
    opened(graph)
    assert len(files) == 1 + trt.rtx, "an engine, and the kernels of TensorRT-RTX"
    assert b"damaged" not in [path.read_bytes() for path in files]


@only_rtx
def test_tensorrt_rtx_compiles_its_kernels_on_the_first_start_only(trt, graph):
    engines = [opened(graph) for _ in range(3)]
    assert (len(engines), trt.compiled) == (3, 1)
    opened(graph, replace(CARD, name="another card"))
    assert (len(trt.built), trt.compiled) == (1, 2)


@only_rtx
def test_tensorrt_rtx_is_offered_a_card_that_it_has_no_name_for(trt, cards):
    with pytest.raises(FoborError, match=r"only 8\.0, 8\.9"):
        build.compute_capability(trt, "9.0")
    cards[0] = replace(CARD, capability="9.0")
    assert build.compute_capability(trt, "9.0") == trt.ComputeCapability.CURRENT


def test_a_driver_older_than_tensorrts_cuda_is_named(trt, cards, graph, monkeypatch):
    installed = {"tensorrt_cu13_bindings"}
    monkeypatch.setattr(build, "metadata", SimpleNamespace(distributions=lambda name: installed & {name}))
    assert why_unavailable(TensorRtEngine, "cuda") is None
    cards[0] = replace(CARD, cuda=12)
    for attempt in (lambda: open_engines(graph, "cuda", "tensorrt", EngineOptions()), lambda: opened(graph)):
        with pytest.raises(FoborError, match=r"runs only CUDA 12.*gpu-cuda12.*tensorrt-cu12"):
            attempt()
    installed.clear()  # as on a Jetson, where TensorRT comes with the system
    assert why_unavailable(TensorRtEngine, "cuda") is None


def test_a_runtime_that_does_not_start_is_an_error_about_the_driver(trt, graph, monkeypatch):
    def refuse(logger):
        logger.log(trt.ILogger.Severity.ERROR, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(trt, "Runtime", refuse)
    with pytest.raises(FoborError, match=r"could not start. CUDA initialization failure.*driver 580"):
        opened(graph)
