"""The table of recipes: what each changes in a method's published settings, given the numbers of classes and photos."""

from collections.abc import Callable, Mapping
from typing import Any

from fobor.errors import choose
from fobor.toolkit.methods import TEMPLATE_WORDS, Method
from fobor.toolkit.settings import Settings


def _paper(classes: int, photos: int) -> dict[str, Any]:
    return {}


def _auto(classes: int, photos: int) -> dict[str, Any]:
    """A few Adam steps from the template's words, with no crops. docs/benchmarks.md has the study behind it."""
    return {
        "initial_words": TEMPLATE_WORDS,
        "optimiser": "adam",
        "rate": 0.005,
        "momentum": 0.8,
        "weight_decay": 0,
        "steps": min(40, 10 + photos // 2),
        "batch": 48,
        "step_classes": 160,
        "crop": 1,
        "alpha": 0.5,
        "beta": 0.1,
        "n_class": 1,
        "n_patch": 8,
    }


RECIPES: dict[str, Callable[[int, int], dict[str, Any]]] = {"auto": _auto, "paper": _paper}


def settings_for(method: Method, recipe: str, classes: int, photos: int, changes: Mapping[str, Any]) -> Settings:
    settings = Settings().changed(method.published).changed(choose(RECIPES, recipe, "recipe")(classes, photos))
    # Asking for a number of vectors means random ones, unless words are asked for too.
    return settings.changed({"initial_words": "", **changes} if "context" in changes else changes)
