"""`fobor bench`: a bundle's speed and memory on each usable engine, each measured in a fresh process."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from fobor.errors import FoborError, check
from fobor.progress import progress
from fobor.runtime.bundle import Bundle
from fobor.runtime.detector import Detector
from fobor.runtime.engines import ENGINES, why_unavailable
from fobor.runtime.photos.walk import Walk
from fobor.storage import PathLike

MOST_PHOTOS = 2048
MEASURE = "import sys; sys.path[:] = sys.argv[1:]; from fobor.analysis.speed import measure; measure()"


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


def synthetic_photo(seed: int, width: int = 500, height: int = 375) -> Image.Image:
    """Blobs at several scales, which cost a JPEG decoder about what a real photo does."""
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (width, height), "grey")
    for cell, share in ((128, 0.9), (24, 0.3), (6, 0.15), (2, 0.08)):
        noise = random.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        image = Image.blend(image, Image.fromarray(noise).resize(image.size, Image.Resampling.BILINEAR), share)
    return image


def bench(bundle: PathLike, photos: Iterable[PathLike] = (), *, seconds: float = 5.0) -> list[Timing]:
    """On the photos under `photos`, or on generated JPEGs. Each engine's throughput is timed for `seconds`."""
    check(0 < seconds <= 3600, f"seconds is {seconds:g}. Use up to 3600.")
    Bundle.open(bundle)
    walk = Walk(photos)
    paths = list(islice(walk, MOST_PHOTOS))
    check(bool(paths) or not walk.paths, "there are no photos in those folders. Check the path, or leave it out.")
    usable = [(name, kind) for name, row in ENGINES.items() for kind in row.devices if not why_unavailable(row, kind)]
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(0 if paths else 16):
            synthetic_photo(seed).save(path := str(Path(folder) / f"{seed}.jpg"), quality=90)
            paths.append(path)
        return [
            _in_new_process(str(bundle), name, kind, paths, seconds)
            for name, kind in progress(usable, "Timing", "engines")
        ]


def _in_new_process(bundle: str, engine: str, device: str, paths: list[str], seconds: float) -> Timing:
    found: dict[str, Any] = {"engine": engine, "device": device}
    for throughput in (True, False):  # in this order, so that one-off work is not counted as start-up
        job = json.dumps([bundle, engine, device, paths, seconds, throughput, time.time()])
        ran = subprocess.run([sys.executable, "-c", MEASURE, *sys.path], input=job, capture_output=True, text=True)
        found |= (
            json.loads(ran.stdout.splitlines()[-1])
            if ran.returncode == 0
            else {"error": f"it crashed: {ran.stderr[-200:]}"}
        )
        if "error" in found:
            break
    return Timing(**found)


def measure() -> None:
    """The new process's part: a job on standard input, figures on standard output."""
    bundle, engine, device, paths, seconds, throughput, launched = json.load(sys.stdin)
    try:
        with Detector.load(bundle, engine=engine, device=device, throughput=throughput) as detector:
            figures = (
                _throughput(detector, paths, seconds) if throughput else _latency(detector, paths, seconds, launched)
            )
            print(json.dumps(detector.describe() | figures))
    except FoborError as error:
        print(json.dumps({"error": str(error)}))


def _throughput(detector: Detector, paths: list[str], seconds: float) -> dict[str, float]:
    detector.warm_up()
    started = time.perf_counter()
    results = detector.stream(takewhile(lambda _: time.perf_counter() < started + seconds, cycle(paths)))
    rate = sum(result.verdict != "error" for result in results) / (time.perf_counter() - started)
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
