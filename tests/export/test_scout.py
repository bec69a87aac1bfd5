"""Bundles with a scout, made from tiny seeded encoders."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest
import timm
import torch
import torch.nn.functional as F
from skimage import data

import fobor
from bench.photos import class_photo
from bench.seeded import TINY_VIT, seeded_model
from fobor.analysis.reference import right_outputs
from fobor.bundle.bundle import EXPLAINED, GRAPH, INPUT, SERVED
from fobor.errors import FoborError
from fobor.export.options import ExportOptions
from fobor.export.plan import make_plan
from fobor.head.forward import LEAVES, forward_early
from fobor.head.ops import NUMPY
from fobor.head.tensors import EarlyExit
from fobor.network.encoder import Encoder
from fobor.runtime.engines import ENGINES, open_engines, why_unavailable
from fobor.runtime.engines.base import EngineOptions, Graph
from fobor.runtime.engines.onnxruntime import WEIGHTS_FOLDER, import_onnxruntime, with_half_products
from fobor.toolkit.model import Model
from fobor.toolkit.options import SCOUT_SIZE, SMALL, TrainOptions

TINY_SCOUT = {"grid": 3, "patch": 8, "width": 32, "heads": 2, "hidden": 64, "depth": 2}
CLASSES = 5


@pytest.fixture(scope="module")
def scouted(tmp_path_factory):
    return seeded_model(tmp_path_factory.mktemp("scout") / "model", TINY_VIT, CLASSES, shots=10, scout=TINY_SCOUT)


@pytest.fixture(scope="module")
def export(scouted):
    @cache
    def make(precision="fp32", tta=False):
        output = scouted.with_name(f"{precision}-{tta}")
        return fobor.export_bundle(scouted, output, precision=precision, tta=tta, target="cpu")

    return make


def photos_of(bundle, count=40):
    """Photos of each class and of three other kinds, and a mask of those that leave early."""
    photos = [bundle.manifest.preprocessing.load(class_photo(n % 8, 50 + n, 42, 32)) for n in range(count)]
    features = open_engines(Graph.encoder_of(bundle), "cpu", "onnxruntime", EngineOptions())[0].run(photos)
    return np.stack(photos), features, forward_early(NUMPY, bundle.head(), features)[LEAVES] == 1


@pytest.mark.parametrize("tta", [False, True])
@pytest.mark.parametrize("engine", [name for name, row in ENGINES.items() if not why_unavailable(row, "cpu")])
def test_skipping_changes_no_output_whoever_shares_the_batch(export, engine, tta):
    photos, features, leaves = photos_of(bundle := export(tta=tta))
    assert 0 < leaves.sum() < len(leaves)
    expected = bundle.head()(features)
    opened = open_engines(Graph.of(bundle, (*SERVED, "terms")), "cpu", engine, EngineOptions(40))[0]
    for rows in (np.arange(40), np.flatnonzero(leaves), np.flatnonzero(~leaves), [leaves.argmax()], [leaves.argmin()]):
        for name, values in opened.run(list(photos[rows])).items():
            np.testing.assert_allclose(values, expected[name][rows], atol=2e-3)


def test_the_large_encoder_sees_only_the_photos_that_stay(export, tmp_path):
    photos, _, leaves = photos_of(bundle := export("int8"))
    options = import_onnxruntime().SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")

    def batch_sizes(pixels):
        """Of all that has the large encoder's 17 tokens."""
        session = import_onnxruntime().InferenceSession(bundle.path(GRAPH), options)
        session.run(None, {INPUT: pixels})
        with open(session.end_profiling()) as file:
            shapes = [each for event in json.load(file) for each in event["args"].get("output_type_shape", ())]
        return {shape[0] for each in shapes for shape in each.values() if shape[1:] == [17, 32]}

    assert batch_sizes(photos) == {(~leaves).sum()}
    assert batch_sizes(photos[leaves]) == set()


def test_the_graph_runs_no_scout_for_a_head_that_has_no_use_for_one(export, tmp_path):
    folder = shutil.copytree(export().folder, tmp_path / "bundle")
    bundle = fobor.teach(folder, forget=[f"class {label}" for label in range(1, CLASSES)], force=True).bundle
    weights = onnx.load(bundle.path(GRAPH), load_external_data=False).graph.initializer
    assert not [tensor.name for tensor in weights if "scout" in tensor.name]
    with fobor.Detector.load(folder) as detector:
        assert detector.predict(class_photo(0, 3, 42, 32))[0].verdict == "known"


