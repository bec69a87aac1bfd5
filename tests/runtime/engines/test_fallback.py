"""`auto` moves to the next engine, and says so, however one fails. An engine that is named fails with its cause."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fobor import FoborError
from fobor.bundle.bundle import Bundle
from fobor.inputs.photos.pool import DecodePool
from fobor.runtime.engines import ENGINES
from fobor.runtime.engines.base import EngineOptions, Graph
from fobor.runtime.engines.pool import ServingPool
from fobor.runtime.engines.tensorrt import TensorRtEngine
from fobor.runtime.loader import Loader
from tests.runtime.engines.samples import CPU_INT8, cpu_scores, noise


def serving(bundle, device="auto", engine="auto"):
    return ServingPool(bundle, device, engine, EngineOptions(16), Loader(bundle.manifest.preprocessing, DecodePool(1)))


def crash(*_):
    raise SystemError("a native\ncrash")


def spoiled(change, sizes=range(100)):
    def execute(engine, photos, real=TensorRtEngine.execute):
        outputs = real(engine, photos)
        return outputs | {"score": change(outputs["score"])} if len(photos) in sizes else outputs

    return execute


FAULTS = {
    "import": ("why_unavailable", crash, "SystemError: a native crash"),
    "load": ("__init__", crash, "SystemError: a native crash"),
    "run": ("execute", crash, "SystemError: a native crash"),
    "wrong": ("execute", spoiled(lambda score: score + 5), "is off by"),
    "not finite": ("execute", spoiled(lambda score: score * np.nan), "not finite"),
    "wrong in a full batch": ("execute", spoiled(lambda score: score[::-1] + 5, [16]), "is off by"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_engine_that_fails_to_start_is_passed_over_unless_named(trt, seeded_bundle, fault, monkeypatch, caplog):
    method, replacement, cause = FAULTS[fault]
    monkeypatch.setattr(TensorRtEngine, method, replacement)
    bundle = seeded_bundle("fp32")
    assert serving(bundle).engines[0].device == "cpu"
    assert "Passing over tensorrt on cuda" in caplog.text
    assert cause in caplog.text
    for choice in ({"engine": "tensorrt"}, {"device": "cuda"}):  # and a failure is not remembered as a pass
        with pytest.raises(FoborError, match=cause):
            serving(bundle, **choice)


def test_an_engine_that_fails_to_build_is_passed_over(trt, seeded_bundle, caplog):
    trt.buildable = 0
    assert serving(seeded_bundle("fp32")).engines[0].device == "cpu"
    assert "could not build the engine" in caplog.text


def test_an_engine_that_fails_in_a_run_is_replaced_once_and_no_batch_is_lost(trt, driver, seeded_bundle, caplog):
    bundle = seeded_bundle("fp32")
    pool, photos = serving(bundle), noise(Graph.of(bundle), 120)
    assert pool.engines[0].name == "tensorrt"

    def run(start):
        trt.fault = trt.fault or (start == 48 and "an illegal memory access")
        return pool.run(photos[start : start + 12])["score"]

    with ThreadPoolExecutor(4) as threads:
        got = np.concatenate(list(threads.map(run, range(0, 120, 12))))
    np.testing.assert_allclose(got, cpu_scores(Graph.of(bundle), photos), rtol=1e-3, atol=0.01)
    assert pool.engines[0].device == "cpu"
    assert caplog.text.count("Passing over tensorrt on cuda: ") == 1
    assert "an illegal memory access" in caplog.text


def test_a_named_engine_that_fails_in_a_run_is_not_replaced(trt, seeded_bundle):
    pool = serving(seeded_bundle("fp32"), engine="tensorrt")
    trt.fault = "an illegal memory access"
    with pytest.raises(FoborError, match=r"tensorrt on cuda failed.*an illegal memory access"):
        pool.warm_up()
    trt.fault = None
    pool.warm_up()
    assert pool.engines[0].name == "tensorrt"


def test_when_every_engine_has_failed_each_cause_is_given(monkeypatch):
    bundle = Bundle.open(CPU_INT8)
    pool = serving(bundle, "cpu")
    for row in ENGINES.values():
        monkeypatch.setattr(row, "execute", crash)
        monkeypatch.setattr(row, "__init__", crash)
    for _ in range(2):
        with pytest.raises(FoborError, match=r"no engine can run.*onnxruntime on cpu: SystemError.*pytorch on cpu"):
            pool.run(noise(Graph.of(bundle), 1))


def test_unsigned_int8_is_never_given_to_tensorrt(trt, seeded_bundle, caplog):
    assert serving(Bundle.open(CPU_INT8)).engines[0].name != "tensorrt"
    assert "would read it as signed" in caplog.text
    with pytest.raises(FoborError, match="--target gpu"):
        serving(Bundle.open(CPU_INT8), engine="tensorrt")
    assert not trt.built
    assert serving(seeded_bundle("int8")).engines[0].name == "tensorrt"
