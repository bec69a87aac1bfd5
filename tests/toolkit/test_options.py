"""An option of train that another leaves with no effect is refused."""

import pytest

from fobor import FoborError
from fobor.toolkit.options import TrainOptions


@pytest.mark.parametrize(
    ("options", "idle"),
    [
        ({"method": "zero-shot", "epochs": 3}, "--epochs"),
        ({"method": "zero-shot", "prompts": "p"}, "--prompts"),
        ({"method": "zero-shot", "settings": {"name_position": "front"}}, "--set name_position"),
        ({"method": "classifier", "backbone": "timm/resnet18", "fobor": False}, "--no-fobor"),
        (
            {"method": "classifier", "backbone": "timm/resnet18", "settings": {"negative_labels": 9}},
            "--set negative_labels",
        ),
        ({"prompts": "p", "recipe": "paper"}, "--recipe"),
        ({"prompts": "p", "settings": {"context": 4}}, "--set context"),
        ({"method": "coop", "fobor": False}, "--no-fobor"),
        ({"method": "coop", "settings": {"kappa_share": 0.5}}, "--set kappa_share"),
        ({"method": "mambo", "settings": {"kappa_share": 0.5}}, "--set kappa_share"),
        ({"fobor": False, "settings": {"abs": "true"}}, "--set abs"),
        ({"fobor": False, "settings": {"beta": 1}}, "--set beta"),
        ({"epochs": 3, "settings": {"steps": 9}}, "--epochs"),
        ({"epochs": 3, "settings": {"epochs": 9}}, "--epochs"),
        ({"settings": {"epochs": 3, "steps": 9}}, "--set epochs"),
        ({"settings": {"abs": "false", "eta": 1}}, "--set eta"),
        ({"settings": {"beta": "0", "n_patch": 1}}, "--set n_patch"),
        ({"settings": {"context": 8, "initial_words": "a part"}}, "--set context"),
        *(({"settings": {name: 1}}, f"--set {name}") for name in ("entropy_weight", "force", "warm_up_rate", "views")),
    ],
)
def test_an_option_with_no_effect_is_named(options, idle):
    with pytest.raises(FoborError, match=f"^{idle} has no effect"):
        TrainOptions(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "zero-shot", "settings": {"negative_labels": 9}},
        {"method": "mambo", "prompts": "p", "settings": {"name_position": "front"}},
        {"method": "coop", "settings": {"cfr": True, "beta": 1}},
        {"method": "fa", "fobor": False, "settings": {"force": 2, "entropy_weight": 0.1, "kappa_share": 0.5}},
        {"recipe": "paper", "epochs": 2, "settings": {"views": 2, "warm_up_rate": 0, "context": 4}},
    ],
)
def test_options_that_work_together_are_kept(options):
    assert TrainOptions(**options).changes().items() >= options["settings"].items()


@pytest.mark.parametrize(("options", "message"), [({"weights": ""}, "is empty"), ({"device": "cuda:0,1"}, "one GPU")])
def test_a_value_that_would_be_passed_over_is_refused(options, message):
    with pytest.raises(FoborError, match=message):
        TrainOptions(**options)
