"""Each score and clipping against its formula, worked out here the long way, in each of the head's three forms."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

from fobor.calib.shaping import clip_levels
from fobor.head.forward import Head
from fobor.head.scores import SCORES, constants_of
from fobor.head.spec import HeadSpec
from fobor.head.terms import TERMS
from fobor.head.tracing import trace
from fobor.network.head import HeadModule
from fobor.runtime.engines.onnxruntime import import_onnxruntime

torch.manual_seed(0)
POOLED, PROJECTION = torch.rand(5, 4, 20), torch.randn(8, 20)
LAYERS = torch.randn(5, 4, 2, 6)
PATCHES, TEXT, FROZEN, NEGATIVES = (
    F.normalize(torch.randn(*shape, 8), dim=-1) for shape in ((5, 4, 9), (3,), (3,), (4, 6))
)
CLIP = {"text": TEXT, "frozen": FROZEN, "generic": FROZEN[0], "background": FROZEN[1], "negatives": NEGATIVES}
EMBEDDING = F.normalize(POOLED @ PROJECTION.T, dim=-1).mean(1)


def arrays(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def in_torch(spec, tensors, features):
    return HeadModule(spec, tensors)(**features)["score"]


def in_numpy(spec, tensors, features):
    return torch.tensor(Head.of(spec, arrays(tensors))(arrays(features))["score"])


def in_onnx(spec, tensors, features):
    """Traced on two photos and run on five."""
    graph = trace(Head.of(spec, arrays(tensors)), {name: x[:2] for name, x in arrays(features).items()})
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9)
    onnx.checker.check_model(model, full_check=True)
    session = import_onnxruntime().InferenceSession(model.SerializeToString())
    return torch.tensor(session.run(["score"], arrays(features))[0])


@pytest.fixture(params=[in_torch, in_numpy, in_onnx])
def score(request):
    def run(name, tensors=(), constants=(), **spec):
        terms = tuple(term for term in SCORES[name].terms if TERMS[term].space in (None, "global", "layers"))
        return request.param(
            HeadSpec(name, 3, terms, constants=constants_of(terms) | dict(constants), **spec),
            {"projection": PROJECTION, "bias": torch.zeros(8)}
            | {name: x.float() if x.is_floating_point() else x for name, x in dict(tensors).items()},
            {"pooled": POOLED, **({"patches": PATCHES, "layers": LAYERS} if "text" in tensors else {})},
        )

    return run


def test_gl_mcm_averages_cosines_and_each_views_own_best_patch(score):
    expected = (EMBEDDING @ TEXT.T / 2).softmax(-1).amax(-1) + (PATCHES @ TEXT.T / 2).softmax(-1).amax((2, 3)).mean(1)
    torch.testing.assert_close(score("gl-mcm", CLIP, temperature=2), expected)


def test_fa_shares_its_softmax_with_the_frozen_prompts(score):
    def largest(features):
        learned, frozen = (features @ TEXT.T).exp(), (features @ FROZEN.T).exp()
        return torch.cat([learned, frozen], -1).amax(-1) / (learned.sum(-1) + 3 * frozen.sum(-1))

    torch.testing.assert_close(score("gl-mcm", CLIP, force=3), largest(EMBEDDING) + largest(PATCHES).amax(2).mean(1))


def test_neglabel(score):
    shares = [(EMBEDDING @ torch.cat([TEXT, group]).T / 0.01).softmax(-1)[:, :3].sum(-1) for group in NEGATIVES]
    torch.testing.assert_close(score("neglabel", CLIP), torch.stack(shares).mean(0))


def test_a_classifier_averages_the_logits_of_clipped_views(score):
    levels = {name: torch.tensor(value) for name, value in clip_levels(POOLED[:, 0].numpy(), 90, None, None).items()}
    logits = (POOLED.clamp(max=float(np.percentile(POOLED[:, 0], 90))) @ PROJECTION.T).mean(1)
    torch.testing.assert_close(score("msp", levels, temperature=1.1), (logits / 1.1).softmax(-1).amax(-1))
    torch.testing.assert_close(score("energy", levels, temperature=2), 2 * (logits / 2).logsumexp(-1))
    torch.testing.assert_close(score("max-logit", levels), logits.amax(-1))


def test_bats_react_and_ash_combine(score):
    known = POOLED[:, 0].numpy()
    levels = {name: torch.tensor(value) for name, value in clip_levels(known, None, 0.95, 2).items()}
    clipped = POOLED.numpy().clip(known.mean(0) - 2 * known.std(0), np.minimum(known.mean(0) + 2 * known.std(0), 0.95))
    kept = np.zeros_like(clipped)
    np.put_along_axis(
        kept, top := np.argsort(-clipped, kind="stable")[..., :10], np.take_along_axis(clipped, top, -1), -1
    )
    shaped = torch.tensor(kept * np.exp(clipped.sum(-1, keepdims=True) / kept.sum(-1, keepdims=True)))
    torch.testing.assert_close(score("max-logit", levels, ash=10), (shaped @ PROJECTION.T).mean(1).amax(-1))


def test_the_default_score_follows_its_formula(score):
    """Three classes, of which the second has no text, in the long way: a loop over photos, terms and classes."""
    random, rows = np.random.default_rng(0), np.array([2, -1, 0])
    fitted = {"term_centres": random.normal(size=7), "term_weights": random.random((7, 3)), "sharpness": np.ones(1)}
    fitted["term_weights"][:3, 1] = 0
    for space, width in (("global", 20), ("layers", 12)):
        shapes = {"centre": [width], "gain": [width], "axes": [width, 4], "means": [3, width], "votes": [6, 3]}
        fitted |= {f"{space}_{name}": 0.3 * random.normal(size=shape) for name, shape in shapes.items()}
        fitted[f"{space}_anchors"] = F.normalize(torch.randn(6, width), dim=-1).numpy()
    given = {name: torch.tensor(array).float() for name, array in fitted.items()}

    def unit(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    def total(photo, label):
        text, frozen, embedding = TEXT[rows[label]], FROZEN[rows[label]], EMBEDDING[photo]
        shares = (PATCHES[photo] @ TEXT.T).softmax(-1)[..., rows[label]]
        terms = [embedding @ (frozen - FROZEN[0]), embedding @ (text - FROZEN[0]), 3 * shares.topk(4).values.mean()]
        for space, features in (("global", POOLED), ("layers", LAYERS)):
            z = (unit(features[photo].mean(0).numpy()).ravel() - fitted[f"{space}_centre"]) * fitted[f"{space}_gain"]
            z = (np.eye(len(z)) - fitted[f"{space}_axes"] @ fitted[f"{space}_axes"].T) @ z
            terms.append(np.exp(2 * (fitted[f"{space}_anchors"] @ unit(z) - 1)) @ fitted[f"{space}_votes"][:, label])
            terms.append(-np.log(np.sum((z - fitted[f"{space}_means"][label]) ** 2)))
        return (np.array(terms, float) - fitted["term_centres"]) @ fitted["term_weights"][:, label]

    expected = [max(total(photo, label) for label in range(3)) for photo in range(5)]
    # The constants are the spec's, and not today's.
    got = score("fused", CLIP | given | {"text_rows": torch.tensor(rows)}, {"kernel_sharpness": 2, "best_patches": 4})
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_r_mcm(score):
    weights = (PATCHES @ TEXT.T).exp()
    shares = weights / (weights.sum(-1, keepdim=True) + (PATCHES @ FROZEN[1])[..., None])
    expected = (EMBEDDING @ TEXT.T).softmax(-1).amax(-1) + shares.flatten(2).topk(10).values.mean((1, 2))
    torch.testing.assert_close(score("r-mcm", CLIP), expected)
