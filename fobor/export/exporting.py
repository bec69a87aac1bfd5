"""`fobor export`: a model in, a bundle out. The head and threshold are fitted on the encoder that ships."""

import gc
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from fobor.bundle import bundle as files
from fobor.bundle.bundle import BUNDLES, Bundle, Manifest
from fobor.bundle.precisions import EXACT, PRECISIONS
from fobor.calib.fit import Fit
from fobor.calib.metrics import auroc
from fobor.calib.support import MAX_PHOTOS_A_CLASS
from fobor.errors import FoborError, check
from fobor.export.converting import RANGE_VIEWS, save_encoder
from fobor.export.inheritance import Inheritance
from fobor.export.inspection import MOST_PHOTOS, inspects
from fobor.export.options import ExportOptions
from fobor.export.parity import Trial, run_encoder
from fobor.export.plan import Plan, make_plan
from fobor.export.sources import Sources
from fobor.export.token_merging import MEASURED_PHOTOS, with_token_merging
from fobor.head.forward import Head
from fobor.inputs.photos.walk import Walk
from fobor.network.encoder import Encoder
from fobor.runtime.engines import open_engines
from fobor.runtime.engines.base import EngineOptions, Graph, Outputs, joined
from fobor.runtime.engines.pool import EnginePool
from fobor.runtime.engines.tensorrt import build as tensorrt
from fobor.runtime.feature_store import FeatureStore, NotFiniteError, check_finite
from fobor.runtime.self_test import disagreement, self_test_pixels
from fobor.system.files import PathLike, digest
from fobor.system.machine import gpus, limit_torch
from fobor.system.progress import log
from fobor.teaching.compose import compose
from fobor.teaching.encoding import with_light
from fobor.teaching.refit import Refit, refit
from fobor.toolkit.model import Model

FEWEST_TO_CHOOSE_BY = 10
# How far a float32 bundle's scores may lie from PyTorch's, as a share of the spread of known photos' scores.
EXACT_DRIFT = 0.01
REMEDY = "Check that each class folder holds only its own photos, add more of them, or lower --accept."


class _ParityError(FoborError):
    """The bundle is too far from the float32 model."""


def export_bundle(model: PathLike, output: PathLike, **keywords: Any) -> Bundle:
    """Write a bundle that has passed its check against PyTorch. The keywords are `ExportOptions`' fields."""
    options, output = ExportOptions(**keywords), Path(output)
    BUNDLES.check_replaceable(output)
    limit_torch()
    opened = Model.open(model)
    plain = make_plan(opened, options, inspecting := inspects(opened, options))
    most = MOST_PHOTOS // len(opened.manifest.classes) if inspecting else MAX_PHOTOS_A_CLASS
    sources = Sources.of(opened, plain.preprocessing, Walk(options.unknown), most)
    with BUNDLES.locked(output):
        inheritance = Inheritance.at(output, opened.id, options)
        light = with_token_merging(plain, [sources.pixels(row.key) for row in sources.known(MEASURED_PHOTOS)])
        # --fast is a loss that the user chose, so there the check is only of the precision.
        reference = light if options.fast else plain
        attempts = [(reference, precision) for precision in plain.precisions]
        attempts[:0] = [] if light is reference else [(light, plain.precisions[0])]
        for number, (plan, precision) in enumerate(attempts, 1):
            try:
                with BUNDLES.staging(output) as folder:
                    _Export(opened, options, sources, inheritance, plan, reference, precision, folder).run()
                break
            except (_ParityError, NotFiniteError) as error:
                kind = precision if plan is reference else f"{precision} with merged patches"
                if number == len(attempts):
                    remedy = "" if precision == EXACT else f" Use --precision {EXACT}."
                    raise FoborError(f"the {kind} bundle fails its check: {error}.{remedy}") from None
                log.warning("%s fails its check (%s), so a closer one will be tried.", kind, error)
        return Bundle.open(output)


