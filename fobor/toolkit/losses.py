"""The loss terms of CoOp and the methods that follow it. There are B photos, P patches and C classes.

All logits are scaled cosines. ABS and CFR are from "Enhancing Few-Shot Out-of-Distribution Detection via the
Refinement of Foreground and Background" (FoBoR).
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class LossInputs:
    labels: Tensor  # [B]
    logits: Tensor  # [B, C]
    patch_logits: Tensor  # [B, P, C]
    relevance: Tensor  # [B, P], after the softmax
    label_similarity: Tensor  # [B, C], of each photo's own class text to every class text
    background_logits: Tensor | None = None  # [B, P], Mambo's
    frozen_logits: Tensor | None = None  # [B, C], FA's

    @cached_property
    def confidence(self) -> Tensor:
        """p_y, the probability of each photo's true class, with its gradient. [B, 1]."""
        return self.logits.softmax(-1).gather(1, self.labels[:, None])

    @cached_property
    def patch_probabilities(self) -> Tensor:
        return self.patch_logits.softmax(-1)

    def of_label(self, per_class: Tensor) -> Tensor:
        """Each patch's value for the photo's true class. [B, P, C] -> [B, P]."""
        return per_class.take_along_dim(self.labels[:, None, None], 2)[..., 0]


def entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * (probabilities + 1e-5).log()).sum(-1)


def _rescaled(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    low, high = x.amin(dims, keepdim=True), x.amax(dims, keepdim=True)
    return (x - low) / (high - low).clamp(min=1e-12)


def cross_entropy(batch: LossInputs) -> Tensor:
    """Each photo's classification loss. [B, 1]."""
    return F.cross_entropy(batch.logits, batch.labels, reduction="none")[:, None]


def forced_cross_entropy(batch: LossInputs, force: float) -> Tensor:
    """FA: the learned prompts compete with `force` copies of the frozen ones. [B, 1]."""
    assert batch.frozen_logits is not None
    logits = torch.cat([batch.logits, batch.frozen_logits + torch.tensor(force).log()], 1)
    return F.cross_entropy(logits, batch.labels, reduction="none")[:, None]


def ranked_background(batch: LossInputs, kappa: int) -> Tensor:
    """Patches that do not have the true class among their `kappa` highest. [B, P]."""
    return (batch.patch_logits > batch.of_label(batch.patch_logits)[..., None]).sum(-1) >= kappa


def mambo_background(batch: LossInputs) -> Tensor:
    """Patches that are unusually like the background prompt. The limit falls as p_y rises. [B, P]."""
    assert batch.background_logits is not None
    likeness = batch.background_logits * (1 - batch.confidence * _rescaled(batch.of_label(batch.patch_logits), (0, 1)))
    return likeness > likeness.mean(1, keepdim=True) - (2 * batch.confidence - 1) * likeness.std(1, keepdim=True)


def background_entropy(batch: LossInputs, background: Tensor, weight: Tensor | float = 1.0) -> Tensor:
    """The mean of weight * H(p_i) over the batch's background patches, or 0 with none."""
    return (weight * entropy(batch.patch_probabilities) * background).sum() / background.sum().clamp(min=1)


def abs_weights(batch: LossInputs, eta: float) -> Tensor:
    """The weights of FoBoR's adaptive background suppression (ABS): sigmoid(eta * p_y * r_i). [B, P]."""
    return torch.sigmoid(eta * batch.confidence * _rescaled(batch.relevance, (1,)))


def confusable_patches(batch: LossInputs, blend: float, n_class: int, n_patch: int) -> tuple[Tensor, Tensor]:
    """The most similar wrong classes [B, n_class], and the patches most like each [B, n_patch, n_class]."""
    _, patches, classes = batch.patch_logits.shape
    likeness = blend * batch.label_similarity + (1 - blend) * batch.logits
    similar = likeness.scatter(1, batch.labels[:, None], -torch.inf).topk(min(n_class, classes - 1)).indices
    return similar, batch.patch_logits.take_along_dim(similar[:, None], 2).topk(min(n_patch, patches), 1).indices


def cfr(batch: LossInputs, blend: float, n_class: int, n_patch: int) -> Tensor:
    """FoBoR's confusable foreground rectification (CFR).

    It is minus the mean entropy between the true class and a similar one, on the patches most like that one.
    """
    similar, patches = confusable_patches(batch, blend, n_class, n_patch)
    if not similar.numel():
        return batch.logits.new_zeros(())
    true = batch.of_label(batch.patch_probabilities)[..., None].take_along_dim(patches, 1)
    other = batch.patch_probabilities.take_along_dim(similar[:, None], 2).take_along_dim(patches, 1)
    pair = torch.stack([true, other], -1)
    return -entropy(pair / (pair.sum(-1, keepdim=True) + 1e-4)).mean()
