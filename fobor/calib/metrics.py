"""How well scores tell known photos from unknown ones. All are shares, from 0 to 1."""

import numpy as np


def auroc(known: np.ndarray, unknown: np.ndarray) -> float:
    """The chance that a known photo outscores an unknown one, with ties as half."""
    ranked = np.sort(unknown)
    below = np.searchsorted(ranked, known, "left") + np.searchsorted(ranked, known, "right")
    return float(below.mean() / (2 * len(ranked)))


def fpr95(known: np.ndarray, unknown: np.ndarray) -> float:
    """The unknown photos accepted at the highest threshold that accepts at least 95% of the known ones."""
    return float(np.mean(unknown >= np.sort(known)[len(known) // 20]))
