"""`fobor check`: each engine that this machine can run, compared with float32 on the CPU and timed."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fobor.analysis.isolation import in_new_process
from fobor.analysis.reference import right_outputs
from fobor.analysis.samples import sample_photos
from fobor.analysis.speed import photos_per_second
from fobor.bundle.bundle import Bundle
from fobor.errors import FoborError, check, require
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.worker import Failure
from fobor.runtime.detector import Detector
from fobor.runtime.engines import ENGINES, usable_engines
from fobor.runtime.engines.base import Graph, Outputs, joined
from fobor.runtime.self_test import disagreement
from fobor.system.files import PathLike
from fobor.system.machine import gpus
from fobor.system.progress import log, progress

MOST_PHOTOS = 16
TIMED_SECONDS = 1.0
# The export options of the generated bundles. The second has the operators that the default lacks.
GENERATED: dict[str, dict[str, Any]] = {"default": {}, "TTA and GL-MCM": {"tta": True, "score": "gl-mcm"}}


@dataclass(frozen=True)
class EngineCheck:
    """`error` is the largest difference from float32's score, and `allowed` is the bundle's limit for that.

    `flipped` and `relabelled` count the photos whose verdict or label differs from float32's in any run. `bundle`
    says which generated bundle was run, where the user gave none.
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
    batch_sizes: tuple[int, ...] = ()
    photos_per_second: float | None = None
    bundle: str | None = None

    def __str__(self) -> str:
        text = f"{self.engine} on {self.device}{f', {self.bundle}' if self.bundle else ''}: {self.outcome}"
        text += f": {self.cause}." if self.cause else "."
        if self.error is None:
            return text
        return (
            f"{text}\n  In {self.precision}, at batch sizes {', '.join(map(str, self.batch_sizes))}, scores are within "
            f"{self.error:.2g} of float32's, where {self.allowed:.2g} is allowed.\n"
            f"  Of {self.photos} photos, {self.flipped} change verdict and {self.relabelled} change label.\n"
            f"  It scores {self.photos_per_second:,.0f} files a second, with JPEGs decoded on {self.decoder}."
        )


def check_generated() -> list[EngineCheck]:
    """On bundles of a model with random weights. It has the default backbone's shape where there is a GPU."""
    try:
        require("train", "torch", "onnxscript")
    except FoborError as error:
        raise FoborError(f"making a bundle to check needs PyTorch, so name one of yours. Otherwise: {error}") from None
    checks = []
    with tempfile.TemporaryDirectory() as folder:
        log.info("Making a model with random weights, and exporting it.")
        for name, bundle in in_new_process(_generate, Path(folder)).items():
            checks += [replace(each, bundle=name) for each in check_engines(Bundle.open(bundle), ())]
    return checks


def _generate(folder: Path) -> dict[str, Path]:
    from fobor.analysis.seeded import SIGLIP_B16, SMALL_SIGLIP, seeded_model
    from fobor.export.exporting import export_bundle

    size, options = ("ViT-B/16", SIGLIP_B16) if gpus() else ("small ViT", SMALL_SIGLIP)
    model = seeded_model(folder / "model", options, classes=3, shots=6, family="siglip")
    return {
        f"{size}, {name}": export_bundle(model, folder / str(number), **choices).folder
        for number, (name, choices) in enumerate(GENERATED.items())
    }


def check_engines(bundle: Bundle, photos: Iterable[PathLike]) -> list[EngineCheck]:
    """On the first photos under `photos`, or on generated JPEGs. Each engine runs in a process of its own."""
    graph, checks = Graph.of(bundle), []
    with tempfile.TemporaryDirectory() as folder, DecodePool() as pool:
        paths = sample_photos(photos, MOST_PHOTOS, Path(folder))
        loaded = zip(paths, pool.map(bundle.manifest.preprocessing.load, paths), strict=True)
        pixels = {path: each for path, each in loaded if not isinstance(each, Failure)}
        check(bool(pixels), "none of those photos can be read. Name others, or leave them out.")
        expected = right_outputs(bundle, list(pixels.values()))
        for name, kind in progress(usable_engines(), "Checking", "engines"):
            if reason := ENGINES[name].why_refused(graph):
                checks.append(EngineCheck(name, kind, "skipped", reason))
                continue
            try:
                checks.append(in_new_process(check_engine, bundle.folder, name, kind, pixels, expected))
            except FoborError as error:
                checks.append(EngineCheck(name, kind, "failed", str(error)))
    return checks


def check_engine(
    folder: Path, name: str, kind: str, pixels: dict[str, np.ndarray], expected: list[Outputs]
) -> EngineCheck:
    """Each device runs one photo, three and a full batch. Then the files go the whole way, as in serve-batch."""
    with Detector.load(folder, engine=name, device=kind, throughput=True) as detector:
        paths, runs, sizes = list(pixels), [], (1, 3, detector.batch_size)
        for engine in detector.engines:
            for size in sizes:
                rows = np.arange(size) % len(paths)
                runs.append((rows, engine.run([pixels[paths[row]] for row in rows])))
        runs.append((np.arange(len(paths)), joined(batch.outputs for batch in detector.score(paths) if batch.outputs)))
        rows, got = np.concatenate([rows for rows, _ in runs]), joined(outputs for _, outputs in runs)
        nearest = np.argmin([abs(got["score"] - each["score"][rows]) for each in expected], 0)
        wanted = {key: np.stack([each[key] for each in expected])[nearest, rows] for key in got}
        allowed = detector.bundle.manifest.probe_tolerance
        fault, error = disagreement(got, wanted, allowed), float(np.abs(got["score"] - wanted["score"]).max())
        pairs = list(zip(rows, *(detector.rule([None] * len(rows), each) for each in (got, wanted)), strict=True))
        detector.warm_up()
        rate, loader = photos_per_second(detector, paths, TIMED_SECONDS), detector.loader
        return EngineCheck(
            outcome="failed" if fault else "passed",
            cause=fault,
            decoder="the GPU" if loader.decoder else ": ".join(filter(None, ("the CPU", loader.why_on_cpu))),
            photos=len(paths),
            error=error if np.isfinite(error) else None,
            allowed=allowed,
            flipped=len({row for row, ours, exact in pairs if ours.verdict != exact.verdict}),
            relabelled=len({row for row, ours, exact in pairs if ours.label != exact.label}),
            batch_sizes=sizes,
            photos_per_second=rate,
            **detector.describe(),
        )
