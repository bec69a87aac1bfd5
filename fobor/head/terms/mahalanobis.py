"""Minus the log of the squared Mahalanobis distance to each class's mean (Lee et al., 2018).

In the whitened space that is the plain distance: -log |x - mean|^2.
"""

from functools import partial

from fobor.head.ops import Array
from fobor.head.spec import Arrays, Examples, HeadSpec, Term, TermInputs
from fobor.head.whitening import CONSTANTS, class_means


def _closeness(space: str, inputs: TermInputs) -> Array:
    ops, x, means = inputs.ops, inputs.placed[space], inputs.spaces[space].means
    squared = ops.sum(x * x, keepdims=True) - 2 * (x @ means.T) + (means * means).sum(-1)
    return -ops.log(ops.maximum(squared, inputs.spec.constants["least_distance"]))


def _fit(examples: Examples, _spec: HeadSpec) -> Arrays:
    return {"means": class_means(*examples.known())}


def term(space: str) -> Term:
    return Term(partial(_closeness, space), space, _fit, constants={"least_distance": 1e-4} | CONSTANTS, tempered=False)
