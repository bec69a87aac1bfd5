"""`fobor bench`: a bundle's speed and memory on each usable engine, each measured in a fresh process."""

import statistics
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

from fobor.analysis.isolation import in_new_process
from fobor.bundle.bundle import Bundle
from fobor.bundle.storage import PathLike
from fobor.errors import FoborError, check
from fobor.inputs.photos.walk import Walk
from fobor.runtime.detector import Detector
from fobor.runtime.engines import usable_engines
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


def synthetic_photo(seed: int, width: int = 500, height: int = 375) -> Image.Image:
    """Blobs at several scales, which cost a JPEG decoder about what a real photo does."""
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (width, height), "grey")
    for cell, share in ((128, 0.9), (24, 0.3), (6, 0.15), (2, 0.08)):
        noise = random.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        image = Image.blend(image, Image.fromarray(noise).resize(image.size, Image.Resampling.BILINEAR), share)
    return image


def sample_photos(photos: Iterable[PathLike], most: int, folder: Path) -> list[str]:
    """The first photos under `photos`, or if none are named, JPEGs that are generated in `folder`."""
    walk = Walk(photos)
    paths = list(islice(walk, most))
    check(bool(paths) or not walk.paths, "there are no photos in those folders. Check the path, or leave it out.")
    for seed in range(0 if paths else 16):
        synthetic_photo(seed).save(path := str(folder / f"{seed}.jpg"), quality=90)
        paths.append(path)
    return paths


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
