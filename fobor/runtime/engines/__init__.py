"""The table of engines, and the choice among them."""

import re

from fobor.errors import FoborError, check, choose
from fobor.progress import log
from fobor.runtime.engines.base import Engine, EngineOptions, Graph
from fobor.runtime.engines.onnxruntime import OnnxRuntimeEngine
from fobor.runtime.engines.openvino import OpenVinoEngine
from fobor.runtime.engines.pytorch import PyTorchEngine
from fobor.runtime.engines.tensorrt import TensorRtEngine
from fobor.runtime.machine import NO_DRIVER, Gpu, gpus

# `auto` takes the first that works.
ENGINES: dict[str, type[Engine]] = {
    engine.name: engine for engine in (TensorRtEngine, OpenVinoEngine, OnnxRuntimeEngine, PyTorchEngine)
}
MAX_BATCH_SIZE = 4096


def why_unavailable(engine: type[Engine], kind: str) -> str | None:
    """Why `engine` can't run on this machine's "cpu" or "cuda", or None."""
    if kind not in engine.devices:
        return f"it does not run on {kind}"
    return NO_DRIVER if kind == "cuda" and not gpus() else engine.why_unavailable(kind)


def parse_device(device: str) -> tuple[Gpu, ...]:
    """The GPUs that "cuda" (all of them) or "cuda:0,2" names. "cpu" names none, and "auto" all that there are."""
    check(
        re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3}(,[0-9]{1,3})*)?", device) is not None,
        f'there is no device "{device}". Use auto, cpu, cuda, cuda:N or cuda:N,M.',
    )
    if not device.startswith("cuda"):
        return gpus() if device == "auto" else ()
    check(bool(gpus()), f"{device} can't be used: {NO_DRIVER}.")
    indices = sorted({int(index) for index in re.findall(r"\d+", device)}) or range(len(gpus()))
    check(max(indices) < len(gpus()), f"there is no {device}: this machine has cuda:0 to cuda:{len(gpus()) - 1}.")
    return tuple(gpus()[index] for index in indices)


def open_engines(graph: Graph, device: str, engine: str, options: EngineOptions) -> list[Engine]:
    """One engine for each device. What is asked for by name works or is an error; `auto` says what it passes over."""
    size = options.batch_size
    check(size is None or 1 <= size <= MAX_BATCH_SIZE, f"the batch size is {size}. Use 1 to {MAX_BATCH_SIZE}.")
    check(options.threads is None or 1 <= options.threads <= 1024, f"threads is {options.threads}. Use 1 to 1024.")
    preferred = sorted(ENGINES.values(), key=lambda row: (row is PyTorchEngine, not row.suits(graph)))
    candidates = preferred if engine == "auto" else [choose(ENGINES, engine, "engine")]
    chosen_gpus = parse_device(device)
    kinds = ("cuda", "cpu") if device == "auto" else (device.partition(":")[0],)
    pairs = [(candidate, kind) for kind in kinds for candidate in candidates if kind in candidate.devices]
    reasons = [] if pairs else [f"{engine} does not run on {device}"]
    for candidate, kind in pairs:
        if reason := why_unavailable(candidate, kind):
            reasons.append(f"{candidate.name} on {kind}: {reason}")
            continue
        try:
            engines = [candidate(graph, gpu, options) for gpu in (chosen_gpus if kind == "cuda" else [None])]
        except FoborError as error:
            if engine != "auto":
                raise
            log.warning("Passing over %s on %s: %s", candidate.name, kind, error)
            reasons.append(f"{candidate.name} on {kind}: {error}")
            continue
        if kind == "cpu" and chosen_gpus and engine == "auto":
            log.warning("This machine has a GPU, but no engine for it works. `fobor info` says why.")
        return engines
    raise FoborError(f"no engine can run this bundle. {'; '.join(reasons)}.")
