"""The support set: the features of the photos that a detector is fitted on. It holds no photo."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from fobor.head.forward import Head
from fobor.head.spec import UNKNOWN, Arrays
from fobor.head.terms import TERMS
from fobor.inputs.photos.light import light_ranges

# What a bundle stores of it. The first counts photos of one class in one role.
MAX_PHOTOS_A_CLASS = 512
MAX_BYTES = 128 * 10**6
# The numbers of a photo's augmented views: crops in other light, and the photo turned or mirrored.
CROPS, TURNS = (1, 2, 3), (4, 5, 6)
# The `correction` of an example of an unknown that the bundle labelled itself. Such rows are the first to make way.
GUESSED = -1


class Role(IntEnum):
    TRAINING = 0
    VALIDATION = 1  # a known photo that only sets the threshold
    SITE = 2  # the same, from `calibrate`
    UNKNOWN = 3  # an example of an unknown
    SYNTHETIC = 4  # a blank frame, noise or a pattern, which is learned from as an unknown
    SYNTHETIC_TEST = 5  # the same, but only tried on the finished detector


KNOWN_ROLES = (Role.TRAINING, Role.VALIDATION, Role.SITE)
SYNTHETIC_ROLES = (Role.SYNTHETIC, Role.SYNTHETIC_TEST)


class Entry(NamedTuple):
    """One row of a support set. `key` names a photo's pixels, and `view` is 0 for the photo itself.

    `lesson` counts the calls of `teach` up to the one that brought the photo, and is 0 for those from the model.
    A `correction` of 1 marks a taught photo that the bundle got wrong until then, or that it was in doubt about.
    """

    key: str
    name: str
    label: int = UNKNOWN
    role: int = Role.TRAINING
    view: int = 0
    lesson: int = 0
    correction: int = 0


@dataclass(frozen=True)
class Support:
    """A column for each field of `Entry`, and two kinds of array with as many rows.

    `spaces` hold the features that photos are compared by. `measured` holds the values of the terms that need no
    fitting, since the patch features that they come from are too large to keep. A plain score has its `logits` there,
    and a bundle's support set each photo's `light`.
    """

    keys: np.ndarray
    names: np.ndarray
    labels: np.ndarray
    roles: np.ndarray
    views: np.ndarray
    lessons: np.ndarray
    corrections: np.ndarray
    spaces: Arrays
    measured: Arrays

    @classmethod
    def of(cls, rows: Sequence[Entry], spaces: Arrays, measured: Arrays) -> Support:
        keys, names, *numbers = zip(*rows, strict=True)
        return cls._of_columns([np.array(keys), np.array(names, object), *np.array(numbers)], spaces, measured)

    @classmethod
    def _of_columns(cls, columns: Iterable[np.ndarray], spaces: Arrays, measured: Arrays) -> Support:
        keys, names, labels, roles, views, lessons, corrections = columns
        return cls(keys, names, labels, roles, views, lessons, corrections, spaces, measured)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: np.ndarray) -> Support:
        spaces, measured = ({name: x[rows] for name, x in arrays.items()} for arrays in (self.spaces, self.measured))
        return self._of_columns((column[rows] for column in self._columns), spaces, measured)

    def __add__(self, other: Support) -> Support:
        spaces = {name: np.concatenate([x, other.spaces[name]]) for name, x in self.spaces.items()}
        measured = {name: np.concatenate([x, other.measured[name]]) for name, x in self.measured.items()}
        return self._of_columns(map(np.concatenate, zip(self._columns, other._columns, strict=True)), spaces, measured)

    @property
    def _columns(self) -> tuple[np.ndarray, ...]:
        return self.keys, self.names, self.labels, self.roles, self.views, self.lessons, self.corrections

    def photos(self, *roles: Role) -> np.ndarray:
        """A mask of the photos in these roles, without their augmented copies."""
        return np.isin(self.roles, roles) & (self.views == 0)

    @property
    def guessed(self) -> np.ndarray:
        return self.corrections == GUESSED

    @property
    def examples(self) -> np.ndarray:
        """A mask of the examples of unknowns that a person gave. Guessed ones are no measure of how many pass."""
        return self.photos(Role.UNKNOWN) & ~self.guessed

    @property
    def crops(self) -> np.ndarray:
        return np.isin(self.views, CROPS)

    @property
    def originals(self) -> np.ndarray:
        """For each row of an ordered support set, the row of the photo that it is a view of."""
        plain = self.views == 0
        return np.flatnonzero(plain)[np.cumsum(plain) - 1]

    def in_file_order(self, *roles: Role) -> np.ndarray:
        """The rows of the photos in these roles, lesson by lesson and in the order of their numbered names."""
        rows = np.flatnonzero(self.photos(*roles))
        return np.array(sorted(rows, key=lambda row: (self.lessons[row], len(self.names[row]), self.names[row])), int)

    def ordered(self) -> Support:
        """By the pixels' keys, so that nothing depends on the files' names or order. A photo's copies follow it."""
        return self[np.lexsort((self.views, self.keys, self.roles))]

    def of_classes(self, kept: Iterable[int]) -> Support:
        """Without the photos of other classes. The kept ones are numbered afresh, in the order given."""
        numbers = {UNKNOWN: UNKNOWN} | {label: number for number, label in enumerate(kept)}
        part = self[np.isin(self.labels, list(numbers))]
        return replace(part, labels=np.array([numbers[label] for label in part.labels], int))

    def offering(self, head: Head) -> Head:
        """The head with each term that this support set has values for, even those that its last fit left out."""
        terms = tuple(name for name, term in TERMS.items() if name in self.measured or term.space in self.spaces)
        return replace(head, spec=replace(head.spec, terms=terms))

    def light_ranges(self, classes: int) -> tuple[tuple[float, ...], ...]:
        """Empty unless every class has photos, which a classifier's need not."""
        known = self.photos(*KNOWN_ROLES) & (self.labels >= 0)
        is_whole = len(np.unique(self.labels[known])) == classes
        return light_ranges(self.measured["light"][known], self.labels[known], classes) if is_whole else ()

    def bounded(self) -> Support:
        """Within the limits. Classes give up photos evenly, and augmented copies go before photos do."""
        ordered = self.ordered()
        plain = ordered.views == 0
        ranks = ordered[plain]._places_in_queue()[np.cumsum(plain) - 1]
        row_bytes = sum(2 * x[0].size for x in self.spaces.values()) + sum(x[0].nbytes for x in self.measured.values())
        room = MAX_BYTES // (row_bytes + 256)  # a row's name and numbers take about that much
        within = np.flatnonzero(ranks < MAX_PHOTOS_A_CLASS)
        by_need = within[np.lexsort((ranks[within], ~plain[within]))]
        return ordered[np.sort(by_need[:room])]

    def _places_in_queue(self) -> np.ndarray:
        """Each photo's place in its class's queue, where the model's photos and taught ones alternate.

        Of the taught ones, corrections come first, and then the newest.
        """
        ranks = np.zeros(len(self), int)
        for kind in np.unique(kinds := self.labels * len(Role) + self.roles):
            members = np.flatnonzero(kinds == kind)
            members = members[np.lexsort((-self.lessons[members], -self.corrections[members]))]
            taught = self.lessons[members] > 0
            places = np.where(taught, np.cumsum(taught), np.cumsum(~taught))
            ranks[members[np.argsort(places, kind="stable")]] = np.arange(len(members))
        return ranks

    def to_bytes(self) -> bytes:
        """As a safetensors file. The features are stored in half precision."""
        tensors = {f"spaces.{name}": x.astype(np.float16) for name, x in self.spaces.items()}
        tensors |= {f"measured.{name}": np.ascontiguousarray(x) for name, x in self.measured.items()}
        return save(tensors, {"rows": json.dumps(list(zip(*(c.tolist() for c in self._columns), strict=True)))})

    @classmethod
    def load(cls, path: Path) -> Support:
        with safe_open(path, "numpy") as file:
            names = sorted(file.keys())
            spaces, measured = (
                {n.removeprefix(part): file.get_tensor(n).astype(np.float32) for n in names if n.startswith(part)}
                for part in ("spaces.", "measured.")
            )
            return cls.of(json.loads(file.metadata()["rows"]), spaces, measured)
