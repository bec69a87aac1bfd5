import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

import fobor
from bench.photos import class_photo
from bench.seeded import TINY_VIT, seeded_model
from fobor.export import token_merging
from fobor.export.options import ExportOptions
from fobor.export.plan import make_plan
from fobor.inputs.photos.walk import Walk
from fobor.toolkit.model import Model
from fobor.toolkit.pretrained_clip import load_clip
from tests.helpers import shared


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeded_model(tmp_path_factory.mktemp("deep") / "model", TINY_VIT | {"grid": 8, "depth": 6}, 3, 8)


def reduced(model, **options):
    opened = Model.open(model)
    plan = make_plan(opened, ExportOptions(**options))
    known = np.stack([opened.pixels(shot, plan.preprocessing.margin) for shot in opened.manifest.shots[::2]])
    return token_merging.with_token_merging(plan, known).encoder


@pytest.mark.parametrize("options", [{"all_patches": True}, {"precision": "fp32"}, {"score": "gl-mcm"}], ids=str)
def test_the_whole_model_is_kept_where_it_is_asked_for(model, options):
    assert reduced(model, **options).options == Model.open(model).manifest.encoder.options


def test_merging_is_the_default_only_where_it_is_free(model, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "fobor")
    assert reduced(model, tta=True).options["merges"] == [(3, 42), (4, 26)]
    monkeypatch.setitem(token_merging.MERGING, "vit", token_merging.MERGING["vit"]._replace(free_change=1e-9))
    assert "merges" not in reduced(model).options
    assert "Keeping all patches" in caplog.text
    fast = reduced(model, fast=True)
    assert (fast.reduced, fast.options["merges"]) == (48, [(3, 24)])
    assert "--fast leaves 48% of the work, and moves features by" in caplog.text


def test_a_merging_bundle_maps_every_patch_and_scores_alike_in_any_batch(model, tmp_path):
    bundle = fobor.export_bundle(model, tmp_path / "bundle", target="cpu")
    assert (bundle.manifest.precision, len(bundle.manifest.encoder["options"]["merges"])) == ("int8", 2)
    explanation = fobor.explain(bundle.folder, class_photo(1, 99, 85, 64))
    assert (explanation.result.label, len(explanation.patch_map)) == ("class 1", 64)
    photos = [class_photo(number % 5, number, 85, 64) for number in range(100, 164)]
    alone, together = (
        [result.score for result in fobor.Detector.load(bundle.folder, engine="onnxruntime", **how).predict(photos)]
        for how in ({"batch_size": 1}, {"batch_size": 7, "throughput": True})
    )
    np.testing.assert_allclose(alone, together, atol=1e-4)


def test_merging_is_free_for_real_clip_on_real_photos(model):
    photos = list(Walk([shared("data", "tasks", "objects", "train")]))[::10]
    clip = load_clip("ViT-B-16", "openai")
    plan = replace(make_plan(Model.open(model), ExportOptions()), encoder=clip.spec, weights=clip.weights)
    with torch.no_grad():
        light = token_merging.with_token_merging(plan, np.stack([clip.preprocessing.load(photo) for photo in photos]))
    assert light.encoder.options["merges"] == [(6, 160), (7, 128), (9, 80)]


def test_fast_and_all_patches_are_refused_together():
    with pytest.raises(fobor.FoborError, match="Pass one"):
        ExportOptions(fast=True, all_patches=True)
