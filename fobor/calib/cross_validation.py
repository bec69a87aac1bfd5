"""Cross-validation: each photo's terms, from a head that has seen nothing of that photo's observation."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fobor.calib import observations
from fobor.calib.calibration import Scores
from fobor.calib.folds import assign_folds
from fobor.calib.observations import group_observations, pairwise_distances
from fobor.calib.support import KNOWN_ROLES, Role, Support
from fobor.calib.threshold import FEWEST_OBSERVATIONS
from fobor.head.forward import Head, class_terms
from fobor.head.ops import NUMPY
from fobor.head.scores import spaces_of
from fobor.head.spaces import place
from fobor.head.spec import Arrays, Examples, TermInputs
from fobor.head.tensors import Space
from fobor.head.terms import TERMS, local
from fobor.head.whitening import fit_whitening, whiten
from fobor.inputs.datasets.crops import item_of

# More folds would take longer and change little, since the held-out scores are corrected for what a fold lacks.
FOLDS = 8
# Where there are too few photos to hold any out, augmented views stand in for new ones. A new photo of a class lies
# about this many times further from a photo than an augmented view of that photo does.
NOVELTY = 1.8
# A photo's patches against the bank take 3 MB.
ROWS_AT_ONCE = 128


def fit_spaces(head: Head, support: Support, weights: np.ndarray) -> Head:
    """The head with each feature space fitted on the rows of `support` that have any weight."""
    spaces = {}
    for name in spaces_of(head.spec.terms):
        # An augmented view's blur and tint would pass for good patches.
        rows = (weights > 0) & ((support.views == 0) | (name != local.SPACE))
        examples, space = Examples(support.spaces[name][rows], support.labels[rows], weights[rows]), Space()
        if name != local.SPACE:
            space = Space(**_as_stored(fit_whitening(examples.known(), head.spec).stored()))
            examples = examples._replace(x=whiten(examples.x, space))
        for term in map(TERMS.__getitem__, head.spec.terms):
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
        name: np.concatenate([place(NUMPY, support.spaces[name][rows], space, name, spec.classes) for rows in batches])
        for name, space in head.spaces.items()
    }
    inputs = TermInputs(NUMPY, spec, head.model, head.spaces, placed)
    measured = {
        name: TERMS[name].measure(inputs) if TERMS[name].space else support.measured[name] for name in spec.terms
    }
    return class_terms(NUMPY, measured, head.model)


@dataclass(frozen=True)
class CrossValidation:
    """The observations and the folds of an ordered support set."""

    support: Support

    @cached_property
    def groups(self) -> np.ndarray:
        """A number for each row, which one observation's rows of one class share. It is the first of those rows."""
        pairs = np.stack([self._observations, self.support.labels], 1)
        _, firsts, numbers = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        return firsts[numbers]

    @cached_property
    def _observations(self) -> np.ndarray:
        return self._grouped(observations.COPY_DISTANCE)

    def _grouped(self, share: float) -> np.ndarray:
        support, groups = self.support, np.arange(len(self.support))
        # Mirroring or turning a picture changes its texture least, so copies stand out best there.
        features = support.spaces.get("texture", support.spaces["global"])
        for roles in (KNOWN_ROLES, [Role.UNKNOWN]):
            photos = support.in_file_order(*roles)
            groups[photos] = photos[
                group_observations(features[photos], support.labels[photos], support.names[photos], share)
            ]
        _, firsts, numbers = np.unique(groups[support.originals], return_index=True, return_inverse=True)
        return firsts[numbers]

    @cached_property
    def weights(self) -> np.ndarray:
        """The photos of an observation share a weight of 1 in each role, and a view weighs as its photo does."""
        kinds = self.groups * len(Role) + self.support.roles
        return 1 / np.bincount(kinds, self.support.views == 0)[kinds]

    @cached_property
    def leads(self) -> np.ndarray:
        """A mask of the first photo of each observation, with its views, for statistics that take no weights."""
        return self.groups == self.support.originals

    @cached_property
    def repeats(self) -> np.ndarray:
        """A mask of the validation and site photos that are copies of training photos, and so pass too easily."""
        seen = self.groups[self.support.roles == Role.TRAINING]
        return self.support.photos(Role.VALIDATION, Role.SITE) & np.isin(self.groups, seen)

    @cached_property
    def gaps(self) -> np.ndarray:
        """From each training photo to the nearest other observation of its class, or 0 where there is none."""
        support, gaps = self.support, np.zeros(len(self.support))
        photos = np.flatnonzero(support.photos(Role.TRAINING))
        for members in (photos[support.labels[photos] == label] for label in np.unique(support.labels[photos])):
            distances, groups = pairwise_distances(support.spaces["global"][members]), self.groups[members]
            gaps[members] = np.ma.array(distances, mask=groups[:, None] == groups).min(1).filled(0)
        return gaps

    @cached_property
    def folds(self) -> np.ndarray:
        """-1 for a row that is never held out. Folds go by the photos' keys, so their names play no part."""
        support, folds = self.support, np.full(len(self.support), -1)
        known, unknown = support.roles == Role.TRAINING, support.roles == Role.UNKNOWN
        shoots = self._grouped(observations.SHOOT_DISTANCE)
        folds[known] = assign_folds(support.labels[known], shoots[known], FOLDS)
        folds[unknown] = np.unique(self.groups[unknown], return_inverse=True)[1] % FOLDS
        return folds

    @cached_property
    def can_hold_out(self) -> bool:
        held_out = self.support.photos(Role.TRAINING) & (self.folds >= 0)
        return len(np.unique(self.groups[held_out])) >= FEWEST_OBSERVATIONS

    def as_served(self, scores: Scores) -> Scores:
        """The rows' scores as the threshold should see them.

        Each view of an item gets the mean of them all, by which `serve-batch --items` decides it. The boxes of one
        picture share a weight of 1, whatever their classes.
        """
        support, values, logits = self.support, scores.values.copy(), scores.logits.copy()
        items: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        for row in np.flatnonzero(scores.weights > 0).tolist():
            if item := item_of(support.names[row]):
                items[item, support.views[row]].append(row)
        for rows in items.values():
            values[rows], logits[rows] = values[rows].mean(), logits[rows].mean(0)
        classes = np.bincount(self._observations[np.unique(self.groups)])[self._observations]
        return Scores(values, logits, scores.weights / classes)

    def held_out_terms(self, head: Head, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that can be held out, and their terms from heads fitted on the other rows with these `weights`."""
        rows, terms = [], []
        for unseen, scored in self._splits():
            rows.append(scored)
            fitted = fit_spaces(head, self.support, weights * ~unseen)
            terms.append(terms_of(fitted, self._as_new(scored)))
        order = np.argsort(np.concatenate(rows))
        return np.concatenate(rows)[order], np.concatenate(terms)[order]

    def _splits(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A mask of the rows that a head must not see, and the rows that it scores."""
        support, folds = self.support, self.folds
        if not self.can_hold_out:
            known = support.roles == Role.TRAINING
            folds = np.where(known, -1, folds)
            for view in np.unique(support.views[known & support.crops]):
                unseen = known & (support.views == view)
                yield unseen, np.flatnonzero(unseen)
        for fold in np.unique(folds[folds >= 0]):
            yield folds == fold, np.flatnonzero((folds == fold) & (support.views == 0))

    def _as_new(self, rows: np.ndarray) -> Support:
        """A photo as it is. An augmented view is moved on, as far from its photo as a new photo would lie."""
        part = self.support[rows]
        if not part.views.any():
            return part
        plain = self.support[self.support.originals[rows]]
        spaces = {name: x + NOVELTY * (part.spaces[name] - x) for name, x in plain.spaces.items() if x.ndim == 2}
        for name, x in spaces.items():
            x *= np.linalg.norm(plain.spaces[name], axis=1, keepdims=True) / np.linalg.norm(x, axis=1, keepdims=True)
        measured = {name: x + NOVELTY * (part.measured[name] - x) for name, x in plain.measured.items()}
        return replace(part, spaces=part.spaces | spaces, measured=measured)
