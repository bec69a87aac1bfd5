"""How much each term of the default score counts.

A term counts by its separation d' between known photos and unknown ones, as in Fisher's linear discriminant. A held-out
photo's best value among the other classes stands in for an unknown photo's, so a name that means nothing gets little
weight. Examples of unknowns, where there are any, have their say in the same way.
"""

from dataclasses import replace

import numpy as np

from fobor.calib.shaping import UNBOUNDED
from fobor.head.forward import Head, fuse
from fobor.head.ops import NUMPY
from fobor.head.tensors import Fusion
from fobor.head.terms import TERMS

# Fisher's weight is the separation itself. Terms that are noise are many, and this power keeps them from adding up.
SEPARATION_POWER = 1.5
# With no other class to test a class's text against, it counts for this share of what a photo term does.
UNTESTED_TEXT = 0.15
# Discriminative terms are fitted on the other classes, and look too good against them. With this many classes their
# separation is capped at that of the best other term, and with more or fewer classes in proportion.
CLASSES_AT_PAR = 4
# The other classes count for as much as this many examples of unknowns. Examples are often picked for having passed,
# and would otherwise take the weight from whichever term works best.
EXAMPLES_AT_PAR = 32


def fit_fusion(head: Head, terms: np.ndarray, labels: np.ndarray, unknown: np.ndarray) -> Fusion:
    """`terms` [N, T, C] are those of held-out known photos, and `unknown` [U, T, C] of examples of unknowns."""
    kinds = [TERMS[name] for name in head.spec.terms]
    given = np.array([head.has_text(kind) | bool(kind.space) for kind in kinds])  # [T, C]: a class may lack a text
    own = np.ma.array(terms[np.arange(len(labels)), :, labels].astype(float), mask=~given.T[labels])
    centres, spreads = own.mean(0).filled(0), own.std(0).filled(0) + 1e-9

    def separation(values: np.ndarray, absent: np.ndarray) -> np.ma.MaskedArray:
        best = np.ma.array(values, mask=np.broadcast_to(absent, values.shape)).max(2)
        return ((centres - best.mean(0)) / np.ma.sqrt((spreads**2 + best.var(0)) / 2)).clip(1e-3)

    is_own = labels[:, None, None] == np.arange(head.spec.classes)
    from_classes = separation(terms, is_own | ~given | ~given.T[labels, :, None])
    discriminates, asks_text = np.array([(kind.discriminates, not kind.space) for kind in kinds]).T
    par = from_classes[~discriminates].max() if from_classes.count() else 1.0
    capped = from_classes.clip(max=np.where(discriminates, par * head.spec.classes / CLASSES_AT_PAR, np.inf))
    merit = ((capped / par) ** SEPARATION_POWER).filled(np.where(asks_text, UNTESTED_TEXT, 1))
    merit *= [kind.prior for kind in kinds]
    if len(unknown):
        # Training photos are measured by other tuned prompts than examples are, which alone can set the two apart.
        is_comparable = ["text" not in kind.needs for kind in kinds]
        from_examples = separation(unknown, ~given).filled(0) * is_comparable
        merit = EXAMPLES_AT_PAR * merit + len(unknown) * from_examples**SEPARATION_POWER
    merit *= own.count(0) > 0

    weights = (merit / merit.sum() / spreads)[:, None] * given
    # A class that lacks a text leans on its other terms, so that its photos' totals spread as widely as the rest.
    shares = (own - centres).filled(0)[given[:, labels].all(0)] * weights.max(1)
    if len(shares) > 1:
        weights *= shares.sum(1).std() / ((shares @ given).std(0) + 1e-9)
    fusion = Fusion(centres.astype(np.float32), weights.astype(np.float32), sharpness=np.ones(1, np.float32))
    if any(kind.ceiling is not None for kind in kinds):
        deviations = [UNBOUNDED if kind.ceiling is None else kind.ceiling for kind in kinds]
        fusion = replace(fusion, ceilings=(centres + deviations * spreads).astype(np.float32)[:, None])
    sharpness = _sharpness(fuse(NUMPY, terms, fusion).class_logits, labels)
    return replace(fusion, sharpness=np.array([sharpness], np.float32))


def _sharpness(totals: np.ndarray, labels: np.ndarray) -> float:
    """Temperature scaling (Guo et al., 2017): the factor on the totals whose softmax best predicts the labels.

    The labels are smoothed by Laplace's rule, so that it stays finite.
    """
    gaps = totals - totals.max(1, keepdims=True)
    smoothing = 1 / (len(labels) + 2)
    wanted = (1 - smoothing) * gaps[np.arange(len(labels)), labels].mean() + smoothing * gaps.mean()
    return min(
        np.geomspace(0.25, 16, 25), key=lambda factor: np.log(np.exp(factor * gaps).sum(1)).mean() - factor * wanted
    )
