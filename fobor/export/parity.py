"""Export's check: the bundle beside the plain float32 model, in verdicts.

Rounding and token merging move every feature a little, and that does no harm in itself, since the head is fitted on
the moved features. So one small detector is fitted on each encoder, and the two are given the same photos.
"""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import torch

from fobor.calib.calibration import Goal
from fobor.calib.fit import fit, scores_of
from fobor.calib.support import Entry, Role
from fobor.export.sources import Sources
from fobor.head.forward import Head
from fobor.head.spec import UNKNOWN
from fobor.network.encoder import Encoder
from fobor.runtime.engines.base import CPU_BATCH, Outputs
from fobor.runtime.feature_store import FeatureStore
from fobor.system.wording import counted
from fobor.teaching.augment import SMALL_CLASS, with_views

KNOWN_PHOTOS, KNOWN_CLASSES, STAND_INS = 21, 3, 12
# The sides of the pasted squares, as shares of the photo's. The smaller ones lie near the threshold.
PASTED_SIDES = (0.15, 0.7)
# Verdicts suffer where the bundle's extra mistakes pass this many standard errors of McNemar's test (1947).
SIGNIFICANCE = 2.0
MOST_CHANGED = 1 / 3


@dataclass(frozen=True)
class Parity:
    """Of `photos`, `changed` get another verdict or label: `worse` a wrong one for a right, `better` the reverse."""

    photos: int
    changed: int
    worse: int
    better: int

    @property
    def holds(self) -> bool:
        suffers = self.worse - self.better > SIGNIFICANCE * math.sqrt(self.worse + self.better)
        return not suffers and self.changed - self.better <= MOST_CHANGED * self.photos

    def __str__(self) -> str:
        return (
            f"a trial on {self.photos} known and altered photos changes {counted(self.changed, 'verdict')}, "
            f"{self.worse} for the worse and {self.better} for the better"
        )


@torch.no_grad()
def run_encoder(encoder: Encoder, photos: Iterable[np.ndarray]) -> Iterator[Outputs]:
    for batch in batched(photos, CPU_BATCH, strict=False):
        yield {name: x.numpy() for name, x in encoder(torch.from_numpy(np.stack(batch))).items()}


@dataclass(frozen=True)
class Trial:
    """A few known photos to fit on, and stand-ins for unknown ones, which `sources` has the pixels of."""

    sources: Sources
    known: list[Entry]
    stand_ins: list[Entry]

    @classmethod
    def of(cls, sources: Sources, head: Head) -> Trial:
        known, others = sources.known(KNOWN_PHOTOS), []
        if head.learns:  # its photos make it, so the classes that are left out are truly unknown
            sizes = Counter(row.label for row in sources.rows if row.role == Role.TRAINING)
            labels = {label for label, _ in sorted(sizes.items(), key=lambda size: (-size[1], size[0]))[:KNOWN_CLASSES]}
            inside, outside = ([r for r in sources.rows if (r.label in labels) == kept] for kept in (True, False))
            known = replace(sources, rows=inside).known(KNOWN_PHOTOS)
            others = [row._replace(label=UNKNOWN) for row in replace(sources, rows=outside).known(STAND_INS // 2)]
        pasted = {}
        for number, share in enumerate(np.linspace(*PASTED_SIDES, STAND_INS - len(others))):
            key = known[number % len(known)].key
            pasted[f"{key} pasted {share:.3f}"] = cut_and_paste(sources.pixels(key), share, key)
        return cls(sources.including(pasted), known, others + [Entry(key, key) for key in pasted])

    def compare(self, head: Head, shipped: FeatureStore, reference: FeatureStore) -> Parity:
        ours, theirs = (self._answers(head, store) for store in (shipped, reference))
        truths = {row.key: row.label for row in self.known}
        changed = worse = better = 0
        for photo in ours.keys() & theirs.keys():
            # A classifier's photos have no labels, so there the reference's answer counts as right.
            truth = UNKNOWN if photo[0] not in truths else theirs[photo] if truths[photo[0]] < 0 else truths[photo[0]]
            if ours[photo] != theirs[photo]:
                changed, worse, better = changed + 1, worse + (theirs[photo] == truth), better + (ours[photo] == truth)
        return Parity(len(ours.keys() & theirs.keys()), changed, worse, better)

    def _answers(self, head: Head, store: FeatureStore) -> dict[tuple[str, int], int]:
        """The label that each view of a photo gets, or UNKNOWN. The known ones are held out."""
        rows, labels = self.known, list(range(head.spec.classes))
        sizes = Counter(row.label for row in self.known)
        if head.learns:
            rows = [row for row in with_views(rows) if not row.view or sizes[row.label] < SMALL_CLASS]
        support, tried = (self.sources.measured(head, store, None, part) for part in (rows, self.stand_ins))
        if head.learns:
            labels = sorted(sizes)
            support, head = support.of_classes(labels), head.of_classes(labels)
        classes = tuple(map(str, labels))
        fitted = fit(support, head, classes, Goal(), keep_outliers=True)
        held_out = fitted.support[fitted.known], fitted.scores[fitted.known]
        answers: dict[tuple[str, int], int] = {}
        for part, scores in (held_out, (tried, scores_of(fitted.head, tried))):
            given = np.where(fitted.calibration.passes(scores, classes), np.array(labels)[scores.labels], UNKNOWN)
            answers |= zip(zip(part.keys.tolist(), part.views.tolist(), strict=True), given.tolist(), strict=True)
        return answers


def cut_and_paste(pixels: np.ndarray, share: float, seed: str) -> np.ndarray:
    """A square of the photo, turned and pasted elsewhere on it, as CutPaste (Li et al., 2021) makes a defect."""
    side, draw = max(1, round(share * len(pixels))), random.Random(f"{seed} {share}")
    source, target = (tuple(slice(at := draw.randint(0, len(pixels) - side), at + side) for _ in "yx") for _ in "st")
    altered = pixels.copy()
    altered[target] = np.rot90(pixels[source])
    return altered