@dataclass(frozen=True)
class _Export:
    """One attempt, in one precision. `reference` plans the float32 model that it is checked against."""

    model: Model
    options: ExportOptions
    sources: Sources
    inheritance: Inheritance
    plan: Plan
    reference: Plan
    precision: str
    folder: Path

    def run(self) -> None:
        plan, options, trained = self.plan, self.options, self.model.manifest
        log.info("Exporting for a %s in %s.", plan.target, self.precision)
        known = [self.sources.pixels(row.key) for row in self.sources.known(RANGE_VIEWS)]
        graph = save_encoder(plan.encoder, plan.weights, self.precision, plan.target, known, self.folder)
        engines = self._open(graph)
        store = self.sources.store(graph.id, engines.map)
        heads = [self.sources.clipped(head, store, options) for head in plan.heads]
        if not PRECISIONS[self.precision].exact or plan is not self.reference:
            self._check_verdicts(heads[0], graph, engines)

        origin = digest(self.model.id, graph.id, heads[0].spec, options.react, options.react_level, options.bats)
        fitted = self._fit(heads, store, origin)
        head, calibration = fitted.fit.head, fitted.fit.calibration
        if plan.flatter and calibration.source == "cross-fitted" and not head.learns:
            fitted = replace(fitted, fit=replace(fitted.fit, calibration=replace(calibration, source="training")))
        fitted.review(REMEDY)

        pixels = self_test_pixels(graph.side)
        check_finite(features := joined(engines.map(pixels)))
        del engines, store
        compose(self.folder, graph.path, head, pixels, features)
        fitted.write_support(self.folder)
        manifest = Manifest(
            preprocessing=plan.preprocessing,
            backbone=trained.backbone,
            method=trained.method,
            score=head.spec.score,
            target=plan.target,
            precision=self.precision,
            views=plan.views,
            encoder=graph.encoder,
            probe_tolerance=self._check_graph(graph, fitted.fit, pixels, features),
            model=self.model.id,
            origin=origin,
            changes=self.inheritance.changes_kept(origin),
            keep_suspects=options.keep_suspects,
            **fitted.manifest_fields,
        )
        BUNDLES.seal(self.folder, manifest)
        if options.trt:
            plan.weights.clear()  # TensorRT holds several copies of the weights while it builds
            gc.collect()
            BUNDLES.seal(self.folder, replace(manifest, engine_built_for=self._build_engine()))
        for line in fitted.summary():
            log.info("%s", line)

    def _open(self, graph: Graph) -> EnginePool:
        """On a GPU, PyTorch runs the encoder at once, where TensorRT would first build for minutes."""
        on_gpu = self.plan.target == "gpu" and bool(gpus()) and torch.cuda.is_available() and graph.head is None
        device, engine = ("cuda", "pytorch") if on_gpu else ("cpu", "auto")
        engines = open_engines(graph, device, engine, EngineOptions(throughput=True))
        check(
            on_gpu or engines[0].name != "pytorch", "no ONNX engine runs the exported graph. Choose another backbone."
        )
        return EnginePool(engines)

    def _check_verdicts(self, head: Head, graph: Graph, engines: EnginePool) -> None:
        trial, reference = Trial.of(self.sources, head), Encoder(self.reference.encoder, self.reference.weights)
        exact = trial.sources.store(digest(self.model.weights_id, reference.spec), partial(run_encoder, reference))
        parity = trial.compare(head, trial.sources.store(graph.id, engines.map), exact)
        if not parity.holds:
            raise _ParityError(str(parity))
        log.info("Against the float32 model: %s.", parity)

    def _fit(self, heads: list[Head], store: FeatureStore, origin: str) -> Refit:
        """Of several heads, the first, unless another beats it on the examples of unknowns by more than chance."""
        refits = []
        for head in heads:
            support = with_light(self.sources.support(head, store, self.plan.fold_texts), self.sources.pixels)
            classes, support, head, goal = self.inheritance.carried(origin, self.model.manifest.classes, support, head)
            refits.append(refit(support, head, classes, goal, keep_outliers=self.options.keep_suspects))
        fits = [each.fit for each in refits]
        if len(fits) == 1 or fits[0].examples.sum() < FEWEST_TO_CHOOSE_BY:
            return refits[0]
        areas = [auroc(each.scores.values[each.known], each.scores.values[each.examples]) for each in fits]
        error = np.sqrt(areas[0] * (1 - areas[0]) / min(fits[0].examples.sum(), fits[0].known.sum()))
        best = int(np.argmax(areas)) if max(areas) > areas[0] + error else 0
        table = ", ".join(f"{each.head.spec.score} {100 * area:.1f}" for each, area in zip(fits, areas, strict=True))
        log.info("AUROC on the unknown examples: %s. Using %s.", table, fits[best].head.spec.score)
        return refits[best]

    def _check_graph(self, encoder: Graph, fitted: Fit, pixels: np.ndarray, features: Outputs) -> float:
        """Run the self-test through the composed graph and through PyTorch. Returns its tolerance."""
        precision, calibration, expected = PRECISIONS[self.precision], fitted.calibration, fitted.head(features)
        exact = fitted.head(joined(run_encoder(Encoder(self.plan.encoder, self.plan.weights), pixels)))
        drift = float(np.abs(expected["score"] - exact["score"]).max())
        # Where very few photos are held out, the self-test's own spread is the better measure.
        own = float(exact["score"].std()) if calibration.photos < 10 else 0.0
        spread = max(float(np.std(calibration.scores)), own, 1e-4 * abs(calibration.threshold), 1e-12)
        if precision.exact and not drift <= EXACT_DRIFT * spread:
            raise _ParityError(f"its scores lie {drift / spread:.1%} of their spread from PyTorch's")
        tolerance = precision.self_test_slack * spread + 2 * drift
        head = msgspec.to_builtins(fitted.head.spec)
        served = replace(encoder, path=self.folder / files.GRAPH, outputs=files.SERVED, head=head)
        if fault := disagreement(self._open(served).run(list(pixels)), expected, tolerance):
            raise _ParityError(fault)
        return tolerance

    def _build_engine(self) -> str:
        gpu, capability = next(iter(gpus()), None), self.options.compute_capability
        trt = tensorrt.import_tensorrt(gpu, capability)
        capability = capability or (gpu.capability if gpu else None)
        log.info("Building an engine for %s.", built_for := tensorrt.built_for(trt, gpu, capability))
        tensorrt.build(trt, Graph.encoder_of(Bundle.open(self.folder)), self.folder / files.TRT_ENGINE, gpu, capability)
        return built_for
