"""SigLIP 2, whole: both towers against open_clip's, then through the three commands."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fobor
from fobor import Detector
from fobor.network.encoder import Encoder
from fobor.toolkit import prompts as prompting
from fobor.toolkit.options import TrainOptions
from fobor.toolkit.pretrained_clip import load_clip
from fobor.toolkit.prompts import Prompts
from fobor.toolkit.settings import Settings
from tests.helpers import photo

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def siglip(tiny_siglip):
    return load_clip(tiny_siglip[0])


def test_the_image_tower_is_the_librarys_and_a_patch_is_pooled_alone(siglip, tiny_siglip):
    pixels, library = torch.tensor(np.stack([siglip.preprocessing.load(photo(n)) for n in range(3)])), tiny_siglip[1]
    images = ((pixels / 255 - torch.tensor(siglip.spec.mean)) / torch.tensor(siglip.spec.std)).permute(0, 3, 1, 2)
    ours, trunk = Encoder(siglip.spec, siglip.weights)(pixels), library.visual.trunk
    torch.testing.assert_close(ours["pooled"][:, 0], library.encode_image(images), atol=1e-4, rtol=0)
    alone = trunk.attn_pool(trunk.forward_features(images).flatten(0, 1)[:, None])
    torch.testing.assert_close(ours["patches"].flatten(0, 2), F.normalize(alone, dim=-1), atol=1e-4, rtol=0)


def test_prompts_are_the_librarys_and_tuning_starts_exactly_there(siglip, tiny_siglip, monkeypatch):
    monkeypatch.setattr(prompting, "fast_dtype", lambda _: None)
    prompts = Prompts(siglip, ["Red_apple juice!", "pear", "pear " * 30], Settings(initial_words="a photo of a"), CPU)
    rows = [[3, 4, 5, 6, 10, 11, 12, 1], [3, 4, 5, 6, 13, 1], [3, 4, 5, 6, *[13] * 11, 1]]
    expected = tiny_siglip[1].encode_text(torch.tensor([row + [0] * (16 - len(row)) for row in rows]), normalize=True)
    torch.testing.assert_close(prompts.frozen(), expected, atol=1e-5, rtol=0)
    start = prompts.initial_context(torch.Generator())
    tuned = prompts.tuned(context := start.clone().requires_grad_(), start)
    torch.testing.assert_close(tuned, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(prompts.tuned(start, start, [2, 0]), expected[[2, 0]], atol=1e-5, rtol=0)
    tuned[:, 0].sum().backward()
    assert context.grad.abs().sum(1).min() > 0


@pytest.mark.weights
def test_the_real_weights_name_what_they_see():
    from skimage import data

    real = load_clip("ViT-B-16-SigLIP2")
    pixels = np.stack([real.preprocessing.load(picture()) for picture in (data.chelsea, data.coffee, data.rocket)])
    text = Prompts(real, ["Cat", "cup of coffee", "rocket"], Settings(), CPU).frozen()
    features = Encoder(real.spec, real.weights)(torch.tensor(pixels))
    cosines = F.normalize(features["pooled"][:, 0], dim=-1) @ text.T
    assert cosines.diag().min() > 0.07 > (cosines - cosines.diag().diag()).max()


@pytest.mark.parametrize(
    ("training", "options"),
    [
        ({}, {"target": "cpu", "fast": True}),
        ({"method": "mambo"}, {"score": "r-mcm", "tta": True, "react": 90, "target": "gpu", "trt": True}),
    ],
    ids=["int8, merged and reduced", "a host, a paper's score, TTA, ReAct and TensorRT"],
)
def test_through_the_three_commands(tiny_siglip, task, tmp_path, training, options):
    if options.get("trt"):
        pytest.importorskip("tensorrt_rtx")
    model = fobor.train(task / "train", tmp_path / "model", backbone=tiny_siglip[0], **training)
    assert not torch.allclose(model.texts()["text"], model.texts()["frozen"], atol=1e-3)
    bundle = fobor.export_bundle(model.folder, tmp_path / "bundle", **options)
    assert bool(bundle.manifest.encoder["options"].get("merges")) == bool(options.get("fast"))
    scores = [
        [result.score for result in Detector.load(bundle.folder, engine=engine).predict(map(photo, range(5)))]
        for engine in ("onnxruntime", "pytorch")
    ]
    np.testing.assert_allclose(*scores, atol=bundle.manifest.probe_tolerance)
    assert len(set(scores[0])) == 5
    if options.get("fast"):  # random text names no class, so only a score that learns from photos can
        assert fobor.evaluate(bundle.folder, task / "known").accuracy >= 90


@pytest.mark.parametrize(
    ("options", "backbone"),
    [
        ({}, "ViT-B-16-SigLIP2"),
        ({"method": "sct"}, "ViT-B-16-SigLIP2"),
        ({"recipe": "paper"}, "ViT-B-16"),
        ({"prompts": "model.pth.tar-50"}, "ViT-B-16"),
        ({"weights": "openai"}, "ViT-B-16"),
    ],
)
def test_what_was_made_for_openais_clip_keeps_it(options, backbone):
    assert TrainOptions(**options).backbone == backbone
