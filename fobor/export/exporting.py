"""`fobor export`: a model in, a bundle out. The head and threshold are fitted on the encoder that ships."""

import gc
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import torch
from safetensors.numpy import save_file

from fobor.errors import FoborError, check
from fobor.export import graph as graphs
from fobor.export import parity
from fobor.export.calibration import calibration_from, describe
from fobor.export.choosing import choose_fit, report_unknown
from fobor.export.fitting import HeadFitter
from fobor.export.known import Rows, mild_view, view_counts
from fobor.export.lightening import lighten
from fobor.export.options import ExportOptions
from fobor.export.plan import Plan, make_plan
from fobor.export.quantise import quantise
from fobor.export.recording import NotFiniteError, Recording
from fobor.network.composed import Network
from fobor.network.encoder import Encoder
from fobor.progress import log, progress
from fobor.runtime import bundle as files
from fobor.runtime.bundle import BUNDLES, EXPLAINED, INPUT, SERVED, Bundle, Manifest
from fobor.runtime.engines import open_engines
from fobor.runtime.engines.base import EngineOptions, Graph, joined
from fobor.runtime.engines.pool import EnginePool
from fobor.runtime.engines.tensorrt import build as tensorrt
from fobor.runtime.machine import gpus, limit_torch
from fobor.runtime.photos.pool import DecodePool
from fobor.runtime.photos.walk import Walk
from fobor.runtime.photos.worker import Failure
from fobor.runtime.probe import probe_pixels
from fobor.runtime.results import DecisionRule
from fobor.storage import PathLike, file_digest
from fobor.toolkit.model import Model

RANGE_VIEWS = 16
CHECKED_VIEWS = 16
# What the probe allows another engine, as a share of the spread of known scores, beyond the drift seen here.
PROBE_SLACK = {"fp32": 0.05, "fp16": 0.25, "int8": 0.75}


class _DriftError(FoborError):
    """The bundle is too far from the float32 model."""


def export_bundle(model: PathLike, output: PathLike, **keywords: Any) -> Bundle:
    """Write a bundle that has passed its check against PyTorch. The keywords are `ExportOptions`' fields."""
    options = ExportOptions(**keywords)
    BUNDLES.check_replaceable(Path(output))
    limit_torch()
    opened, unknown = Model.open(model), list(Walk(options.unknown))
    check(bool(unknown) or not options.unknown, "the --unknown folders hold no photos.")
    plan = make_plan(opened, options)
    sample = _sample(opened, plan.preprocessing.margin)
    plan = lighten(plan, sample)
    for precision in plan.precisions:
        try:
            with BUNDLES.staging(Path(output)) as folder:
                _Export(opened, options, plan, precision, folder, sample, unknown).run()
            break
        except (_DriftError, NotFiniteError) as error:
            if precision == plan.precisions[-1]:
                remedy = "" if precision == "fp32" else " Use --precision fp32."
                raise FoborError(f"the {precision} bundle fails its check: {error}.{remedy}") from None
            log.warning("%s fails its check (%s), so the bundle will be fp32.", precision, error)
    return Bundle.open(output)


def _sample(model: Model, margin: int) -> np.ndarray:
    """Shots from all classes in turn: the first part sets int8's ranges, and the last checks the result."""
    shots = list(model.manifest.shots)
    random.Random(0).shuffle(shots)
    turns: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
    ordered = sorted(shots, key=lambda shot: next(turns[shot.label]))
    return np.stack([model.pixels(shot, margin) for shot in ordered[: RANGE_VIEWS + CHECKED_VIEWS]])


