"""`fobor info --check`: each usable engine beside float32, from files to scores, on this machine."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from fobor.analysis.isolation import in_new_process
from fobor.analysis.reference import run_in_float32
from fobor.analysis.speed import sample_photos
from fobor.bundle.bundle import Bundle
from fobor.bundle.storage import PathLike
from fobor.errors import FoborError, check
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.worker import Failure
from fobor.runtime.detector import Detector
from fobor.runtime.engines import ENGINES, usable_engines
from fobor.runtime.engines.base import Graph, Outputs, joined
from fobor.runtime.self_test import disagreement
from fobor.system.progress import progress

MOST_PHOTOS = 16


@dataclass(frozen=True)
class EngineCheck:
    """`error` is the largest difference from float32's score, and `allowed` is the bundle's limit for that.

    `flipped` and `relabelled` count the photos whose verdict or label differs from float32's in any run.
    """

    engine: str
    device: str
    outcome: Literal["passed", "failed", "skipped"]
    cause: str | None = None
    precision: str | None = None
    decoder: str | None = None
    photos: int = 0
    error: float | None = None
    allowed: float | None = None
    flipped: int = 0
    relabelled: int = 0

    def __str__(self) -> str:
        figures = (
            f" In {self.precision}, scores are within {self.error:.2g} of float32's, where {self.allowed:.2g} is "
            f"allowed. Of {self.photos} photos, {self.flipped} change verdict and {self.relabelled} change label. "
            f"JPEGs are decoded on {self.decoder}."
            if self.error is not None
            else ""
        )
        return f"{self.engine} on {self.device}: {self.outcome}{f': {self.cause}' if self.cause else ''}.{figures}"


def check_engines(bundle: Bundle, photos: Iterable[PathLike]) -> list[EngineCheck]:
    """On the first photos under `photos`, or on generated JPEGs. Each engine runs in a process of its own."""
    graph, checks = Graph.of(bundle), []
    with tempfile.TemporaryDirectory() as folder, DecodePool() as pool:
        paths = sample_photos(photos, MOST_PHOTOS, Path(folder))
        loaded = zip(paths, pool.map(bundle.manifest.preprocessing.load, paths), strict=True)
        pixels = {path: each for path, each in loaded if not isinstance(each, Failure)}
        check(bool(pixels), "none of those photos can be read. Name others, or leave them out.")
        expected = run_in_float32(graph, list(pixels.values()))
        for name, kind in progress(usable_engines(), "Checking", "engines"):
            if reason := ENGINES[name].why_refused(graph):
                checks.append(EngineCheck(name, kind, "skipped", reason))
                continue
            try:
                checks.append(in_new_process(check_engine, bundle.folder, name, kind, pixels, expected))
            except FoborError as error:
                checks.append(EngineCheck(name, kind, "failed", str(error)))
    return checks


def check_engine(folder: Path, name: str, kind: str, pixels: dict[str, np.ndarray], expected: Outputs) -> EngineCheck:
    """Each device runs one photo, three and a full batch. Then the files go the whole way, as in serve-batch."""
    with Detector.load(folder, engine=name, device=kind, throughput=True) as detector:
        paths, runs = list(pixels), []
        for engine in detector.engines:
            for size in (1, 3, engine.batch_size):
                rows = np.arange(size) % len(paths)
                runs.append((rows, engine.run([pixels[paths[row]] for row in rows])))
        scored = [batch.outputs for batch in detector.score(paths) if batch.outputs]
        runs.append((np.arange(len(paths)), joined(scored)))
        rows, got = np.concatenate([rows for rows, _ in runs]), joined(outputs for _, outputs in runs)
        wanted, allowed = (
            {key: values[rows] for key, values in expected.items()},
            detector.bundle.manifest.probe_tolerance,
        )
        fault = disagreement(got, wanted, allowed)
        pairs = list(zip(rows, *(detector.rule([None] * len(rows), each) for each in (got, wanted)), strict=True))
        loader, error = detector.loader, float(np.abs(got["score"] - wanted["score"]).max())
        return EngineCheck(
            **detector.describe(),
            outcome="failed" if fault else "passed",
            cause=fault,
            decoder="the GPU"
            if loader.decoder
            else f"the CPU: {loader.why_on_cpu}"
            if loader.why_on_cpu
            else "the CPU",
            photos=len(paths),
            error=error if np.isfinite(error) else None,
            allowed=allowed,
            flipped=len({row for row, ours, exact in pairs if ours.verdict != exact.verdict}),
            relabelled=len({row for row, ours, exact in pairs if ours.label != exact.label}),
        )
