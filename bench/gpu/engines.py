"""fobor's side. Each engine is timed in a process of its own, since two TensorRTs can't share one."""

import os
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fobor
from bench.gpu.workload import Workload, best_rate
from fobor.runtime.engines import usable_engines
from fobor.runtime.engines.base import Engine
from fobor.runtime.engines.tensorrt import build
from fobor.system.streams import threaded_map


class Contender(NamedTuple):
    """`name` is the engine's, or for TensorRT the module's."""

    name: str
    engine: str
    device: str

    def load(self, bundle: Path) -> fobor.Detector:
        if self.engine == "tensorrt":
            build.MODULES = (self.name,)
        return fobor.Detector.load(bundle, engine=self.engine, device=self.device, throughput=True)


class GraphFigures(NamedTuple):
    """`auroc` and `accuracy` are None without a task."""

    precision: str
    rate: float
    latency_ms: float
    auroc: float | None
    accuracy: float | None


class CommandFigures(NamedTuple):
    """The seconds to the first row and to the end, and the photos a second over the second half of the rows."""

    first: float
    whole: float
    rate: float


def contenders(device: str) -> list[Contender]:
    """In the order in which `auto` tries them."""
    engines = [engine for engine, kind in usable_engines() if kind == device]
    return [
        Contender(name, engine, device)
        for engine in engines
        for name in (build.installed() if engine == "tensorrt" else [engine])
    ]


def time_graph(contender: Contender, bundle: Path, task: Path | None, work: Workload) -> GraphFigures:
    """From pixels in host memory to scores in host memory."""
    with contender.load(bundle) as detector:
        engine = detector.engines[0]
        batches = [_noise(engine, engine.batch_size)] * work.batches
        count = engine.batch_size * work.batches
        rate = best_rate(
            lambda: list(threaded_map(engine.run, batches, engine.workers, work.batches)), count, work.repeats
        )
        latency = 1000 / best_rate(partial(engine.run, _noise(engine, 1)), 1, 5 * work.repeats)
        result = task and fobor.evaluate(detector, task / "test" / "known", task / "test" / "near")
    return GraphFigures(engine.precision, rate, latency, result and result.average.auroc, result and result.accuracy)


def time_command(command: list[object], rows: Path, count: int, cache: Path) -> CommandFigures:
    """Run a command that writes a header and `count` rows to a file, and watch that grow."""
    for path in rows.parent.glob(f"*{rows.name}*"):
        path.unlink()
    started, size, seen = time.perf_counter(), 0, [(0.0, -1)]  # the time at which each number of rows was first seen
    with subprocess.Popen(list(map(str, command)), env=os.environ | {"FOBOR_CACHE": str(cache)}) as run:
        has_ended = False
        while not has_ended:
            time.sleep(0.005)
            has_ended = run.poll() is not None
            with suppress(FileNotFoundError), rows.open("rb") as file:
                file.seek(size)
                if added := file.read():
                    size += len(added)
                    seen.append((time.perf_counter() - started, seen[-1][1] + added.count(b"\n")))
    whole, (end, total) = time.perf_counter() - started, seen[-1]
    if run.returncode or total != count:
        raise fobor.FoborError(f"{command} wrote {max(0, total)} of {count} rows, with exit code {run.returncode}")
    middle, half = max(each for each in seen if each[1] <= count / 2)
    return CommandFigures(next(at for at, done in seen if done > 0), whole, (count - half) / (end - middle))


def _noise(engine: Engine, count: int) -> list[np.ndarray]:
    side = engine.graph.side
    return list(np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8))
