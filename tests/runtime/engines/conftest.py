"""A machine with stand-in GPUs, for the tests of the code that only a GPU runs."""

import gc
from types import SimpleNamespace

import pytest

from fobor.runtime import engines
from fobor.runtime.engines import onnxruntime
from fobor.runtime.engines.tensorrt import build
from fobor.runtime.engines.tensorrt.messages import messages
from fobor.system import machine
from tests.runtime.engines.standins.driver import CARD, HostDriver
from tests.runtime.engines.standins.onnxruntime import OnnxRuntimeGpu


@pytest.fixture
def cards(monkeypatch, tmp_path):
    """The list of this machine's GPUs, which a test may change. The machine's cache is empty."""
    found = [CARD]
    for module in (machine, engines, build):
        monkeypatch.setattr(module, "gpus", lambda: tuple(found))
    monkeypatch.setenv("FOBOR_CACHE", str(tmp_path / "cache"))
    for row in (engines.OnnxRuntimeEngine, engines.PyTorchEngine):  # which would look for a real GPU
        monkeypatch.setattr(row, "devices", ("cpu",))
    return found


@pytest.fixture
def driver(cards, monkeypatch):
    cuda = pytest.importorskip("fobor.runtime.gpu.cuda")
    monkeypatch.setattr(cuda, "driver", standin := HostDriver(cuda.driver))
    yield standin
    gc.collect()
    assert not standin.violations
    assert standin.device is None, "a context was left current"


@pytest.fixture
def trt(driver, monkeypatch, request):
    """TensorRT 10.3, or TensorRT-RTX where a test passes True."""
    from tests.runtime.engines.standins.tensorrt import TensorRt

    standin = TensorRt(driver, rtx=getattr(request, "param", False))
    monkeypatch.setattr(build, "installed", lambda: ["tensorrt_rtx" if standin.rtx else "tensorrt"])
    monkeypatch.setattr(build, "importlib", SimpleNamespace(import_module=lambda _name: standin))
    monkeypatch.setattr(messages, "_logged", set())
    return standin


@pytest.fixture(scope="session")
def host_kernels(tmp_path_factory):
    from tests.runtime.engines.standins.codec import compile_for_host

    return compile_for_host(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def codec(driver, host_kernels, monkeypatch):
    """nvImageCodec's CPU back end, made to look like its GPU ones."""
    from fobor.runtime.gpu import decoder as gpu_decoder
    from tests.runtime.engines.standins.codec import Codec

    standin, driver.kernels = Codec(driver), host_kernels
    monkeypatch.setattr(gpu_decoder, "import_nvimgcodec", lambda: standin)
    monkeypatch.setattr(gpu_decoder, "WORKERS", 2)
    return standin


@pytest.fixture
def ort(driver, monkeypatch):
    standin = OnnxRuntimeGpu(driver)
    monkeypatch.setattr(onnxruntime, "import_onnxruntime", lambda: standin)
    monkeypatch.setattr(engines.OnnxRuntimeEngine, "devices", ("cpu", "cuda"))
    return standin
