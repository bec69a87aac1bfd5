"""How much each term of a weighted score counts.

Take a held-out photo's own class away and it stands in for an unknown one, whose score is its best rival's. A term
counts by how far it sets true classes apart from such rivals, so a name that means nothing gets no weight. Examples of
unknowns, where there are any, have their say in the same way.
"""

import numpy as np

from fobor.head.spec import Arrays
from fobor.head.terms import TERMS

# With no rival to test a class's text against, it keeps this share of its prior weight.
UNTESTED_TEXT = 0.15
SEPARATION_POWER = 2
# A rival is easier than a true unknown for a term that was made to tell the classes apart, and the more so the fewer
# the rivals. With this many classes such a term gets no more credit than the best other term, and so in proportion.
CLASSES_AT_PAR = 4
# This many examples of unknowns count for as much as the rivals.
EXAMPLES_AT_PAR = 4


def fit_fusion(
    terms: np.ndarray, labels: np.ndarray, names: tuple[str, ...], given: np.ndarray, unknown: np.ndarray
) -> Arrays:
    """The head's `term_centres`, `term_weights` and `sharpness`.

    `terms` [N, T, C] are of held-out known photos and `unknown` [U, T, C] of examples of unknowns. `given` [T, C] says
    which classes each term has a value for, since a class may lack text.
    """
    rows = np.arange(len(labels))
    true = np.ma.array(terms[rows, :, labels].astype(float), mask=~given.T[labels])
    centres, spreads = true.mean(0).filled(0), true.std(0).filled(0) + 1e-9

    def separation(others: np.ma.MaskedArray) -> np.ma.MaskedArray:
        best = others.max(2)
        return (centres - best.mean(0)) / np.ma.sqrt((spreads**2 + best.var(0)) / 2)

    is_own = labels[:, None, None] == np.arange(terms.shape[2])
    from_rivals = separation(np.ma.array(terms, mask=is_own | ~given | ~given.T[labels][..., None]))
    discriminates, asks_text = np.array([(TERMS[name].discriminates, not TERMS[name].space) for name in names]).T
    tested = ~np.ma.getmaskarray(from_rivals)
    par = from_rivals[~discriminates].max() if tested.any() else 1.0
    evidence = from_rivals.filled(par)
    if tested.any():
        evidence[discriminates] = evidence[discriminates].clip(max=par * terms.shape[2] / CLASSES_AT_PAR)
    merit = evidence.clip(1e-3) ** SEPARATION_POWER * np.where(asks_text & ~tested, UNTESTED_TEXT, 1)
    if len(unknown):
        seen = separation(np.ma.array(unknown, mask=np.broadcast_to(~given, unknown.shape))).filled(0)
        seen, trust = seen.clip(1e-3) ** SEPARATION_POWER, len(unknown) / (len(unknown) + EXAMPLES_AT_PAR)
        merit = (1 - trust) * merit / merit.sum() + trust * seen / seen.sum()
    merit *= [TERMS[name].prior for name in names] * (true.count(0) > 0)
    weights = (merit / merit.sum() / spreads)[:, None] * given
    if not given.all():  # a class without text leans on the other terms, so that its photos' totals spread as widely
        standard = (true - centres).filled(0)[given[:, labels].all(0)] * weights.max(1)
        if len(standard) > 1:
            weights[:, ~given.all(0)] *= standard.sum(1).std() / (standard[:, given.all(1)].sum(1).std() + 1e-9)
    totals = ((terms - centres[:, None].astype(terms.dtype)) * weights.astype(terms.dtype)).sum(1)
    return {"term_centres": centres, "term_weights": weights, "sharpness": np.array([_sharpness(totals, labels)])}


def _sharpness(totals: np.ndarray, labels: np.ndarray) -> float:
    """Temperature scaling (Guo et al., 2017): the factor on the totals whose softmax best predicts the labels.

    The labels are smoothed, so that it stays finite.
    """
    gaps = totals - totals.max(1, keepdims=True)
    smoothing = 1 / (len(labels) + 2)
    wanted = (1 - smoothing) * gaps[np.arange(len(labels)), labels].mean() + smoothing * gaps.mean()
    return min(
        np.geomspace(0.25, 16, 25), key=lambda factor: np.log(np.exp(factor * gaps).sum(1)).mean() - factor * wanted
    )
