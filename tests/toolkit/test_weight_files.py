"""A --weights file is used as it was trained, or refused."""

import json
from argparse import Namespace
from pathlib import Path

import open_clip
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from fobor import FoborError
from fobor.network.backbones.classifier import Classifier
from fobor.toolkit.pretrained_clip import load_clip
from fobor.toolkit.pretrained_timm import load_classifier, load_encoder


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


WRAPPINGS = {
    "plain": lambda state: state,
    "compiled": lambda state: under("module._orig_mod.", state),
    "tutorial": lambda state: {"epoch": 3, "model_state_dict": state, "optimizer_state_dict": {"state": {}}},
    "lightning": lambda state: {
        "state_dict": under("net._orig_mod.", state) | {"criterion.weight": torch.ones(3)},
        "hyper_parameters": {"root": Path("data")},
    },
    "teacher": lambda state: under("model.", state) | {f"teacher.{key}": 0 * value for key, value in state.items()},
}


@pytest.fixture(scope="module")
def clip(tiny_clip):
    """Other weights than those in the backbone's folder."""
    state = load_file(Path(tiny_clip.removeprefix("local-dir:")) / "open_clip_model.safetensors")
    return state | {"logit_scale": torch.tensor(1.0)}


@pytest.fixture(scope="module")
def named(tiny_clip, tmp_path_factory):
    """An architecture that open_clip lists with both activations, as it does ViT-B-16."""
    config, folder = open_clip.get_model_config(tiny_clip), tmp_path_factory.mktemp("configs")
    for name, quick in (("Tiny", False), ("Tiny-quickgelu", True)):
        (folder / f"{name}.json").write_text(json.dumps(config | {"quick_gelu": quick}))
    open_clip.add_model_config(folder)
    return config


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_file_takes_the_place_of_a_folders_own_weights(tiny_clip, clip, wrapping, tmp_path):
    torch.save(WRAPPINGS[wrapping](clip), tmp_path / "own.ckpt")
    loaded = load_clip(tiny_clip, str(tmp_path / "own.ckpt"))
    assert (loaded.logit_scale, loaded.name[-9:]) == (pytest.approx(torch.e), "/own.ckpt")


def test_weights_that_can_not_be_used_are_refused(tiny_clip, clip, tmp_path):
    for backbone in (tiny_clip, "hf-hub:someone/model"):
        with pytest.raises(FoborError, match="is not a file"):
            load_clip(backbone, "absent.pt")
    with pytest.raises(FoborError, match="need QuickGELU"):
        load_clip("ViT-B-16-gelu", "openai")
    contents = {
        "several models": under("left.", clip) | under("right.", clip),
        "whole pickled model": torch.nn.Linear(1, 1),
        "Unexpected key": clip | {"visual.adapter.weight": torch.ones(1)},
    }
    for message, content in contents.items():
        torch.save(content, tmp_path / "own.pt")
        with pytest.raises(FoborError, match=message):
            load_clip(tiny_clip, str(tmp_path / "own.pt"))


def test_a_files_activation_is_recognised_or_asked_for(named, clip, tmp_path):
    def load(backbone, state):
        save_file(state, tmp_path / "own.safetensors")
        return load_clip(backbone, str(tmp_path / "own.safetensors"))

    with pytest.raises(FoborError, match=r"Tiny-quickgelu for .* Tiny-gelu for"):
        load("Tiny", clip)
    as_openais = {key: tensor.half().float() if tensor.ndim > 1 else tensor for key, tensor in clip.items()}
    cases = [("Tiny-gelu", clip), ("Tiny-quickgelu", clip), ("Tiny", as_openais)]
    assert [load(*case).spec.options["quick_gelu"] for case in cases] == [False, True, True]
    for quick in (False, True):
        described = {"model_cfg": named | {"quick_gelu": quick}, "preprocess_cfg": {"mean": [0.5] * 3}}
        (tmp_path / "open_clip_config.json").write_text(json.dumps(described))
        spec = load("Tiny", clip).spec
        assert (spec.options["quick_gelu"], spec.mean) == (quick, (0.5,) * 3)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_wrapped_classifier_loads(wrapping, tmp_path):
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save(WRAPPINGS[wrapping](state), tmp_path / "own.ckpt")
    loaded = load_classifier("timm/test_resnet", str(tmp_path / "own.ckpt"))
    assert torch.equal(loaded.weights["projection.weight"], state["fc.weight"])


@pytest.mark.parametrize("kept_in", ["args", "config.json"])
@pytest.mark.parametrize(("name", "built_with"), [("test_resnet", {}), ("test_vit", {"img_size": 64})])
def test_a_classifier_keeps_its_own_preprocessing(name, built_with, kept_in, tmp_path):
    model = timm.create_model(name, num_classes=2, global_pool="max", **built_with).eval()
    own = {"mean": [0.25], "std": [0.1, 0.2, 0.3], "crop_pct": 0.8, "interpolation": "bilinear"}
    content = {"state_dict": model.state_dict()}
    if kept_in == "args":
        content |= {"args": Namespace(model=name, img_size=64, input_size=None, gp="max", **own)}
        content |= {"class_to_idx": {"nut": 1, "bolt": 0}}
    else:
        described = {"architecture": name, "global_pool": "max", "label_names": ["bolt", "nut"]}
        (tmp_path / kept_in).write_text(json.dumps(described | {"pretrained_cfg": own | {"input_size": [3, 64, 64]}}))
    torch.save(content, tmp_path / "own.pth.tar")
    loaded = load_classifier(f"timm/{name}", str(tmp_path / "own.pth.tar"))
    assert (loaded.spec.size, loaded.spec.mean, loaded.spec.std) == (64, (0.25,) * 3, (0.1, 0.2, 0.3))
    assert (loaded.preprocessing.resize, loaded.preprocessing.interpolation) == (80, "bilinear")
    assert loaded.labels == ("bolt", "nut")
    rebuilt, images = Classifier(**loaded.spec.options).eval(), torch.rand(1, 3, 64, 64)
    rebuilt.load_state_dict(loaded.weights)
    torch.testing.assert_close(rebuilt.projection(rebuilt(images, ["pooled"])["pooled"]), model(images))


def test_an_encoder_with_no_head_keeps_its_own_preprocessing(tmp_path):
    save_file(timm.create_model("test_resnet", num_classes=0).state_dict(), tmp_path / "model.safetensors")
    described = {"architecture": "test_resnet", "pretrained_cfg": {"mean": [0.25], "input_size": [3, 64, 64]}}
    (tmp_path / "config.json").write_text(json.dumps(described))
    spec = load_encoder("timm/test_resnet", str(tmp_path / "model.safetensors")).spec
    assert (spec.size, spec.mean) == (64, (0.25,) * 3)


@pytest.mark.parametrize(
    ("name", "is_guess"), [("mobilenetv3_large_100", True), ("mobilenetv3_large_100.ra_in1k", False)]
)
def test_a_guess_between_the_published_normalisations_is_said(name, is_guess, tmp_path, caplog):
    save_file(timm.create_model(name, num_classes=0).state_dict(), tmp_path / "model.safetensors")
    load_encoder(f"timm/{name}", str(tmp_path / "model.safetensors"))
    assert ("mobilenetv3_large_100.miil_in21k" in caplog.text) == is_guess
