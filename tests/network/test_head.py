"""Each score, clipping and TTA against its formula, worked out here the long way."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import functional as TF

from fobor.calib.shaping import clip_levels
from fobor.network.head import Head
from fobor.network.scores.base import HeadSpec
from fobor.network.views import View, Views, draw_views

torch.manual_seed(0)
POOLED, PROJECTION = torch.rand(5, 4, 20), torch.randn(8, 20)
PATCHES, TEXT, FROZEN, NEGATIVES = (
    F.normalize(torch.randn(*shape, 8), dim=-1) for shape in ((5, 4, 9), (3,), (3,), (4, 6))
)
CLIP = {"text": TEXT, "frozen": FROZEN, "generic": FROZEN[0], "background": FROZEN[1], "negatives": NEGATIVES}
EMBEDDING = F.normalize(POOLED @ PROJECTION.T, dim=-1).mean(1)


def score(name, tensors=(), **spec):
    head = Head(HeadSpec(name, 3, (), **spec), {"projection": PROJECTION, "bias": torch.zeros(8), **dict(tensors)})
    return head(pooled=POOLED, **({"patches": PATCHES} if "text" in tensors else {}))["score"]


def test_gl_mcm_averages_cosines_and_each_views_own_best_patch():
    expected = (EMBEDDING @ TEXT.T / 2).softmax(-1).amax(-1) + (PATCHES @ TEXT.T / 2).softmax(-1).amax((2, 3)).mean(1)
    torch.testing.assert_close(score("gl-mcm", CLIP, temperature=2), expected)


def test_fa_shares_its_softmax_with_the_frozen_prompts():
    def largest(features):
        learned, frozen = (features @ TEXT.T).exp(), (features @ FROZEN.T).exp()
        return torch.cat([learned, frozen], -1).amax(-1) / (learned.sum(-1) + 3 * frozen.sum(-1))

    torch.testing.assert_close(score("gl-mcm", CLIP, force=3), largest(EMBEDDING) + largest(PATCHES).amax(2).mean(1))


def test_neglabel():
    shares = [(EMBEDDING @ torch.cat([TEXT, group]).T / 0.01).softmax(-1)[:, :3].sum(-1) for group in NEGATIVES]
    torch.testing.assert_close(score("neglabel", CLIP), torch.stack(shares).mean(0))


def test_a_classifier_averages_the_logits_of_clipped_views():
    levels = {name: torch.tensor(value) for name, value in clip_levels(POOLED[:, 0].numpy(), 90, None, None).items()}
    logits = (POOLED.clamp(max=float(np.percentile(POOLED[:, 0], 90))) @ PROJECTION.T).mean(1)
    torch.testing.assert_close(score("msp", levels, temperature=1.1), (logits / 1.1).softmax(-1).amax(-1))
    torch.testing.assert_close(score("energy", levels, temperature=2), 2 * (logits / 2).logsumexp(-1))
    torch.testing.assert_close(score("max-logit", levels), logits.amax(-1))


def test_bats_react_and_ash_combine():
    known = POOLED[:, 0].numpy()
    levels = {name: torch.tensor(value) for name, value in clip_levels(known, None, 0.95, 2).items()}
    clipped = POOLED.numpy().clip(known.mean(0) - 2 * known.std(0), np.minimum(known.mean(0) + 2 * known.std(0), 0.95))
    kept = np.zeros_like(clipped)
    np.put_along_axis(
        kept, top := np.argsort(-clipped, kind="stable")[..., :10], np.take_along_axis(clipped, top, -1), -1
    )
    shaped = torch.tensor(kept * np.exp(clipped.sum(-1, keepdims=True) / kept.sum(-1, keepdims=True)))
    torch.testing.assert_close(score("max-logit", levels, ash=10), (shaped @ PROJECTION.T).mean(1).amax(-1))


UNCHANGED = View(0, 1, 0, 0, False, 0, 0, 0, 0)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, lambda x: x),
        ({"flip": True}, TF.hflip),
        ({"degrees": 90}, lambda x: TF.rotate(x, 90)),
        ({"brightness": -0.2}, lambda x: TF.adjust_brightness(x, 0.8)),
        ({"contrast": 0.2}, lambda x: TF.adjust_contrast(x, 1.2)),
        ({"saturation": 0.1}, lambda x: TF.adjust_saturation(x, 1.1)),
    ],
)
def test_a_view_does_what_torchvision_does(change, expected):
    photos = torch.rand(2, 3, 20, 20)
    views = Views((replace(UNCHANGED, **change),), 16, 2)(255 * photos).unflatten(0, (2, 2)) / 255
    torch.testing.assert_close(views[:, 0], photos[..., 2:18, 2:18])
    torch.testing.assert_close(views[:, 1], expected(photos[..., 2:18, 2:18]), atol=2e-3, rtol=0)


def test_views_repeat_for_a_seed():
    assert draw_views(3) == draw_views(3) != draw_views(4)
