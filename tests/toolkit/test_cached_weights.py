"""A published model whose files are in the Hugging Face cache: a tiny one with SigLIP 2's tag and preprocessing."""

import http.server
import json
import shutil
import socket
import threading

import huggingface_hub
import numpy as np
import open_clip
import pytest

import fobor
from fobor.toolkit.names import name_features
from fobor.toolkit.pretrained import fetching
from fobor.toolkit.pretrained_clip import load_clip
from tests.helpers import write_classes

NAME = "Tiny-SigLIP2"


@pytest.fixture
def snapshot(tiny_siglip, tmp_path, monkeypatch):
    """The model's folder in the cache. Any request would go to a SOCKS proxy here, and none may."""
    repository = tmp_path / "hub" / "models--timm--ViT-B-16-SigLIP2"
    folder = shutil.copytree(tiny_siglip[0].removeprefix("local-dir:"), repository / "snapshots" / ("0" * 40))
    (folder / "open_clip_config.json").unlink()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    (tmp_path / f"{NAME}.json").write_text(json.dumps(open_clip.get_model_config(tiny_siglip[0])))
    open_clip.add_model_config(tmp_path / f"{NAME}.json")
    tags = {"webli": open_clip.get_pretrained_cfg("ViT-B-16-SigLIP2", "webli")}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, NAME, tags)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for variable in ("all_proxy", "https_proxy"):
            monkeypatch.setenv(variable, f"socks5://127.0.0.1:{proxy.getsockname()[1]}")
        yield folder
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_a_huge_timeout_for_the_hub_still_connects(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server, fetching("a model"):
        threading.Thread(target=server.handle_request, daemon=True).start()
        address, timeout = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
        assert huggingface_hub.get_session().head(address, timeout=timeout).status_code == 501


def test_a_name_gets_the_feature_that_training_gives_it(snapshot, tmp_path):
    data = write_classes(tmp_path / "data", ["001.Red_apple", "pear"], range(2))
    model = fobor.train(data, tmp_path / "model", backbone=NAME, method="zero-shot", device="cpu")
    features = name_features(model.manifest.backbone, model.manifest.classes)
    np.testing.assert_array_equal(features, model.texts()["frozen"].numpy(), strict=True)


@pytest.mark.parametrize("absent", ["open_clip_model.safetensors", "tokenizer.json"])
def test_names_are_not_read_if_that_would_take_a_download(snapshot, absent):
    (snapshot / absent).unlink()
    assert name_features(f"{NAME}/webli", ["pear"]) is None


@pytest.mark.parametrize("backbone", ["timm/resnet18", f"{NAME}/own.safetensors", NAME, "seeded vit", "Newer/webli"])
def test_names_are_not_read_with_other_weights_than_the_bundles(snapshot, backbone):
    assert name_features(backbone, ["pear"]) is None


@pytest.mark.parametrize("config", [None, {}, {"model_cfg": {"embed_dim": 32}, "preprocess_cfg": {"mean": [0.1] * 3}}])
def test_the_weights_as_a_file_get_their_own_preprocessing(snapshot, config, caplog):
    if config is not None:  # one that says nothing, and one that is about another model
        (snapshot / "open_clip_config.json").write_text(json.dumps(config))
    by_tag, by_file = load_clip(NAME), load_clip(NAME, str(snapshot / "open_clip_model.safetensors"))
    assert (by_file.spec.mean, by_file.spec.std, by_file.preprocessing.frame) == ((0.5,) * 3, (0.5,) * 3, "whole")
    assert (by_file.spec, by_file.preprocessing) == (by_tag.spec, by_tag.preprocessing)
    assert not caplog.text


@pytest.mark.parametrize("name", ["red &amp; apple", "red &amp;amp; apple", "\uff52\uff45\uff44 apple", "RED_apple!"])
def test_a_name_is_cleaned_as_open_clip_cleans_it(snapshot, name):
    assert load_clip(NAME).vocabulary.follow(name) == [10, 11]