def test_a_photo_that_leaves_is_known_and_has_only_the_scouts_terms(export):
    photos, features, leaves = photos_of(bundle := export())
    head, labels = bundle.head(), np.arange(40) % 8
    outputs = open_engines(Graph.of(bundle, SERVED + EXPLAINED), "cpu", "auto", EngineOptions())[0].run(list(photos))
    assert (outputs["probabilities"].argmax(1) == labels)[leaves].all()
    assert (outputs["score"][leaves] > bundle.manifest.calibration.threshold).all()
    assert not outputs["terms"][leaves][:, ~np.isin(head.spec.terms, head.scout_terms)].any()
    assert not outputs["patch_map"][leaves].any()
    whole = replace(head, exit=EarlyExit())(features)
    for name in ("score", "patch_map"):
        np.testing.assert_allclose(outputs[name][~leaves], whole[name][~leaves], atol=2e-3)
    for row, is_said in ((leaves.argmax(), True), (leaves.argmin(), False)):
        assert ("scout is sure" in str(fobor.explain(bundle.folder, photos[row]))) == is_said


def test_check_allows_either_score_only_near_the_bars(export):
    photos, features, _ = photos_of(bundle := export("int8"))
    scores = bundle.head()(features)["score"]
    lower, higher = (each["score"] for each in right_outputs(bundle, list(photos)))
    assert 0 < (lower != higher).sum() < len(photos)
    assert np.minimum(abs(scores - lower), abs(scores - higher)).max() < bundle.manifest.probe_tolerance
    assert {each.outcome for each in fobor.info(bundle.folder, check=True)["checks"]} <= {"passed", "skipped"}


def test_products_in_half_precision_reach_the_large_encoder(export):
    photos, features, leaves = photos_of(bundle := export("int8"))
    converted, options = with_half_products(bundle.path(GRAPH)), import_onnxruntime().SessionOptions()
    branches = onnx.load_from_string(converted).graph.node[-1].attribute
    assert any(node.output[0].endswith(".half") for branch in branches for node in branch.g.node)
    options.add_session_config_entry(WEIGHTS_FOLDER, str(bundle.path(GRAPH).parent))
    (scores,) = import_onnxruntime().InferenceSession(converted, options).run(["score"], {INPUT: photos})
    errors = abs(scores - bundle.head()(features)["score"])[~leaves]
    assert np.median(errors) < bundle.manifest.probe_tolerance


def test_a_taught_class_leaves_early_too_and_a_taught_unknown_never(export, tmp_path):
    folder = shutil.copytree(export().folder, tmp_path / "bundle")
    for name, label in (("new", 5), ("unknown", 6)):
        (tmp_path / "lesson" / name).mkdir(parents=True)
        for number in range(10):
            class_photo(label, number, 42, 32).save(tmp_path / "lesson" / name / f"{number}.png")
    bundle = fobor.teach(folder, tmp_path / "lesson").bundle
    photos, _, leaves = photos_of(bundle, 80)
    assert leaves[5::8].any()
    assert not leaves[6::8].any()
    with fobor.Detector.load(folder) as detector:
        assert {result.label for result in detector.predict(list(photos[5::8]))} == {"new"}
        assert {result.verdict for result in detector.predict(list(photos[6::8]))} == {"unknown"}


@pytest.mark.parametrize("options", [{"no_scout": True}, {"target": "gpu"}, {"inspect": True}, {"score": "mcm"}])
def test_a_bundle_that_would_not_gain_has_no_scout(scouted, options):
    plan = make_plan(Model.open(scouted), ExportOptions(**{"target": "cpu", **options}), "inspect" in options)
    assert plan.encoder.scout is None
    assert not any(
        name.startswith("scout") for name in (*plan.weights, *plan.encoder.outputs, *plan.heads[0].spec.terms)
    )


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({}, True), ({"scout": False}, False), ({"small": True}, False), ({"recipe": "paper"}, False)],
)
def test_only_the_default_backbone_gets_a_scout_unasked(options, wanted):
    assert TrainOptions(**options).wants_scout == wanted


@pytest.mark.weights
def test_the_stored_scout_is_dinov2_on_a_reduced_photo(tiny_clip, task, tmp_path, cli):
    options = "--backbone", tiny_clip, "--method", "zero-shot", "--scout"
    assert cli("train", task / "train", "-o", tmp_path / "model", *options).exit_code == 0
    plan = make_plan(Model.open(tmp_path / "model"), ExportOptions(target="cpu"))
    pixels = torch.tensor(plan.preprocessing.load(data.chelsea()))[None]
    ours = Encoder(plan.encoder, plan.weights)(pixels)["scout_pooled"][:, 0]
    published = timm.create_model(SMALL.removeprefix("timm/"), pretrained=True, img_size=SCOUT_SIZE).eval()
    reduced = F.interpolate(pixels.permute(0, 3, 1, 2) / 255, SCOUT_SIZE, mode="bicubic", antialias=True)
    mean, std = (torch.tensor(published.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    assert F.cosine_similarity(ours, published((reduced - mean) / std)).item() > 0.9999


def test_leaving_out_a_scout_that_is_not_there_is_an_error(model, scouted, tmp_path):
    for folder, options in ((model, {}), (scouted, {"target": "gpu"}), (scouted, {"score": "mcm"})):
        with pytest.raises(FoborError, match="has no scout"):
            fobor.export_bundle(folder, tmp_path / "bundle", no_scout=True, **options)
