"""`fobor bench`: a bundle's speed and memory on each usable engine, each measured in a fresh process."""

import statistics
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle, takewhile
from pathlib import Path
from typing import Any

import psutil

from fobor.analysis.isolation import in_new_process
from fobor.analysis.samples import sample_photos
from fobor.bundle.bundle import Bundle
from fobor.errors import FoborError, check
from fobor.runtime.detector import Detector
from fobor.runtime.engines import usable_engines
from fobor.system.files import PathLike
from fobor.system.progress import progress

MOST_PHOTOS = 2048


@dataclass(frozen=True)
class Timing:
    """From files to results. `start_up` runs from a new process to its first result; memory includes the workers."""

    engine: str
    device: str
    precision: str = ""
    photos_per_second: float = 0.0
    latency_ms: float = 0.0
    start_up_seconds: float = 0.0
    memory_mb: float = 0.0
    error: str | None = None


def bench(bundle: PathLike, photos: Iterable[PathLike] = (), *, seconds: float = 5.0) -> list[Timing]:
    """On the photos under `photos`, or on generated JPEGs. Each engine's throughput is timed for `seconds`."""
    check(0 < seconds <= 3600, f"seconds is {seconds:g}. Use up to 3600.")
    Bundle.open(bundle)
    with tempfile.TemporaryDirectory() as folder:
        paths = sample_photos(photos, MOST_PHOTOS, Path(folder))
        return [
            _timing(str(bundle), name, kind, paths, seconds)
            for name, kind in progress(usable_engines(), "Timing", "engines")
        ]


def _timing(bundle: str, engine: str, device: str, paths: list[str], seconds: float) -> Timing:
    found: dict[str, Any] = {"engine": engine, "device": device}
    try:
        for throughput in (True, False):  # in this order, so that one-off work is not counted as start-up
            found |= in_new_process(_measure, bundle, engine, device, paths, seconds, throughput, time.time())
    except FoborError as error:
        found["error"] = str(error)
    return Timing(**found)


def _measure(
    bundle: str, engine: str, device: str, paths: list[str], seconds: float, throughput: bool, launched: float
) -> dict[str, Any]:
    with Detector.load(bundle, engine=engine, device=device, throughput=throughput) as detector:
        figures = _throughput(detector, paths, seconds) if throughput else _latency(detector, paths, seconds, launched)
        return detector.describe() | figures


def photos_per_second(detector: Detector, paths: list[str], seconds: float) -> float:
    """From files to results, over the paths again and again for about that long."""
    started = time.perf_counter()
    batches = detector.score(takewhile(lambda _: time.perf_counter() < started + seconds, cycle(paths)), settled=True)
    scored = sum(result.verdict != "error" for batch in batches for result in detector.results(batch))
    return scored / (time.perf_counter() - started)


def _throughput(detector: Detector, paths: list[str], seconds: float) -> dict[str, float]:
    detector.warm_up()
    rate = photos_per_second(detector, paths, seconds)
    processes = [psutil.Process(), *psutil.Process().children()]
    return {"photos_per_second": rate, "memory_mb": sum(process.memory_info().rss for process in processes) / 1e6}


def _latency(detector: Detector, paths: list[str], seconds: float, launched: float) -> dict[str, float]:
    detector.predict(paths[0])
    start_up, times = time.time() - launched, []
    for path in cycle(paths):
        started = time.perf_counter()
        detector.predict(path)
        times.append(time.perf_counter() - started)
        if len(times) >= 3 and sum(times) > seconds / 3:
            break
    return {"start_up_seconds": start_up, "latency_ms": 1000 * statistics.median(times)}
