"""The array operations that the head's arithmetic may use, beside + - * / @ and simple indexing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# A numpy array, a torch tensor or a traced value.
type Array = Any


class Ops:
    """The operations on numpy arrays. Subclasses give them for other kinds of array."""

    def exp(self, x: Array) -> Array:
        return np.exp(x)

    def log(self, x: Array) -> Array:
        return np.log(x)

    def sqrt(self, x: Array) -> Array:
        return np.sqrt(x)

    def sign(self, x: Array) -> Array:
        return np.sign(x)

    def maximum(self, x: Array, y: Array) -> Array:
        return np.maximum(x, y)

    def minimum(self, x: Array, y: Array) -> Array:
        return np.minimum(x, y)

    def sum(self, x: Array, axis: int = -1, keepdims: bool = False) -> Array:
        return x.sum(axis, keepdims=keepdims)

    def mean(self, x: Array, axis: int = -1) -> Array:
        return x.mean(axis)

    def max(self, x: Array, axis: int = -1, keepdims: bool = False) -> Array:
        return x.max(axis, keepdims=keepdims)

    def argmax(self, x: Array) -> Array:
        return x.argmax(-1)

    def softmax(self, x: Array) -> Array:
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def top(self, x: Array, count: int) -> Array:
        """The `count` largest values along the last axis, in any order."""
        return np.partition(x, -count, axis=-1)[..., -count:]

    def keep_top(self, x: Array, count: int) -> Array:
        """Zero in place of all but the `count` largest values along the last axis. The first of equals is kept."""
        return x * (np.argsort(np.argsort(-x, kind="stable")) < count)

    def stack(self, parts: Sequence[Array]) -> Array:
        """The parts along a new second axis."""
        return np.stack(parts, 1)

    def reshape(self, x: Array, *shape: int) -> Array:
        """`shape` leaves out the first axis, which stays as it is."""
        return x.reshape(x.shape[0], *shape)

    def transpose(self, x: Array) -> Array:
        """The last two axes change places."""
        return x.swapaxes(-1, -2)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return np.take(x, indices, axis)

    def pick(self, x: Array, indices: Array) -> Array:
        """x[b, :, indices[b]] for each b. [B, T, C], [B] -> [B, T]."""
        return np.take_along_axis(x, indices[:, None, None], 2)[..., 0]

    def unit(self, x: Array) -> Array:
        """Rows of length 1."""
        return x / self.sqrt(self.sum(x * x, keepdims=True) + 1e-20)


NUMPY = Ops()