@dataclass(frozen=True)
class _Export:
    model: Model
    options: ExportOptions
    plan: Plan
    precision: str
    folder: Path
    sample: np.ndarray
    unknown: list[str]

    def run(self) -> None:
        plan, options, known = self.plan, self.options, self.model.manifest
        log.info("Exporting for a %s in %s.", plan.target, self.precision)
        reference = Encoder(plan.encoder, plan.weights)
        encoder = self._convert(reference)
        example = torch.zeros(2, plan.preprocessing.side, plan.preprocessing.side, 3, dtype=torch.uint8)
        encoder_graph = graphs.convert(
            encoder, {INPUT: example}, encoder.spec.outputs, encoder.backbone, self.folder / files.ENCODER_WEIGHTS
        )
        graph = self._save(
            encoder_graph,
            Graph(
                self.folder / files.GRAPH,
                "",
                encoder.spec.outputs,
                plan.preprocessing.side,
                plan.views,
                self.precision,
                msgspec.to_builtins(encoder.spec),
            ),
        )
        del encoder

        recording, rows, unknown_rows = self._record(graph)
        fit = choose_fit(HeadFitter(recording, rows, plan.tensors, plan.head, options), plan.scores, unknown_rows)
        photos = len(np.unique(rows.groups[fit.rows]))
        calibration = calibration_from(
            fit.scores, fit.probabilities, known.classes, options.accept, options.per_class, fit.source, photos
        )

        features = recording.features(np.zeros(2, int))
        outputs = (*SERVED, *(EXPLAINED if "patches" in features else EXPLAINED[:1]))
        head_graph = graphs.convert(fit.head, features, outputs, fit.head, self.folder / files.HEAD_WEIGHTS)
        graph = replace(graph, outputs=SERVED, head=msgspec.to_builtins(fit.head.spec))
        graph = self._save(graphs.compose(encoder_graph, head_graph), graph)
        tolerance = self._prove(graph, Network(reference, fit.head, SERVED), calibration)
        if options.fast:
            right = np.mean(fit.probabilities.argmax(1) == rows.labels[fit.rows])
            log.info("With --fast, %.1f%% of the held-out photos are named right.", 100 * right)
        # TensorRT holds several copies of the weights while it builds, so these go first.
        del reference
        plan.weights.clear()
        gc.collect()

        manifest = Manifest(
            known.classes,
            plan.preprocessing,
            known.backbone,
            known.method,
            fit.head.spec.score,
            fit.head.spec.terms,
            plan.target,
            self.precision,
            plan.views,
            graph.encoder,
            graph.head or {},
            calibration,
            tolerance,
            self._build_engine(graph) if options.trt else None,
        )
        BUNDLES.seal(self.folder, manifest)
        for line in describe(calibration):
            log.info("%s", line)
        if len(unknown_rows):
            log.info("%s", report_unknown(fit, recording, unknown_rows, DecisionRule(manifest)))

    def _convert(self, reference: Encoder) -> Encoder:
        if self.precision == "fp32":
            return reference
        if self.precision == "fp16":
            return Encoder(replace(reference.spec, half=True), self.plan.weights)
        # The probe's patterns widen the ranges for photos unlike the known ones.
        photos = np.concatenate(
            [self.sample[: max(1, RANGE_VIEWS // self.plan.views)], probe_pixels(self.plan.preprocessing.side)]
        )
        return Encoder(
            *quantise(
                reference,
                progress(np.array_split(photos, -(-len(photos) * self.plan.views // 4)), "Measuring ranges", "batches"),
                self.plan.target,
            )
        )

    def _save(self, proto: onnx.ModelProto, graph: Graph) -> Graph:
        graph.path.write_bytes(proto.SerializeToString())
        return replace(graph, id=file_digest(graph.path) + file_digest(self.folder / files.ENCODER_WEIGHTS))

    def _lanes(self, graph: Graph) -> EnginePool:
        """On a GPU, PyTorch runs the modules at once, where TensorRT would first build for minutes."""
        on_gpu = self.plan.target == "gpu" and bool(gpus()) and torch.cuda.is_available() and graph.head is None
        engines = open_engines(
            graph, *(("cuda", "pytorch") if on_gpu else ("cpu", "auto")), EngineOptions(throughput=True)
        )
        check(
            on_gpu or engines[0].name != "pytorch", "no ONNX engine runs the exported graph. Choose another backbone."
        )
        return EnginePool(engines)

    def _record(self, graph: Graph) -> tuple[Recording, Rows, np.ndarray]:
        """The shipped encoder's features of the known photos, then of any unknown ones."""
        shots, preprocessing = self.model.manifest.shots, self.plan.preprocessing
        counts = view_counts(shots) if "fused" in self.plan.scores else [0] * len(shots)
        shown = [(shot, view) for shot, count in zip(shots, counts, strict=True) for view in range(count + 1)]
        known = (mild_view(self.model.pixels(shot, preprocessing.margin), shot.key, view) for shot, view in shown)
        with DecodePool() as pool:
            photos = itertools.chain(known, self._readable(pool))
            recording = Recording(
                self._lanes(graph).map(progress(photos, "Encoding", "views", len(shown) + len(self.unknown))),
                self.folder,
            )
        return recording, Rows.of(shown), np.arange(len(shown), len(recording))

    def _readable(self, pool: DecodePool) -> Iterator[np.ndarray]:
        for path, pixels in zip(self.unknown, pool.map(self.plan.preprocessing.load, self.unknown), strict=True):
            if isinstance(pixels, Failure):
                log.warning("Left out %s: %s", path, pixels.cause)
            else:
                yield pixels

    def _prove(self, graph: Graph, reference: Network, calibration: files.Calibration) -> float:
        """Check the graph against PyTorch and write its probe. Returns the probe's tolerance."""
        lanes, sample = self._lanes(graph), self.sample
        # Altered, so that they are new to the head and to int8's ranges alike.
        count = max(4, CHECKED_VIEWS // self.plan.views)
        photos = np.stack([mild_view(sample[-1 - index % len(sample)], "check", 1 + index) for index in range(count)])
        expected = parity.run_reference(reference, photos)
        result = parity.compare(joined(lanes.map(photos)), expected, calibration, exact=self.precision == "fp32")
        if not result.drift <= parity.DRIFT_LIMITS[self.precision]:
            raise _DriftError(str(result))
        log.info("Against float32 PyTorch: %s.", result)

        pixels = probe_pixels(graph.side)
        probe, exact = joined(lanes.map(pixels)), parity.run_reference(reference, pixels)
        if not all(np.isfinite(values).all() for values in probe.values()):
            raise NotFiniteError("its probe's outputs are not finite")
        save_file({INPUT: pixels, **probe}, self.folder / files.PROBE)
        (self.folder / files.PROBE).chmod(graph.path.stat().st_mode)
        drift = float(np.abs(probe["score"] - exact["score"]).max())
        return PROBE_SLACK[self.precision] * parity.spread_of(calibration, expected) + 2 * drift

    def _build_engine(self, graph: Graph) -> str:
        gpu, capability = next(iter(gpus()), None), self.options.compute_capability
        trt = tensorrt.import_tensorrt(gpu, capability)
        capability = capability or (gpu.capability if gpu else None)
        log.info("Building an engine for %s.", built_for := tensorrt.built_for(trt, gpu, capability))
        tensorrt.build(trt, graph, self.folder / files.TRT_ENGINE, gpu, capability)
        return built_for
