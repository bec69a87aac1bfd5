"""The table of recipes: what each changes in a method's published settings."""

from collections.abc import Mapping
from typing import Any

from fobor.errors import choose
from fobor.toolkit.methods import TEMPLATE_WORDS, Method
from fobor.toolkit.settings import Settings

RECIPES: dict[str, dict[str, Any]] = {
    # A few Adam steps on a few whole photos, from the template's words. docs/benchmarks.md has the study behind it.
    "auto": {
        "initial_words": TEMPLATE_WORDS,
        "optimiser": "adam",
        "rate": 0.005,
        "momentum": 0.8,
        "weight_decay": 0,
        "steps": 12,
        "shots": 4,
        "batch": 48,
        "step_classes": 160,
        "crop": 1,
        "alpha": 0.5,
        "beta": 0.1,
        "n_class": 1,
        "n_patch": 8,
    },
    "paper": {},
}


def settings_for(method: Method, recipe: str, changes: Mapping[str, Any]) -> Settings:
    """The method's published settings, changed by the recipe and then by the user."""
    settings = Settings().changed(method.published).changed(choose(RECIPES, recipe, "recipe"))
    # Asking for a number of vectors means random ones, unless words are asked for too.
    return settings.changed({"initial_words": "", **changes} if "context" in changes else changes)
