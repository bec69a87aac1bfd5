"""The table of engines, and the choice among them."""

import gc
import re
from collections.abc import Callable

from fobor.errors import FoborError, check, choose
from fobor.runtime.engines.base import Engine, EngineOptions, Graph
from fobor.runtime.engines.onnxruntime import OnnxRuntimeEngine
from fobor.runtime.engines.openvino import OpenVinoEngine
from fobor.runtime.engines.pytorch import PyTorchEngine
from fobor.runtime.engines.tensorrt import TensorRtEngine
from fobor.system.machine import NO_DRIVER, Gpu, cause_of, gpus
from fobor.system.progress import log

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


def usable_engines() -> list[tuple[str, str]]:
    """The name and the kind of device of each engine that this machine can run."""
    return [(name, kind) for name, row in ENGINES.items() for kind in row.devices if not why_unavailable(row, kind)]


def open_engines(graph: Graph, device: str, engine: str, options: EngineOptions) -> list[Engine]:
    """One engine for each device. What is asked for by name works or is an error; `auto` says what it passes over."""
    return Candidates(graph, device, engine).open_next(options)


class Candidates:
    """The engines that a choice of device and engine allows, best first. Each is tried once."""

    def __init__(self, graph: Graph, device: str, engine: str) -> None:
        self.graph, self.auto = graph, engine == "auto"
        preferred = sorted(ENGINES.values(), key=lambda row: (row is PyTorchEngine, not row.suits(graph)))
        rows = preferred if self.auto else [choose(ENGINES, engine, "engine")]
        self._gpus = parse_device(device)
        kinds = ("cuda", "cpu") if device == "auto" else (device.partition(":")[0],)
        self._left = [(row, kind) for kind in kinds for row in rows if kind in row.devices]
        self._reasons = [] if self._left else [f"{engine} does not run on {device}"]
        self._current = ""

    def open_next(self, options: EngineOptions, verify: Callable[[Engine], None] | None = None) -> list[Engine]:
        """The next candidate that loads on each of its devices, and for which `verify` raises nothing."""
        size, threads = options.batch_size, options.threads
        check(size is None or 1 <= size <= MAX_BATCH_SIZE, f"the batch size is {size}. Use 1 to {MAX_BATCH_SIZE}.")
        check(threads is None or 1 <= threads <= 1024, f"threads is {threads}. Use 1 to 1024.")
        while self._left:
            row, kind = self._left.pop(0)
            self._current = f"{row.name} on {kind}"
            try:
                if reason := why_unavailable(row, kind):
                    self._reasons.append(f"{self._current}: {reason}")
                    continue
                return self._open(row, kind, options, verify)
            except Exception as error:  # native libraries raise every kind of error
                self.give_up(error)
            gc.collect()  # the next engine needs the memory that this one took
        raise FoborError(f"no engine can run this bundle. {'; '.join(self._reasons)}.")

    def give_up(self, error: Exception) -> None:
        """The candidate that was opened last has failed. That ends the run if it was asked for by name."""
        cause = cause_of(error)
        if not self.auto:
            raise FoborError(f"{self._current} failed: {cause}. Leave out --engine to use another.") from error
        log.warning("Passing over %s: %s.", self._current, cause)
        self._reasons.append(f"{self._current}: {cause}")

    def _open(
        self, row: type[Engine], kind: str, options: EngineOptions, verify: Callable[[Engine], None] | None
    ) -> list[Engine]:
        if reason := row.why_refused(self.graph):
            raise FoborError(reason)
        engines = [row(self.graph, gpu, options) for gpu in (self._gpus if kind == "cuda" else [None])]
        if verify:
            for engine in engines:
                verify(engine)
        if kind == "cpu" and self._gpus and self.auto:
            log.warning("This machine has a GPU, but no engine for it works. `fobor check BUNDLE` says why.")
        return engines
