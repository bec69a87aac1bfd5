"""Building a TensorRT engine from an ONNX graph. One strongly typed builder serves TensorRT and TensorRT-RTX.

Polygraphy is not used. It chooses between the two by an environment variable when it is imported, and has a logger of
its own, where the warnings that `messages` acts on would be lost.
"""

import importlib
from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fobor.bundle.bundle import INPUT
from fobor.errors import FoborError, check
from fobor.runtime.engines.base import Graph
from fobor.runtime.engines.tensorrt.messages import create, logger, messages
from fobor.system import cache
from fobor.system.files import file_digest, replacing
from fobor.system.machine import Gpu, OutOfMemoryError, gpu_advice, gpus, needs_newer_jetpack, why_cuda_fails
from fobor.system.progress import log

MODULES = ("tensorrt", "tensorrt_rtx")
NOT_INSTALLED = 'it is not installed. Run: pip install ".[trt]", or ".[trt-rtx]" for an RTX card'
SECTION = "engines"

# For each tensor, the shape of one photo's part of it.
type Shapes = Mapping[str, tuple[int, ...]]


def installed() -> list[str]:
    return [name for name in MODULES if find_spec(name)]


def why_unusable() -> str | None:
    """Why TensorRT can't run on this machine's GPUs, and what to do."""
    if any(gpu.is_before_turing for gpu in gpus()):
        return f"it needs compute capability 7.5 or later. For ONNX Runtime on this GPU: {gpu_advice()}"
    if needs_newer_jetpack():
        return gpu_advice()
    if not (names := installed()):
        return NOT_INSTALLED
    # pip installs TensorRT for CUDA 13 unless told otherwise. One that came with the system suits its driver.
    if any(metadata.distributions(name=f"{names[0]}_cu13_bindings")) and (reason := why_cuda_fails(13)):
        return f"{reason}. {gpu_advice()} {names[0].replace('_', '-')}-cu12"
    return None


def import_tensorrt(gpu: Gpu | None, capability: str | None = None) -> Any:
    """TensorRT where it can do the job. Only TensorRT-RTX builds for a GPU that is not here."""
    names = installed()
    if gpu and capability in (None, gpu.capability):
        check(not (reason := why_unusable()), f"TensorRT can't be used: {reason}")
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
    """TensorRT-RTX's name for a capability such as "8.9". It may still accept a card here that it has no name for."""
    known = {
        f"{name[2:-1]}.{name[-1]}": value
        for name, value in trt.ComputeCapability.__members__.items()
        if name[:2] == "SM"
    }
    if capability not in known and any(gpu.capability == capability for gpu in gpus()):
        return trt.ComputeCapability.CURRENT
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


def parse(trt: Any, builder: Any, graph: Graph) -> tuple[Any, Any]:
    """The network with only the graph's wanted outputs, and the parser, which owns its weights until it is built."""
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger(trt))
    messages.clear()
    if not parser.parse_from_file(str(graph.path)):
        raise messages.failure("read the graph")
    messages.check_arithmetic()
    for output in [network.get_output(index) for index in range(network.num_outputs)]:
        if output.name not in graph.outputs:
            network.unmark_output(output)
    return network, parser


def configure(trt: Any, builder: Any, inputs: Shapes, largest: int, capability: str | None) -> Any:
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.clear_flag(trt.BuilderFlag.TF32)  # its 10 bits are too few for the head
    for name, shape in inputs.items():
        profile.set_shape(name, *((batch, *shape) for batch in (1, largest, largest)))
    if config.add_optimization_profile(profile) < 0:
        raise messages.failure(f"plan for batches of {largest}")
    if is_rtx(trt) and capability:
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(compute_capability(trt, capability), 0):
            raise messages.failure(f"build for compute capability {capability}")
    return config


def build(
    trt: Any,
    graph: Graph,
    path: Path,
    gpu: Gpu | None,
    capability: str | None,
    largest: int | None = None,
    feeding: Shapes | None = None,
) -> None:
    """Write an engine for batches of 1 to `largest`, or fewer if the GPU can't hold that, and record it as our own.

    `feeding` has the shapes that the engine before it in a chain gives. The first engine takes pixels.
    """
    builder = create(trt, "Builder")
    network, _parser = parse(trt, builder, graph)
    shapes = feeding or {INPUT: (graph.side, graph.side, 3)}
    inputs = {name: shapes[name] for name in (network.get_input(index).name for index in range(network.num_inputs))}
    largest = largest or graph.gpu_batch(gpu if gpu and capability == gpu.capability else None)
    while True:
        config = configure(trt, builder, inputs, largest, capability)
        if (plan := builder.build_serialized_network(network, config)) is not None:
            break
        error = messages.failure("build the engine")
        if largest == 1 or not isinstance(error, OutOfMemoryError):
            raise FoborError(str(error))  # no smaller batch would help
        largest //= 2
        log.warning("The GPU has too little memory for that engine; building one for batches of %d.", largest)
    messages.check_arithmetic()
    with replacing(path) as file:
        file.write(memoryview(plan))
    _own_mark(path).touch()


def is_own(path: Path) -> bool:
    """An engine is compiled code, so only one that this user built on this machine loads unasked."""
    return _own_mark(path).exists()


def _own_mark(path: Path) -> Path:
    return cache.section("built") / file_digest(path)
