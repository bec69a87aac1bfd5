"""fobor's side. Each engine is timed in a process of its own, since two TensorRTs can't share one."""

import os
import subprocess
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fobor
from bench.gpu.workload import Workload, best_rate
from bench.timing import FOBOR
from fobor.runtime.engines import usable_engines
from fobor.runtime.engines.base import Engine
from fobor.runtime.engines.tensorrt import build
from fobor.system.streams import threaded_map

KERNELS_SHOWN = 16


class Contender(NamedTuple):
    """`name` is the engine's, or for TensorRT the module's."""

    name: str
    engine: str
    device: str

    def load(self, bundle: Path) -> fobor.Detector:
        if self.engine == "tensorrt":
            build.MODULES = (self.name,)
        return fobor.Detector.load(bundle, engine=self.engine, device=self.device, throughput=True)


@dataclass(frozen=True)
class GraphFigures:
    """`auroc` and `accuracy` are None without a task."""

    precision: str
    rate: float
    latency_ms: float
    auroc: float | None
    accuracy: float | None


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
        detector.warm_up()
        engine = detector.engines[0]
        batches = [_noise(engine, engine.batch_size)] * work.batches
        count = engine.batch_size * work.batches
        rate = best_rate(
            lambda: list(threaded_map(engine.run, batches, engine.workers, work.batches)), count, work.repeats
        )
        latency = 1000 / best_rate(partial(engine.run, _noise(engine, 1)), 1, 5 * work.repeats)
        result = task and fobor.evaluate(detector, task / "test" / "known", task / "test" / "near")
    return GraphFigures(engine.precision, rate, latency, result and result.average.auroc, result and result.accuracy)


def time_files(
    contender: Contender, bundle: Path, folders: dict[str, Path], work: Workload
) -> dict[str, dict[str, float]]:
    """For each decoder that the engine has, photos a second from the files of each size to rows, once warm."""
    rates = {}
    with contender.load(bundle) as detector:
        detector.warm_up()
        for decoder in ("GPU", "CPU") if detector.loader.decoder else ("CPU",):
            if decoder == "CPU":
                detector.loader.decoder = None
            row = {
                size: best_rate(
                    partial(fobor.serve_batch, detector, folder, folder.with_suffix(".csv"), overwrite=True),
                    len(os.listdir(folder)),
                    work.repeats,
                )
                for size, folder in folders.items()
            }
            note = ", until it failed" if decoder == "GPU" and not detector.loader.decoder else ""
            rates[f"fobor {contender.name}, decoding on the {decoder}{note}"] = row
    return rates


def time_command(bundle: Path, folder: Path, cache: Path) -> tuple[float, float]:
    """The seconds from starting `fobor serve-batch`, with no flags, to its first row and to its end."""
    rows = folder.with_suffix(".csv")
    rows.unlink(missing_ok=True)
    started, first = time.perf_counter(), None
    with subprocess.Popen(
        [*FOBOR, "serve-batch", bundle, folder, "-o", rows], env=os.environ | {"FOBOR_CACHE": cache}
    ) as run:
        while run.poll() is None:
            if first is None and rows.exists() and rows.read_bytes().count(b"\n") > 1:
                first = time.perf_counter() - started
            time.sleep(0.01)
    whole = time.perf_counter() - started
    if run.returncode:
        raise fobor.FoborError(f"serve-batch ended with exit code {run.returncode}")
    return first or whole, whole


def kernel_times(contender: Contender, bundle: Path) -> list[tuple[str, int, float]]:
    """The name, calls and milliseconds of the slowest kernels in one full batch, and then of all."""
    import torch

    with contender.load(bundle) as detector:
        detector.warm_up()
        engine, kinds = detector.engines[0], torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CUDA if engine.gpu else kinds.CPU]) as profile:
            engine.run(_noise(engine, engine.batch_size))
    rows = [
        (
            kernel.key[:90],
            kernel.count,
            (kernel.self_device_time_total if engine.gpu else kernel.self_cpu_time_total) / 1e3,
        )
        for kernel in profile.key_averages()
    ]
    rows.sort(key=lambda row: -row[2])
    return [*rows[:KERNELS_SHOWN], ("all", sum(row[1] for row in rows), sum(row[2] for row in rows))]


def _noise(engine: Engine, count: int) -> list[np.ndarray]:
    side = engine.graph.side
    return list(np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8))
