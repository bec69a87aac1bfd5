"""One contract for every backbone family, at reduced size with seeded weights."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

from fobor import FoborError
from fobor.export import graph as graphs
from fobor.export.quantise import quantise
from fobor.network.backbones.classifier import final_layer
from fobor.network.encoder import Encoder, EncoderSpec
from fobor.runtime.engines import open_engines
from fobor.runtime.engines.base import EngineOptions, Graph
from fobor.runtime.engines.tensorrt import build
from fobor.toolkit.pretrained_clip import find_backbone, load_clip
from tests.conftest import TINY_VISION


def eva(name, **options):
    reduced = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2, **options}
    return {
        "image_size": 32,
        "timm_model_name": name,
        "timm_pool": "token",
        "timm_proj": None,
        "timm_model_kwargs": reduced,
    }


CLIPS = {
    "ViT": (TINY_VISION, {}),
    "ViT with QuickGELU": (TINY_VISION, {"quick_gelu": True}),
    "ResNet": ({"image_size": 64, "layers": [1, 2, 1, 1], "width": 8, "patch_size": None}, {}),
    # With more than 256 tokens, as the real one has.
    "EVA01": (eva("eva_giant_patch14_224", patch_size=2), {"custom_text": True}),
    "EVA02": (eva("eva02_base_patch16_clip_224"), {"custom_text": True}),
}
SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
# name -> side, options, and whether it has a second head
CLASSIFIERS = {
    "eva_giant_patch14_336": (32, SMALL, False),
    "swinv2_tiny_window8_256": (
        32,
        {"img_size": 32, "embed_dim": 16, "depths": (2, 1), "num_heads": (1, 2), "window_size": 4},
        False,
    ),
    "deit_tiny_distilled_patch16_224": (32, SMALL, True),
    "resnet10t": (32, {"channels": (8, 8, 16, 16)}, False),
    "volo_d1_224": (32, {"img_size": 32}, True),
    "hiera_tiny_224": (64, {"img_size": (64, 64), "embed_dim": 8, "stages": (1, 1, 1, 1)}, False),
}


def inputs(spec, count=3):
    pixels = torch.randint(
        0, 256, (count, spec.size, spec.size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    return pixels, ((pixels / 255 - torch.tensor(spec.mean)) / torch.tensor(spec.std)).permute(0, 3, 1, 2)


def assert_exports(encoder, folder):
    """ONNX equals PyTorch at several batch sizes, and TensorRT reads it."""
    spec, pixels = encoder.spec, inputs(encoder.spec, 7)[0]
    proto = graphs.convert(
        encoder, {"pixels": pixels[:2]}, spec.outputs, encoder.backbone, folder / "encoder.safetensors"
    )
    (folder / "graph.onnx").write_bytes(proto.SerializeToString())
    graph = Graph(folder / "graph.onnx", "", spec.outputs, spec.size, 1, "fp32", {})
    engine = open_engines(graph, "cpu", "onnxruntime", EngineOptions(8))[0]
    for count in (1, 3, 7):
        got = engine.run(list(pixels[:count].numpy()))
        for name, expected in encoder(pixels[:count]).items():
            np.testing.assert_allclose(got[name], expected, atol=2e-4, err_msg=name)
    if "tensorrt_rtx" in build.installed():
        build.build(build.import_tensorrt(None), graph, folder / "engine", None, "8.9", 4)
        assert (folder / "engine").stat().st_size


def assert_converts(encoder, weights):
    """Half precision and int8 give nearly the same pooled feature."""
    pixels = inputs(encoder.spec, 8)[0]
    for converted in (
        Encoder(replace(encoder.spec, half=True), weights),
        Encoder(*quantise(encoder, [pixels.numpy()], "cpu")),
    ):
        assert torch.cosine_similarity(converted(pixels)["pooled"], encoder(pixels)["pooled"], dim=-1).min() > 0.99


def library_patches(visual, images):
    """The library's own last block, with each patch alone in its sequence, then its final norm and projection."""
    if hasattr(visual, "attnpool"):
        last, finish = visual.attnpool, None
    elif hasattr(visual, "trunk"):
        last, finish = visual.trunk.blocks[-1], lambda x: visual.trunk.head(visual.trunk.norm(x))
    else:
        last, finish = visual.transformer.resblocks[-1], lambda x: visual.ln_post(x) @ visual.proj
    seen = []
    with last.register_forward_pre_hook(lambda _block, arguments: seen.append(arguments[0])):
        visual(images)
    if finish is None:
        return last.c_proj(last.v_proj(seen[0].flatten(2).mT))
    patches = seen[0][:, 1:]
    return finish(last(patches.reshape(-1, 1, patches.shape[-1]))).reshape(*patches.shape[:2], -1)


