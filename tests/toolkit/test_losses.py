"""The loss terms against the FoBoR authors' program, and each method's sum of them."""

import numpy as np
import pytest
import torch

from fobor.head.terms.r_mcm import local_share
from fobor.network.head import TORCH
from fobor.toolkit import losses
from fobor.toolkit.methods import METHODS
from fobor.toolkit.recipes import settings_for
from tests.helpers import shared

INPUTS = {"logits", "patch_logits", "background_logits", "text_similarity", "attention", "labels"}
NO_FOBOR = {"abs": False, "cfr": False}


@pytest.fixture(scope="module")
def golden():
    return {name: torch.from_numpy(array) for name, array in np.load(shared("golden", "losses.npz")).items()}


@pytest.fixture
def batch(golden):
    g = golden
    similarity, frozen = g["text_similarity"][g["labels"]], g["logits"].flip(1)
    return losses.LossInputs(
        g["labels"], g["logits"], g["patch_logits"], g["attention"], similarity, g["background_logits"], frozen
    )


def test_every_golden_array_is_matched(golden, batch):
    ranked, mambo = losses.ranked_background(batch, 2), losses.mambo_background(batch)
    sure, adaptive = batch.confidence, losses.abs_weights(batch, 5)
    got = {
        "locoop_entropy": losses.background_entropy(batch, ranked),
        "sct_entropy": losses.background_entropy(batch, ranked, sure),
        "mambo_entropy": losses.background_entropy(batch, mambo, sure),
        "abs": -losses.background_entropy(batch, ranked, adaptive),
        "abs_sct": -losses.background_entropy(batch, ranked, adaptive * sure),
        "abs_mambo": -losses.background_entropy(batch, mambo, adaptive * sure),
        "cfr_1_1": losses.cfr(batch, 0.17, 1, 1),
        "cfr_2_3": losses.cfr(batch, 0.17, 2, 3),
        "r_mcm_local": local_share(
            TORCH, golden["patch_logits"][:, None] / 100, golden["background_logits"][:, None] / 100, 10
        )[:, 0],
    }
    assert set(got) == set(golden) - INPUTS
    for name, value in got.items():
        np.testing.assert_allclose(value, golden[name], atol=1e-4, err_msg=name)


def test_each_method_sums_its_published_terms(golden, batch):
    g, rows = golden, torch.arange(6)
    true = g["logits"].softmax(-1)[rows, g["labels"]]
    plain, calibrated, cfr = -true.log().mean(), (-(1 - true) * true.log()).mean(), 3 * g["cfr_2_3"]
    everything = torch.cat([g["logits"], *[batch.frozen_logits] * 3], 1)
    forced = -everything.log_softmax(-1)[rows, g["labels"]].mean()
    expected = {
        "coop": (plain, plain),
        "locoop": (plain - 0.25 * g["locoop_entropy"], plain + 0.2 * g["abs"] + cfr),
        "sct": (calibrated - 0.25 * g["sct_entropy"], calibrated + 0.2 * g["abs_sct"] + cfr),
        "mambo": (calibrated - 0.2 * g["mambo_entropy"], plain + 0.2 * g["abs_mambo"] + cfr),
        "fa": (forced, forced + 0.2 * g["abs"] + cfr),
    }
    for name, totals in expected.items():
        for changes, total in zip((NO_FOBOR, {}), totals, strict=True):
            settings = settings_for(METHODS[name], "paper", changes)
            assert float(METHODS[name].loss(batch, settings)) == pytest.approx(float(total), abs=1e-4), (name, changes)


@pytest.mark.parametrize("classes", [1, 2])
def test_few_classes_give_finite_losses_and_one_gives_no_contrast(classes):
    torch.manual_seed(0)
    patches = torch.randn(3, 4, classes)
    batch = losses.LossInputs(
        torch.zeros(3).long(), torch.randn(3, classes), patches, torch.full((3, 4), 0.25), torch.ones(3, classes)
    )
    loss = METHODS["locoop"].loss(batch, settings_for(METHODS["locoop"], "paper", {"n_patch": 9}))
    assert loss.isfinite()
    assert (loss == 0) == (classes == 1)
