"""The table of host methods: the ways of tuning prompts that FoBoR's terms can be added to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fobor.toolkit import losses
from fobor.toolkit.losses import LossInputs
from fobor.toolkit.settings import Settings

TEMPLATE_WORDS = "a photo of a"


def _plain(batch: LossInputs, _: Settings) -> Tensor:
    return losses.cross_entropy(batch)


def _self_calibrated(batch: LossInputs, _: Settings) -> Tensor:
    return (1 - batch.confidence) * losses.cross_entropy(batch)


def _mambo(batch: LossInputs, settings: Settings) -> Tensor:
    return (_plain if settings.fobor else _self_calibrated)(batch, settings)


def _forced(batch: LossInputs, settings: Settings) -> Tensor:
    return losses.forced_cross_entropy(batch, settings.force)


@dataclass(frozen=True)
class Method:
    """A way of tuning prompts.

    `class_loss` is None where nothing is tuned, and `published` has the settings in which the method differs. A
    `self_calibrated` method weighs each patch's entropy by the probability of the photo's true class.
    """

    class_loss: Callable[[LossInputs, Settings], Tensor] | None = None
    self_calibrated: bool = False
    background_prompt: bool = False
    published: dict[str, Any] = field(default_factory=dict)

    def background(self, batch: LossInputs, settings: Settings) -> Tensor:
        if self.background_prompt:
            return losses.mambo_background(batch)
        return losses.ranked_background(batch, settings.kappa(batch.logits.shape[1]))

    def loss(self, batch: LossInputs, settings: Settings) -> Tensor:
        assert self.class_loss
        total = self.class_loss(batch, settings).mean()
        weight = batch.confidence if self.self_calibrated else 1.0
        if settings.abs:
            weight = weight * losses.abs_weights(batch, settings.eta)
        if strength := settings.alpha if settings.abs else settings.entropy_weight:
            total = total - strength * losses.background_entropy(batch, self.background(batch, settings), weight)
        if settings.cfr:
            total = total + settings.beta * losses.cfr(batch, settings.blend, settings.n_class, settings.n_patch)
        return total


METHODS = {
    "locoop": Method(_plain),
    "coop": Method(_plain, published={"abs": False, "cfr": False, "entropy_weight": 0}),
    "sct": Method(_self_calibrated, self_calibrated=True),
    "mambo": Method(_mambo, self_calibrated=True, background_prompt=True, published={"entropy_weight": 0.2}),
    "fa": Method(_forced, published={"entropy_weight": 0, "initial_words": TEMPLATE_WORDS, "epochs": 50, "batch": 160}),
    "zero-shot": Method(),
    "features": Method(),
    "classifier": Method(),
}
