import logging
import os
import re
import shutil
import tempfile

import numpy as np
import onnx
import pytest
import timm
import torch
from safetensors.torch import save_file

import fobor
from fobor import Detector, FoborError
from fobor.bundle.bundle import Bundle
from fobor.calib import fit
from fobor.export import quantise
from fobor.export.plan import model_tensors, unfitted_head
from fobor.head.ops import NUMPY
from fobor.head.spec import HeadSpec
from fobor.toolkit.model import Model
from tests.helpers import ROOT, photo, write_classes, write_photos

KNOWN = [photo(label, 200 + number) for label in range(3) for number in range(4)]
OTHER = [photo(label) for label in range(20, 32)]


@pytest.fixture
def make(tiny_clip, task, tmp_path, caplog):
    """Trains and exports, and gives a detector."""
    caplog.set_level(logging.INFO, "fobor")

    def run(data=task / "train", training=(), **options):
        fobor.train(data, tmp_path / "model", **{"backbone": tiny_clip, **dict(training)})
        return Detector.load(
            fobor.export_bundle(tmp_path / "model", tmp_path / "bundle", **{"target": "cpu", **options}).folder
        )

    return run


def scores(detector, photos):
    return np.array([result.score for result in detector.predict(photos)])


def test_the_default_is_int8_and_names_known_photos(make, caplog):
    detector = make()
    assert detector.describe()["precision"] == "int8"
    assert [result.label for result in detector.predict(KNOWN[::4])] == ["bolts", "nuts", "washers"]
    assert np.median(scores(detector, OTHER)) < detector.threshold < np.median(scores(detector, KNOWN))
    assert re.search(r"\d+ of 24 known photos would pass. Expect 95.0% of new .*\(90% interval", caplog.text)
    assert "for the worse and" in caplog.text


def test_a_bundle_is_standard_onnx_with_no_path_and_no_photo_and_can_be_moved(bundle, detector, tmp_path):
    onnx.checker.check_model(bundle / "graph.onnx", full_check=True)
    assert sorted(os.listdir(bundle)) == [
        "bundle.json",
        "encoder.onnx",
        "encoder.safetensors",
        "graph.onnx",
        "head.onnx",
        "head.safetensors",
        "probe.safetensors",
        "support.safetensors",
    ]
    for path in (*bundle.iterdir(), bundle.with_name("model") / "model.json"):
        assert not any(
            os.fsencode(root) in path.read_bytes()
            for root in (ROOT, bundle.parents[1], os.path.dirname(torch.__file__))
        )
    assert Detector.load(shutil.copytree(bundle, tmp_path / "moved é"), device="cpu").predict(
        KNOWN
    ) == detector.predict(KNOWN)


@pytest.mark.parametrize(
    ("training", "options"),
    [
        ({"method": "mambo"}, {"score": "r-mcm", "tta": True, "react": 90}),
        ({"method": "fa"}, {"score": "gl-mcm", "temperature": 0.5, "fast": True}),
        ({"method": "zero-shot", "settings": {"negative_labels": 200}}, {"score": "neglabel", "bats": 1}),
    ],
    ids=lambda value: value.get("method") or value.get("score"),
)
def test_other_methods_and_scores_pass_their_check_and_build_for_tensorrt(make, training, options):
    pytest.importorskip("tensorrt_rtx")
    detector = make(training=training, precision="fp32", target="gpu", trt=True, compute_capability="8.9", **options)
    assert detector.bundle.manifest.score == options["score"]
    assert len(set(scores(detector, KNOWN))) == len(KNOWN)


def test_a_users_own_classifier_with_its_own_names(make, task, tmp_path):
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=4, zero_init_last=False).eval()
    save_file(network.state_dict(), tmp_path / "own.safetensors")
    (tmp_path / "names.txt").write_text("a\nb\nc\nd\n")
    own = {"weights": tmp_path / "own.safetensors", "class_names": tmp_path / "names.txt"}
    detector = make(task / "other", {"method": "classifier", "backbone": "timm/test_resnet", **own}, score="energy")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        logits = network(torch.stack([transform(image) for image in KNOWN]))
    np.testing.assert_allclose(scores(detector, KNOWN), logits.logsumexp(1), atol=1e-4)
    assert [result.label for result in detector.predict(KNOWN)] == ["abcd"[index] for index in logits.argmax(1)]
    assert detector.describe()["precision"] == "fp32"


@pytest.mark.parametrize(
    ("sizes", "said"),
    [
        ([8], "too few to promise 95%"),
        ([1], "rough guess"),
        ([1, 1], "rough guess"),
        ([1, 3, 70], "Expect"),
        ([2] * 200, "Expect"),
    ],
    ids=["one class", "one photo", "one a class", "unbalanced", "200 classes"],
)
def test_every_shape_of_task(make, sizes, said, tmp_path, caplog):
    for label, size in enumerate(sizes):
        write_photos(tmp_path / "data" / f"{label:03}", 100 + label, range(size))
    detector = make(tmp_path / "data", {"epochs": 1}, precision="fp32")
    new = [photo(99 + len(sizes), number) for number in range(300, 310)]
    assert np.median(scores(detector, new)) > np.median(scores(detector, OTHER))
    assert said in caplog.text


