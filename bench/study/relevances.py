"""The patch relevances that the FoBoR paper tried in place of attention, each at the last block's input tokens."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from bench.study.features import Features
from fobor.network.transformer import attend, unit
from fobor.system import cache
from fobor.system.files import digest
from fobor.system.progress import progress

PATH_STEPS = 8

# tokens [N, 1 + P, W] -> each photo's true-class logit [N]
Logit = Callable[[Tensor], Tensor]


def _slope(logit: Logit, tokens: Tensor) -> Tensor:
    tokens = tokens.detach().requires_grad_()
    return torch.autograd.grad(logit(tokens).sum(), tokens)[0]


def gradient(logit: Logit, tokens: Tensor, blank: Tensor) -> Tensor:
    return _slope(logit, tokens)[0, 1:].norm(dim=-1)


def integrated_gradients(logit: Logit, tokens: Tensor, blank: Tensor) -> Tensor:
    """From a grey photo's tokens. From zero every patch would get none, since the block's norm ignores scale."""
    way = (torch.arange(PATH_STEPS)[:, None, None] + 0.5) / PATH_STEPS
    return (_slope(logit, blank + way * (tokens - blank)).mean(0) * (tokens - blank))[0, 1:].sum(-1).abs()


def grad_cam(logit: Logit, tokens: Tensor, blank: Tensor) -> Tensor:
    return (tokens[0, 1:] @ _slope(logit, tokens)[0, 1:].mean(0)).relu()


RELEVANCES = {"gradient": gradient, "integrated gradients": integrated_gradients, "Grad-CAM": grad_cam}


def relevances(features: Features, photos: Sequence[str], texts: Tensor) -> dict[str, Tensor]:
    """Each kind as [N, P], for the photos' plain views and the text features [N, D] of their classes."""
    path = cache.section("study") / f"{digest(list(photos), texts.tolist())[:32]}.relevances"
    if not path.exists():
        preprocessing = features.clip.preprocessing
        blank = _last_input(features, np.full((preprocessing.side, preprocessing.side, 3), 128, np.uint8))
        rows = []
        for photo, text in zip(progress(photos, "Differentiating", "photos"), texts, strict=True):
            tokens = _last_input(features, preprocessing.load(photo))
            rows.append([find(partial(_logit, features, text), tokens, blank) for find in RELEVANCES.values()])
        save_file(dict(zip(RELEVANCES, map(torch.stack, zip(*rows, strict=True)), strict=True)), path)
    return load_file(path)


def _last_input(features: Features, pixels: np.ndarray) -> Tensor:
    seen = []
    with features.encoder.encoder.backbone.blocks[-1].norm1.register_forward_pre_hook(
        lambda _, inputs: seen.extend(inputs)
    ):
        features.encoder.encoder(torch.tensor(pixels)[None])
    return seen[0]


def _logit(features: Features, text: Tensor, tokens: Tensor) -> Tensor:
    vit = features.encoder.encoder.backbone
    queries, keys, values = vit.blocks[-1].project(tokens)
    pooled = vit.norm_out(vit.blocks[-1].finish(tokens[:, :1], attend(queries[:, :1], keys, values, vit.heads)))[:, 0]
    return features.clip.logit_scale * unit(vit.projection(pooled)) @ text
