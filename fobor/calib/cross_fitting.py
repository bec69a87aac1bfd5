"""Cross-fitting: each photo's terms, from a head that has seen neither it nor a near copy of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fobor.calib.copies import find_copies
from fobor.calib.folds import FOLDS, assign_folds
from fobor.calib.support import Role, Support
from fobor.head.forward import Head, class_terms
from fobor.head.ops import NUMPY
from fobor.head.scores import spaces_of
from fobor.head.spaces import place
from fobor.head.spec import Arrays, Examples, TermInputs
from fobor.head.tensors import Space
from fobor.head.terms import TERMS, local
from fobor.head.whitening import fit_whitening, whiten

# Up to this many rows there are twice the folds. A held-out head then lacks so few photos that it scores as the
# shipped one does, which a small support set needs most and can afford.
SMALL_SUPPORT = 400
# Fewer distinct held-out photos than this say too little about the spread of new ones.
FEWEST_HELD_OUT = 3
# A new photo of a class lies about this many times further from a photo than an augmented view of that photo does.
NOVELTY = 1.8
# A photo's patches against the bank take 3 MB.
ROWS_AT_ONCE = 128


def fit_terms(head: Head, support: Support) -> Head:
    """The head with its whitening and its terms' tensors fitted on all the rows of `support`."""
    spaces = {}
    for name in spaces_of(head.spec.terms):
        examples, space = Examples(support.spaces[name], support.labels, np.ones(len(support))), Space()
        if name == local.SPACE:  # an augmented view's blur and tint would pass for good
            examples = Examples(*(column[support.views == 0] for column in examples))
        else:
            space = Space.read(_as_stored(fit_whitening(examples.known()).stored()))
            examples = examples._replace(x=whiten(examples.x, space))
        for term in (TERMS[term] for term in head.spec.terms):
            if term.space == name and term.fit:
                space = replace(space, **_as_stored(term.fit(examples, head.spec)))
        spaces[name] = space
    return replace(head, spaces=spaces)


def _as_stored(arrays: Arrays) -> Arrays:
    return {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}


def terms_of(head: Head, support: Support) -> np.ndarray:
    """The terms of some rows, before they are weighted. [N, T, C]."""
    spec, batches = head.spec, np.array_split(np.arange(len(support)), -(-len(support) // ROWS_AT_ONCE))
    placed = {
        space: np.concatenate(
            [place(NUMPY, support.spaces[space][rows], head.spaces[space], space, spec.classes) for rows in batches]
        )
        for space in spaces_of(spec.terms)
    }
    inputs = TermInputs(NUMPY, spec, head.model, head.spaces, placed)
    measured = {
        name: TERMS[name].measure(inputs) if TERMS[name].space else support.measured[name] for name in head.spec.terms
    }
    return class_terms(NUMPY, measured, head.model)


@dataclass(frozen=True)
class Splitter:
    """The near-copy groups and the folds of an ordered support set."""

    support: Support

    @cached_property
    def originals(self) -> np.ndarray:
        """For each row, the row of the photo that it is a view of."""
        plain = self.support.views == 0
        return np.flatnonzero(plain)[np.cumsum(plain) - 1]

    @property
    def features(self) -> np.ndarray:
        """Copies stand out best in the middle layers, which keep texture and layout."""
        return self.support.spaces.get("layers", self.support.spaces["global"])

    @cached_property
    def crop_distance(self) -> float:
        """The usual distance from a photo to an augmented view of it, or 0 where there are no views."""
        views = np.flatnonzero(self.support.views)
        distances = np.linalg.norm(self.features[views] - self.features[self.originals[views]], axis=1)
        return float(np.median(distances)) if len(views) else 0.0

    @cached_property
    def groups(self) -> np.ndarray:
        """Shared by a photo's views and its near copies in the same role."""
        support, groups = self.support, np.arange(len(self.support))
        for role in (Role.TRAINING, Role.UNKNOWN):
            photos = np.flatnonzero(support.photos(role))
            groups[photos] = photos[find_copies(self.features[photos], support.labels[photos], self.crop_distance)]
        return groups[self.originals]

    @cached_property
    def folds(self) -> np.ndarray:
        """-1 for a row that is never held out."""
        support, folds = self.support, np.full(len(self.support), -1)
        count = FOLDS * (2 if len(support) <= SMALL_SUPPORT else 1)
        known, unknown = support.roles == Role.TRAINING, support.roles == Role.UNKNOWN
        folds[known] = assign_folds(support.labels[known], self.groups[known], count)
        folds[unknown] = np.unique(self.groups[unknown], return_inverse=True)[1] % count
        return folds

    @cached_property
    def can_hold_out(self) -> bool:
        return len(np.unique(self.groups[self.support.photos(Role.TRAINING) & (self.folds >= 0)])) >= FEWEST_HELD_OUT

    def held_out_terms(self, head: Head, learned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that can be held out, and their terms from heads fitted on the rest of the `learned` rows."""
        rows, terms = [], []
        for unseen, scored in self._splits():
            rows.append(scored)
            terms.append(terms_of(fit_terms(head, self.support[learned & ~unseen]), self._as_new(scored)))
        order = np.argsort(np.concatenate(rows))
        return np.concatenate(rows)[order], np.concatenate(terms)[order]

    def _splits(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A mask of the rows that a head must not see, and the rows that it scores."""
        support, folds = self.support, self.folds
        if not self.can_hold_out:
            known = support.roles == Role.TRAINING
            folds = np.where(known, -1, folds)
            for view in np.unique(support.views[known & (support.views > 0)]):
                yield (unseen := known & (support.views == view)), np.flatnonzero(unseen)
        for fold in np.unique(folds[folds >= 0]):
            yield folds == fold, np.flatnonzero((folds == fold) & (support.views == 0))

    def _as_new(self, rows: np.ndarray) -> Support:
        """A photo as it is. An augmented view is moved on, as far from its photo as a new photo would lie."""
        part = self.support[rows]
        if not part.views.any():
            return part
        plain = self.support[self.originals[rows]]
        spaces = {name: x + NOVELTY * (part.spaces[name] - x) for name, x in plain.spaces.items() if x.ndim == 2}
        for name, x in spaces.items():
            x *= np.linalg.norm(plain.spaces[name], axis=1, keepdims=True) / np.linalg.norm(x, axis=1, keepdims=True)
        measured = {name: x + NOVELTY * (part.measured[name] - x) for name, x in plain.measured.items()}
        return replace(part, spaces=part.spaces | spaces, measured=measured)
