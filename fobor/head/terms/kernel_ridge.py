"""Kernel ridge regression (Saunders et al., 1998) from the support set onto the classes. It fades to 0 away from them.

With k(x, a) = exp(sharpness * (cos(x, a) - 1)), a photo's votes are k(x, anchors) @ (K + ridge * I)^-1 @ targets. A
known photo's target is 1 for its class. An example of an unknown has a negative one for every class.
"""

from functools import partial

import numpy as np

from fobor.head.ops import NUMPY, Array, Ops
from fobor.head.spec import UNKNOWN, Arrays, Examples, HeadSpec, Term, TermInputs
from fobor.head.whitening import class_means

RIDGE = 0.1
UNKNOWN_TARGET = -1.0
MAX_ANCHORS = 1024


def _kernel(ops: Ops, x: Array, anchors: Array, spec: HeadSpec) -> Array:
    return ops.exp(spec.constants["kernel_sharpness"] * (ops.unit(x) @ anchors.T - 1))


def _votes(space: str, inputs: TermInputs) -> Array:
    anchors, votes = inputs.spaces[space].anchors, inputs.spaces[space].votes
    return _kernel(inputs.ops, inputs.placed[space], anchors, inputs.spec) @ votes


def choose_anchors(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """The anchors and their labels: the examples, or where they are too many to ship, the means of their clusters."""
    if len(examples.x) <= MAX_ANCHORS:
        return examples.x, examples.labels
    labels, counts = np.unique(examples.labels, return_counts=True)
    share = max((size for size in range(1, MAX_ANCHORS) if np.minimum(counts, size).sum() <= MAX_ANCHORS), default=1)
    parts = []
    for label in labels:
        x = examples.x[examples.labels == label]
        seeds = NUMPY.unit(x[np.linspace(0, len(x) - 1, min(share, len(x))).astype(int)])
        parts.append(class_means(x, np.unique((x @ seeds.T).argmax(1), return_inverse=True)[1]))
    return np.concatenate(parts), np.repeat(labels, [len(part) for part in parts])


def _fit(examples: Examples, spec: HeadSpec) -> Arrays:
    x, labels = choose_anchors(examples)
    anchors = NUMPY.unit(x)
    targets = np.where(labels[:, None] == UNKNOWN, UNKNOWN_TARGET, labels[:, None] == np.arange(spec.classes))
    kernel = _kernel(NUMPY, anchors, anchors, spec)
    return {"anchors": anchors, "votes": np.linalg.solve(kernel + RIDGE * np.eye(len(kernel)), targets)}


def term(space: str) -> Term:
    return Term(
        partial(_votes, space), space, _fit, constants={"kernel_sharpness": 2.0}, discriminates=True, tempered=False
    )
