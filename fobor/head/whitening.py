"""Whitening: a space in which the photos of one class vary about equally in every direction.

The classes share one covariance, which is shrunk toward a sphere because there are far fewer photos than channels.
"""

from collections.abc import Mapping

import numpy as np

from fobor.head.ops import Array

# How far the covariance is drawn toward a sphere, and each channel's variance toward the mean one.
SHRINKAGE = 0.85
CHANNEL_FLOOR = 0.3
MAX_AXES = 256


def class_means(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Labels run from 0 with no gap. [N, d] -> [C, d]."""
    order = np.argsort(labels, kind="stable")
    counts = np.bincount(labels)
    return (np.add.reduceat(x[order], np.cumsum(counts) - counts) / counts[:, None]).astype(x.dtype)


def fit_whitening(x: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """The `centre`, `gain` and `axes` that `whiten` uses."""
    means = class_means(x, labels)
    # A class of thousands counts for no more than a class of 64 in the shape of the spread.
    weights = np.minimum(1, 64 / np.bincount(labels))[labels]
    residuals = (x - means[labels]) * np.sqrt(weights / weights.sum())[:, None].astype(x.dtype)
    variances = np.square(residuals).sum(0) + 1e-12
    gain = (variances + CHANNEL_FLOOR * variances.mean()) ** -0.5
    gain /= np.sqrt((variances * gain**2).sum())
    residuals *= gain
    wide = len(x) < x.shape[1]
    spreads, vectors = np.linalg.eigh(residuals @ residuals.T if wide else residuals.T @ residuals)
    spreads, vectors = spreads[-MAX_AXES:].clip(1e-8), vectors[:, -MAX_AXES:]
    axes = residuals.T @ vectors / np.sqrt(spreads) if wide else vectors
    kept = (1 + (1 - SHRINKAGE) / SHRINKAGE * spreads * x.shape[1]) ** -0.5
    return {"centre": means.mean(0), "gain": gain, "axes": axes * np.sqrt(1 - kept)}


def whiten(x: Array, fitted: Mapping[str, Array], space: str) -> Array:
    x = (x - fitted[f"{space}_centre"]) * fitted[f"{space}_gain"]
    axes = fitted[f"{space}_axes"]
    return x - (x @ axes) @ axes.T
