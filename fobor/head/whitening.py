"""Whitening: a space in which the photos of one class vary about equally in every direction.

The classes share one covariance, which is shrunk toward a sphere because there are far fewer photos than channels.
"""

import numpy as np

from fobor.head.ops import Array
from fobor.head.spec import Examples, HeadSpec
from fobor.head.tensors import Space

# How far the covariance is drawn toward a sphere. A bundle stores it, and is fitted again with its own.
CONSTANTS = {"shrinkage": 0.6}
# How far each channel's variance is drawn toward the mean one.
CHANNEL_FLOOR = 0.3
MAX_AXES = 256


def class_means(x: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Labels run from 0 with no gap. [N, d] -> [C, d]."""
    weights = np.ones(len(x)) if weights is None else weights
    shares = (weights / np.bincount(labels, weights)[labels]).astype(x.dtype)
    order, counts = np.argsort(labels, kind="stable"), np.bincount(labels)
    return np.add.reduceat((x * shares[:, None])[order], np.cumsum(counts) - counts)


def fit_whitening(known: Examples, spec: HeadSpec) -> Space:
    x, labels, weights = known
    means = class_means(x, labels, weights)
    # A class of thousands counts for no more than a class of 64 in the shape of the spread.
    weights = weights * np.minimum(1, 64 / np.bincount(labels, weights))[labels]
    residuals = (x - means[labels]) * np.sqrt(weights / weights.sum())[:, None].astype(x.dtype)
    variances = np.square(residuals).sum(0) + 1e-12
    gain = (variances + CHANNEL_FLOOR * variances.mean()) ** -0.5
    gain /= np.sqrt((variances * gain**2).sum())
    residuals *= gain
    wide = len(x) < x.shape[1]
    spreads, vectors = np.linalg.eigh(residuals @ residuals.T if wide else residuals.T @ residuals)
    spreads, vectors = spreads[-MAX_AXES:].clip(1e-8), vectors[:, -MAX_AXES:]
    axes = residuals.T @ vectors / np.sqrt(spreads) if wide else vectors
    kept = (1 + (1 / spec.constants["shrinkage"] - 1) * spreads * x.shape[1]) ** -0.5
    return Space(means.mean(0), gain, axes * np.sqrt(1 - kept))


def whiten(x: Array, space: Space) -> Array:
    x = (x - space.centre) * space.gain
    return x - (x @ space.axes) @ space.axes.T
