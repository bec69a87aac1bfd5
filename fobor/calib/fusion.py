"""How much each term of the fused score counts, learned from the known photos alone.

Take a held-out photo's own class away and it stands in for an unknown one, whose score is its best rival's. A term
counts by how far it sets true classes apart from such rivals, so a name that means nothing gets no weight.
"""

import numpy as np

PRIOR = {
    "name": 2.5,
    "prompt": 0.7,
    "patches": 0.7,
    "global_match": 1.0,
    "global_distance": 1.0,
    "layers_match": 1.0,
    "layers_distance": 1.0,
}
# With one class there is no rival to test a name against.
UNTESTED_NAME = 0.15
SEPARATION_POWER = 2
# These were fitted to tell the classes apart, so a rival is easier for them than a true unknown is, and the more so
# the fewer the rivals. With this many classes they get no more credit than the best other term, and so in proportion.
FITTED_ON_RIVALS = ("prompt", "patches", "global_match", "layers_match")
CLASSES_AT_PAR = 4


def fit_fusion(terms: np.ndarray, labels: np.ndarray, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    """The head's `term_centres`, `term_weights` and `sharpness`, from held-out `terms` [N, T, C]."""
    rows = np.arange(len(labels))
    true = terms[rows, :, labels].astype(float)
    centres, spreads = true.mean(0), true.std(0) + 1e-9
    weights = np.array([PRIOR[name] for name in names])
    if terms.shape[2] == 1:
        weights[np.array(names) == "name"] *= UNTESTED_NAME
    else:
        others = terms.copy()
        others[rows, :, labels] = -np.inf
        rivals = others.max(2)
        separation = (centres - rivals.mean(0)) / np.sqrt((spreads**2 + rivals.var(0)) / 2)
        fitted = np.isin(names, FITTED_ON_RIVALS)
        separation[fitted] = separation[fitted].clip(max=separation[~fitted].max() * terms.shape[2] / CLASSES_AT_PAR)
        weights *= separation.clip(1e-3) ** SEPARATION_POWER
    weights /= weights.sum() * spreads
    totals = np.einsum("ntc,t->nc", terms, weights.astype(terms.dtype))
    return {"term_centres": centres, "term_weights": weights, "sharpness": np.array([_sharpness(totals, labels)])}


def _sharpness(totals: np.ndarray, labels: np.ndarray) -> float:
    """The factor on the class scores whose softmax best predicts the labels, smoothed so that it stays finite."""
    gaps = totals - totals.max(1, keepdims=True)
    smoothing = 1 / (len(labels) + 2)
    wanted = (1 - smoothing) * gaps[np.arange(len(labels)), labels].mean() + smoothing * gaps.mean()
    return min(
        np.geomspace(0.25, 16, 25), key=lambda factor: np.log(np.exp(factor * gaps).sum(1)).mean() - factor * wanted
    )