@pytest.mark.parametrize("family", CLIPS)
def test_clip(family, make_clip, tmp_path):
    name, library = make_clip(CLIPS[family][0], **CLIPS[family][1])
    clip = load_clip(name)
    encoder, (pixels, images) = Encoder(clip.spec, clip.weights), inputs(clip.spec)
    features = Encoder(replace(clip.spec, outputs=("pooled", "patches", "relevance")), clip.weights)(pixels)
    for pooled in (
        features["pooled"],
        Encoder(replace(clip.spec, outputs=("pooled",)), clip.weights)(pixels)["pooled"],
    ):
        torch.testing.assert_close(
            encoder.backbone.projection(pooled[:, 0]), library.encode_image(images), atol=1e-4, rtol=0
        )
    torch.testing.assert_close(
        features["patches"][:, 0], F.normalize(library_patches(library.visual, images), dim=-1), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(features["relevance"].sum(-1), torch.ones(3, 1))
    assert_exports(encoder, tmp_path)
    assert_converts(encoder, clip.weights)


@pytest.mark.parametrize("family", CLIPS)
def test_a_file_in_half_precision_gives_the_same_model_in_float32(family, make_clip, tmp_path):
    name, library = make_clip(CLIPS[family][0], **CLIPS[family][1])
    torch.save(library.half().state_dict(), tmp_path / "own.pt")
    by_folder, by_file = load_clip(name), load_clip(name, str(tmp_path / "own.pt"))
    assert by_file.spec == by_folder.spec
    torch.testing.assert_close(by_file.weights, by_folder.weights, atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(by_file.text.state_dict(), by_folder.text.state_dict(), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifier(name, tmp_path):
    size, options, second_head = CLASSIFIERS[name]
    torch.manual_seed(0)
    library = timm.create_model(name, num_classes=5, **options).eval().requires_grad_(False)
    for parameter in library.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    weights = {**{f"model.{key}": value for key, value in library.state_dict().items()}, **final_layer(library)}
    arguments = {"name": name, "width": weights["projection.weight"].shape[1], "out": 5, "options": options}
    spec = EncoderSpec("classifier", arguments, size, (0.5,) * 3, (0.25,) * 3, ("pooled", "offset")[: 1 + second_head])
    encoder, (pixels, images) = Encoder(spec, weights), inputs(spec)
    features = encoder(pixels)
    logits = encoder.backbone.projection(features["pooled"]) + features.get("offset", 0)
    torch.testing.assert_close(logits[:, 0], library(images), atol=1e-4, rtol=0)
    assert_exports(encoder, tmp_path)
    assert_converts(encoder, weights)


@pytest.mark.parametrize(
    "name", ["ViT-B-32", "ViT-B/16", "ViT-L-14", "ViT-L-14-336", "RN50", "EVA01-g-14", "EVA02-B-16", "EVA02-L-14"]
)
def test_the_documented_backbones_are_accepted(name):
    assert find_backbone(name)[0] == name.replace("/", "-")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ViT-B-16-SigLIP", "ViT-B-16-SigLIP is not supported"),
        ("convnext_base", "not supported"),
        ("ViT-B16", "Did you mean ViT-B-16"),
        ("ViT-B-16-SigLIP2-naflex", "not supported"),
    ],
)
def test_other_backbones_are_refused_by_name(name, message):
    with pytest.raises(FoborError, match=message):
        load_clip(name)