def test_validation_photos_set_the_threshold_and_unknown_ones_are_reported(make, task, caplog):
    detector = make(
        training={"val": task / "known"}, precision="fp32", unknown=[task / "other"], accept=0.8, per_class=True
    )
    calibration, evaluation = (
        detector.bundle.manifest.calibration,
        fobor.evaluate(detector, task / "known", task / "other"),
    )
    # The tiny encoder takes a few photos for near copies of training ones, and export names those.
    served = [
        result.score for result in evaluation.known if os.path.relpath(result.path, task / "known") not in caplog.text
    ]
    assert calibration.source == "val"
    # The support set keeps features in half precision, which is good to 1 part in 2,000, and whitening magnifies that.
    np.testing.assert_allclose(np.sort(calibration.scores), np.sort(served), atol=0.005)
    assert len(calibration.class_thresholds) == 3
    assert f"{calibration.unknown_passed} of 18 unknown photos would pass" in caplog.text


def test_a_bundle_whose_verdicts_suffer_is_not_left_and_auto_falls_back(model, own_bundle, monkeypatch, caplog):
    rounded = quantise._rounded
    monkeypatch.setattr(
        quantise,
        "_rounded",
        lambda weight, *rest: rounded(weight, *rest) | {"bias": 1e9 * torch.arange(len(weight)).sin()},
    )
    before = Bundle.open(own_bundle).files
    with pytest.raises(FoborError, match=r"the int8 bundle fails its check: .* for the worse"):
        fobor.export_bundle(model, own_bundle, precision="int8", target="cpu")
    assert (Bundle.open(own_bundle).files, os.listdir(own_bundle.parent)) == (before, [own_bundle.name])
    assert fobor.export_bundle(model, own_bundle, target="cpu").manifest.precision == "fp32"
    assert "int8 fails its check" in caplog.text


def test_it_works_where_temporary_files_have_names_as_on_windows(model, task, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", tempfile.NamedTemporaryFile)
    bundle = fobor.export_bundle(model, tmp_path / "bundle", precision="fp32", target="cpu")
    assert fobor.serve_batch(bundle.folder, task / "known", tmp_path / "rows.csv").verdicts.total() == 30
    assert sorted(os.listdir(bundle.folder)) == sorted([*bundle.files, "bundle.json"])


def test_a_detector_that_can_not_tell_blank_frames_from_photos_is_not_written(model, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "SYNTHETIC_MARGIN", 100)
    with pytest.raises(FoborError, match="score as high as known photos do, so the bundle was not written"):
        fobor.export_bundle(model, tmp_path / "bundle", precision="fp32", target="cpu")
    assert not os.listdir(tmp_path)


def test_held_out_prompts_are_on_the_level_of_those_that_ship(bundle):
    support, model = Bundle.open(bundle).support(), Bundle.open(bundle).head().model
    embedding = NUMPY.unit(support.spaces["global"] @ model.projection.T)
    shipped, held_out = embedding @ (model.text - model.generic).T, support.measured["prompt"]
    assert not np.allclose(held_out, shipped, atol=1e-3)
    np.testing.assert_allclose(held_out.mean(0), shipped.mean(0), atol=2e-4)


def test_tuned_prompts_are_used_or_it_is_said_why_not(model, caplog):
    opened = Model.open(model)
    tensors, outputs = model_tensors(opened.weights(), opened.texts()), opened.manifest.encoder.outputs

    def terms(*absent):
        return unfitted_head(
            "fused", HeadSpec("", 3, ()), {k: v for k, v in tensors.items() if k not in absent}, outputs
        ).spec.terms

    assert "prompt" in terms()
    assert "prompt" in terms("context", "fold_text")  # as --prompts leaves a model
    assert not caplog.text
    assert "prompt" not in terms("fold_text")
    assert "tuned prompts are left out" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"score": "max-logit", "temperature": 2},
        {"score": "mcm", "keep_suspects": True},
        {"accept": 0.9, "max_false_accept": 0.1},
        {"per_class": True, "max_false_accept": 0.1},
    ],
    ids=str,
)
def test_an_option_with_no_effect_is_an_error(model, options, tmp_path):
    with pytest.raises(FoborError, match=r"Leave (it )?out|Pass one"):
        fobor.export_bundle(model, tmp_path / "bundle", **options)


def test_what_a_model_can_not_do_is_refused(model, make, tmp_path):
    for options, message in (({"score": "r-mcm"}, "--method mambo"), ({"ash": 90, "precision": "fp32"}, "signed")):
        with pytest.raises(FoborError, match=message):
            fobor.export_bundle(model, tmp_path / "refused", **options)
    with pytest.raises(FoborError, match="with one it is always 1"):
        make(write_classes(tmp_path / "one", ["only"]), score="mcm")
