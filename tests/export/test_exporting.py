import logging
import os
import re
import shutil

import numpy as np
import onnx
import pytest
import timm
import torch
from safetensors.torch import save_file

import fobor
from fobor import Detector, FoborError
from fobor.export import parity
from fobor.runtime.bundle import Bundle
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
    assert re.search(r"Expect 9[56]\.\d% of new known photos to pass \(90% interval", caplog.text)
    assert "verdicts flip" in caplog.text


def test_a_bundle_is_standard_onnx_with_no_path_and_no_photo_and_can_be_moved(bundle, detector, tmp_path):
    onnx.checker.check_model(bundle / "graph.onnx", full_check=True)
    assert sorted(os.listdir(bundle)) == [
        "bundle.json",
        "encoder.safetensors",
        "graph.onnx",
        "head.safetensors",
        "probe.safetensors",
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
    served = np.array([result.score for result in evaluation.known])
    assert calibration.source == "val"
    assert all(np.abs(served - score).min() < 1e-3 for score in calibration.scores)
    assert len(calibration.class_thresholds) == 3
    assert "AUROC on the unknown examples: fused" in caplog.text
    assert f"False accepts: {round(evaluation.average.false_accepts * 0.18)} of 18" in caplog.text


def test_a_bundle_that_fails_its_check_is_not_left_and_auto_falls_back(model, own_bundle, monkeypatch, caplog):
    monkeypatch.setitem(parity.DRIFT_LIMITS, "int8", 1e-9)
    before = Bundle.open(own_bundle).files
    with pytest.raises(FoborError, match="the int8 bundle fails its check"):
        fobor.export_bundle(model, own_bundle, precision="int8", target="cpu")
    assert (Bundle.open(own_bundle).files, os.listdir(own_bundle.parent)) == (before, [own_bundle.name])
    assert fobor.export_bundle(model, own_bundle, target="cpu").manifest.precision == "fp32"
    assert "int8 fails its check" in caplog.text


def test_what_a_model_can_not_do_is_refused(model, make, tmp_path):
    for options, message in (({"score": "r-mcm"}, "--method mambo"), ({"ash": 90, "precision": "fp32"}, "signed")):
        with pytest.raises(FoborError, match=message):
            fobor.export_bundle(model, tmp_path / "refused", **options)
    with pytest.raises(FoborError, match="with one it is always 1"):
        make(write_classes(tmp_path / "one", ["only"]), score="mcm")


def test_calibrate_resets_only_the_threshold(own_bundle, task, cli):
    before = Bundle.open(own_bundle)
    assert "30 photos taken on site" in cli("calibrate", own_bundle, task / "known", "--accept", "0.7").stderr
    assert Bundle.open(own_bundle).graph_id == before.graph_id
    assert fobor.evaluate(own_bundle, task / "known", task / "other").accepted == pytest.approx(73, abs=5)
