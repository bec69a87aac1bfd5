"""A space in which the photos of one class vary about equally in every direction."""

import numpy as np

# How far the covariance is drawn toward a sphere, and each channel's variance toward the mean one.
SHRINKAGE = 0.85
CHANNEL_FLOOR = 0.3
MAX_AXES = 256
MAX_ANCHORS = 1024
RIDGE = 0.1


def class_means(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Labels run from 0 with no gap. [N, d] -> [C, d]."""
    order = np.argsort(labels, kind="stable")
    counts = np.bincount(labels)
    return (np.add.reduceat(x[order], np.cumsum(counts) - counts) / counts[:, None]).astype(x.dtype)


def fit_whitening(x: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """`centre`, `gain` and `axes`. With z = (x - centre) * gain, the whitened z is z - z @ axes @ axes.T."""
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


def choose_anchors(x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and their labels, or where they are too many to ship, means of runs of them."""
    counts = np.bincount(labels)
    if len(x) <= MAX_ANCHORS:
        return x, labels
    sizes = np.arange(1, counts.max() + 1)
    share = max(sizes[[np.minimum(counts, size).sum() <= MAX_ANCHORS for size in sizes]], default=1)
    runs = [
        (run, label)
        for label, count in enumerate(counts)
        for run in np.array_split(x[labels == label], min(share, count))
    ]
    return np.stack([run.mean(0) for run, _ in runs]), np.array([label for _, label in runs])


def fit_votes(kernel: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Kernel ridge regression from the anchors onto their classes. [A, A] -> [A, C]."""
    return np.linalg.solve(kernel + RIDGE * np.eye(len(kernel)), np.eye(labels.max() + 1)[labels])
