"""The encoder, text features and scores against the FoBoR authors' program, on OpenAI's weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from fobor.head.scores import SCORES
from fobor.head.spec import HeadSpec
from fobor.network.encoder import Encoder
from fobor.network.head import HeadModule
from fobor.network.transformer import unit
from fobor.toolkit.pretrained_clip import load_clip
from fobor.toolkit.prompts import Prompts
from fobor.toolkit.settings import Settings
from tests.helpers import photo, shared

pytestmark = pytest.mark.weights


@pytest.fixture(scope="module")
def clip():
    return load_clip("ViT-B-16", "openai")


def test_openai_weights_get_their_own_activation(clip):
    assert clip.name == "ViT-B-16-quickgelu/openai"


def test_features_and_scores_match(clip):
    golden = np.load(shared("golden", "encoder.npz"))
    paths = [shared("data", "tasks", name) for name in golden["files"]]
    # The golden arrays come from open_clip's preprocessing, from which fobor's differs by rounding.
    crop = transforms.Compose([transforms.Resize(224, Image.BICUBIC), transforms.CenterCrop(224)])
    pixels = np.stack([crop(Image.open(path).convert("RGB")) for path in paths])
    assert np.abs(pixels.astype(int) - [clip.preprocessing.load(path) for path in paths]).mean() < 0.2
    features = Encoder(replace(clip.spec, outputs=("pooled", "patches", "relevance")), clip.weights)(
        torch.from_numpy(pixels)
    )
    text = Prompts(clip, golden["classes"].tolist(), Settings(), torch.device("cpu")).frozen()
    projection = clip.weights["projection.weight"]
    got = {
        "global_features": unit(features["pooled"][:, 0] @ projection.T),
        "patch_features": features["patches"][:, 0, ::7],
        "attention": features["relevance"][:, 0],
        "text_features": text,
    }
    tensors = {"projection": projection, "bias": torch.zeros(512), "text": text, "generic": text[0]}
    for score in ("mcm", "gl-mcm"):
        got[score.replace("-", "_")] = HeadModule(HeadSpec(score, 10, SCORES[score].terms), tensors)(**features)[
            "score"
        ]
    for name, value in got.items():
        np.testing.assert_allclose(value, golden[name], atol=1e-6 if "mcm" in name else 1e-4, err_msg=name)


def test_half_precision_stays_finite_and_close_in_true_half_arithmetic(clip):
    """Every operator's result is rounded to 16 bits here, which ONNX Runtime's CPU provider would not do."""
    white = np.full((224, 224, 3), 255, np.uint8)
    pixels = torch.from_numpy(np.stack([clip.preprocessing.load(photo(0)), white]))
    encoder, types = Encoder(replace(clip.spec, half=True), clip.weights), set()
    for layer in encoder.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _layer, _inputs, output: types.add(output.dtype))
    half, full = encoder(pixels), Encoder(clip.spec, clip.weights)(pixels)
    assert types == {torch.float16}
    for name in full:
        assert half[name].isfinite().all()
        assert torch.cosine_similarity(half[name], full[name], dim=-1).mean() > 0.9995
