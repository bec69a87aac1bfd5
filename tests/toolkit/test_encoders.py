"""timm models as feature encoders, with no text."""

import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import fobor
from fobor import FoborError
from fobor.network.backbones.features import TimmFeatures
from fobor.network.encoder import Encoder
from fobor.toolkit.pretrained_timm import load_encoder
from tests.helpers import photo


def saved(name, folder, classes):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=classes).eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    save_file(network.state_dict(), folder / "own.safetensors")
    network.reset_classifier(0)
    return network, str(folder / "own.safetensors")


@pytest.mark.parametrize(
    ("name", "classes", "family"), [("test_vit", 0, "plain-vit"), ("test_vit2", 5, "timm"), ("test_resnet", 5, "timm")]
)
def test_its_features_are_timms_own(name, classes, family, tmp_path):
    network, path = saved(name, tmp_path, classes)
    ours = load_encoder(f"timm/{name}", path)
    pixels = torch.tensor(np.stack([ours.preprocessing.load(photo(n)) for n in range(2)]))
    images = ((pixels / 255 - torch.tensor(ours.spec.mean)) / torch.tensor(ours.spec.std)).permute(0, 3, 1, 2)
    assert ours.spec.family == family
    torch.testing.assert_close(
        Encoder(ours.spec, ours.weights)(pixels)["pooled"][:, 0], network(images), atol=2e-3, rtol=0
    )


@pytest.fixture(scope="module")
def convolutional(task, tmp_path_factory):
    """A model, its bundle, and the options that it was trained with."""
    folder = tmp_path_factory.mktemp("convolutional")
    options = {"backbone": "timm/test_resnet", "weights": saved("test_resnet", folder, 0)[1]}
    model = fobor.train(task / "train", folder / "model", **options).folder
    return model, fobor.export_bundle(model, folder / "bundle", target="cpu").folder, options


def test_a_convolutional_one_detects_and_can_be_taught(convolutional, task, tmp_path):
    model, bundle, options = convolutional
    bundle = shutil.copytree(bundle, tmp_path / "bundle")
    assert fobor.evaluate(bundle, task / "known", task / "other").average.auroc > 85
    assert fobor.teach(bundle, {"gears": task / "other" / "10"}).new_classes == ("gears",)
    for refused in ({"score": "msp"}, {"score": "gl-mcm"}, {"react": 90}, {"fast": True}, {"inspect": True}):
        with pytest.raises(FoborError, match=r"Leave (it|them) out|text tower"):
            fobor.export_bundle(model, tmp_path / "refused", **refused)
    for refused in ({"method": "locoop"}, {"epochs": 2}, {"class_names": "names.txt"}, {"size": 96}, {"small": True}):
        with pytest.raises(FoborError, match=r"Leave it out|Pass it or"):
            fobor.train(task / "train", tmp_path / "refused", **options | refused)


@pytest.mark.parametrize("width", [None, 7], ids=["as many values", "another number"])
def test_a_bundle_keeps_its_scores_where_timm_now_gives_other_layers(convolutional, width, monkeypatch):
    """timm 1.0.26 had no `forward_intermediates` for DLA, DenseNet and others, so `layers` was their pooled feature."""

    def scores(**options):
        with fobor.Detector.load(convolutional[1], device="cpu", **options) as detector:
            return [result.score for result in detector.predict([photo(0), photo(9)])]

    def changed(self, images, wanted):
        features = forward(self, images, wanted)
        return features | {"layers": features["layers"].flip(-1)[..., :width]}

    stored, forward = scores(), TimmFeatures.forward
    np.testing.assert_allclose(scores(engine="pytorch"), stored, atol=0.05)
    monkeypatch.setattr(TimmFeatures, "forward", changed)
    with pytest.raises(FoborError, match="pytorch"):
        scores(engine="pytorch")
    assert scores() == stored


@pytest.mark.weights
def test_small_is_int8_and_under_30_megabytes(task, tmp_path, cli):
    assert cli("train", task / "train", "-o", tmp_path / "model", "--small").exit_code == 0
    bundle = fobor.export_bundle(tmp_path / "model", tmp_path / "bundle", target="cpu")
    assert (bundle.manifest.precision, bundle.size < 30e6) == ("int8", True)
    assert fobor.evaluate(bundle.folder, task / "known", task / "other").accuracy >= 90
