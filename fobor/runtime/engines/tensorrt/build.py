"""Building a TensorRT engine from an ONNX graph. One strongly typed builder serves 10.3, 11 and TensorRT-RTX."""

import importlib
from functools import cache as once
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fobor import cache
from fobor.errors import FoborError, check
from fobor.progress import log
from fobor.runtime.bundle import INPUT
from fobor.runtime.engines.base import Graph, OutOfMemoryError
from fobor.runtime.machine import Gpu
from fobor.storage import digest, file_digest, replacing

MODULES = ("tensorrt", "tensorrt_rtx")
NOT_INSTALLED = 'TensorRT is not installed. Run: pip install ".[trt]", or ".[trt-rtx]" for an RTX card'
SECTION = "engines"


def installed() -> list[str]:
    return [name for name in MODULES if find_spec(name)]


def import_tensorrt(gpu: Gpu | None, capability: str | None = None) -> Any:
    """TensorRT where it can do the job. Only TensorRT-RTX builds for a GPU that is not here."""
    names = installed()
    check(bool(names), f"{NOT_INSTALLED}.")
    if gpu and capability in (None, gpu.capability):
        return importlib.import_module(names[0])
    check(
        "tensorrt_rtx" in names,
        'only TensorRT-RTX builds for a GPU that this machine lacks. Run: pip install ".[trt-rtx]", or export with '
        "--target gpu and no --trt, and the device builds its own engine on its first run.",
    )
    return importlib.import_module("tensorrt_rtx")


def is_rtx(trt: Any) -> bool:
    return hasattr(trt, "ComputeCapability")


def compute_capability(trt: Any, capability: str) -> Any:
    """TensorRT-RTX's name for a capability such as "8.9"."""
    known = {
        f"{name[2:-1]}.{name[-1]}": value
        for name, value in trt.ComputeCapability.__members__.items()
        if name[:2] == "SM"
    }
    check(
        capability in known,
        f"TensorRT-RTX does not build for compute capability {capability}, only {', '.join(known)}.",
    )
    return known[capability]


def built_for(trt: Any, gpu: Gpu | None, capability: str | None = None) -> str:
    """What an engine is valid for. TensorRT-RTX's suits every card of a capability, or with none, any recent one."""
    if is_rtx(trt):
        return f"TensorRT-RTX {trt.__version__}, compute capability {capability or (gpu.capability if gpu else 'any')}"
    assert gpu
    return f"TensorRT {trt.__version__}, {gpu.name}"


@once
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process. This one collects its errors."""

    class Collector(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
                self.errors.append(message)

    return Collector()


def failure(trt: Any, what: str) -> FoborError:
    """TensorRT signals failure by False or None, and tells only its logger why."""
    errors = logger(trt).errors
    cause = " ".join(" ".join(errors[-3:]).split())
    errors.clear()
    starved = any(sign in cause.lower() for sign in ("out of memory", "outofmemory", "insufficient"))
    return (OutOfMemoryError if starved else FoborError)(f"TensorRT could not {what}. {cause}".strip())


def parse(trt: Any, builder: Any, graph: Graph) -> tuple[Any, Any]:
    """The network with only the graph's wanted outputs, and the parser, which owns its weights until it is built."""
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger(trt))
    if not parser.parse_from_file(str(graph.path)):
        raise failure(trt, "read the graph")
    for output in [network.get_output(index) for index in range(network.num_outputs)]:
        if output.name not in graph.outputs:
            network.unmark_output(output)
    return network, parser


def batch_profile(builder: Any, graph: Graph, largest: int) -> Any:
    profile = builder.create_optimization_profile()
    profile.set_shape(INPUT, *((batch, graph.side, graph.side, 3) for batch in (1, largest, largest)))
    return profile


def configure(trt: Any, builder: Any, graph: Graph, largest: int, capability: str | None) -> Any:
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # its 10 bits are too few for the head
    config.add_optimization_profile(batch_profile(builder, graph, largest))
    if is_rtx(trt) and capability:
        config.num_compute_capabilities = 1
        config.set_compute_capability(compute_capability(trt, capability), 0)
    return config


def build(
    trt: Any, graph: Graph, path: Path, gpu: Gpu | None, capability: str | None, largest: int | None = None
) -> None:
    """Write an engine for batches of 1 to `largest`, or fewer if the GPU can't hold that, and record it as our own."""
    builder = trt.Builder(logger(trt))
    network, _parser = parse(trt, builder, graph)
    largest = largest or graph.default_batch(on_gpu=True)
    timings = cache.section(SECTION) / f"{digest(built_for(trt, gpu, capability))}.timings"
    while True:
        config = configure(trt, builder, graph, largest, capability)
        if not is_rtx(trt):  # which times no kernels
            timing_cache = config.create_timing_cache(timings.read_bytes() if timings.exists() else b"")
            config.set_timing_cache(timing_cache, False)
        if (plan := builder.build_serialized_network(network, config)) is not None:
            break
        error = failure(trt, "build the engine")
        if largest == 1 or not isinstance(error, OutOfMemoryError):
            raise error
        largest //= 2
        log.warning("The GPU has too little memory for that engine; building one for batches of %d.", largest)
    with replacing(path) as file:
        file.write(memoryview(plan))
    if not is_rtx(trt):
        with replacing(timings) as file:
            file.write(memoryview(timing_cache.serialize()))
    _own_mark(path).touch()


def is_own(path: Path) -> bool:
    """An engine is compiled code, so only one that this user built on this machine loads unasked."""
    return _own_mark(path).exists()


def _own_mark(path: Path) -> Path:
    return cache.section("built") / file_digest(path)
