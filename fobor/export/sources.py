"""The photos that an export fits on, and their way into a support set."""

import heapq
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from fobor.calib.shaping import clip_levels
from fobor.calib.support import Role, Row, Support
from fobor.errors import check
from fobor.export.options import ExportOptions
from fobor.head.forward import Head
from fobor.head.scores import SCORES
from fobor.head.spec import UNKNOWN
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.walk import Walk
from fobor.runtime.engines.base import Outputs
from fobor.runtime.feature_store import FeatureStore, View
from fobor.system.progress import log
from fobor.teaching.augment import augment, with_views
from fobor.teaching.encode import stored_features, support_of, view_of
from fobor.teaching.photos import read_photos, short_name
from fobor.teaching.synthetic import synthetic_pictures
from fobor.toolkit.model import Model, Shot

# Near copies are sought among all the photos of a class, which takes the square of their number.
MOST_A_CLASS = 2048


def row_of(shot: Shot) -> Row:
    role = Role.UNKNOWN if shot.unknown else Role.VALIDATION if shot.val else Role.TRAINING
    return Row(shot.key, shot.name, UNKNOWN if shot.unknown else shot.label, role)


@dataclass(frozen=True)
class Sources:
    """`rows` are the photos, without views. `pixels` gives one by its key, and `folds` its prompts' fold."""

    rows: Sequence[Row]
    pixels: Callable[[str], np.ndarray]
    folds: Mapping[str, int]

    @classmethod
    def of(cls, model: Model, preprocessing: Preprocessing, unknown: Walk) -> Sources:
        """The model's photos, the examples of unknowns under `unknown`, and the synthetic pictures."""
        shots = {shot.key: shot for shot in model.manifest.shots}
        held, paths = synthetic_pictures(preprocessing.side), list(unknown)
        photos = heapq.nsmallest(MOST_A_CLASS, read_photos(paths, preprocessing), key=lambda photo: photo.key)
        check(bool(photos) or not unknown.paths, "the --unknown folders hold no readable photo.")
        for key, photo in {photo.key: photo for photo in photos}.items():
            path = paths[photo.number]
            if key not in shots:
                held[Row(key, short_name(path), role=Role.UNKNOWN)] = photo.pixels
            elif not shots[key].unknown:
                log.warning("Left out %s: it is the known photo %s.", os.fspath(path), shots[key].name)
        by_key = {row.key: pixels for row, pixels in held.items()}
        return cls(
            [*map(row_of, shots.values()), *held],
            lambda key: by_key[key] if key in by_key else model.pixels(shots[key], preprocessing.margin),
            {key: shot.fold for key, shot in shots.items()},
        ).capped(MOST_A_CLASS)

    def capped(self, most: int) -> Sources:
        """With at most that many photos of a class in each role, chosen by their keys and so in effect at random."""
        kinds: defaultdict[tuple[int, int], list[Row]] = defaultdict(list)
        for row in sorted(self.rows):
            kinds[row.label, row.role].append(row)
        if large := sum(len(members) > most for members in kinds.values()):
            log.info("%d classes have over %d photos, so a sample of that many is used.", large, most)
        return replace(self, rows=[row for members in kinds.values() for row in members[:most]])

    def including(self, pictures: Mapping[str, np.ndarray]) -> Sources:
        """With more pixels to be had, by these keys."""
        return replace(self, pixels=lambda key: pictures[key] if key in pictures else self.pixels(key))

    def store(self, encoder_id: str, encode: Callable[[Iterable[np.ndarray]], Iterable[Outputs]]) -> FeatureStore:
        def views(wanted: Sequence[View]) -> Iterator[np.ndarray]:
            return (augment(self.pixels(key), key, int(view)) for key, view in wanted)

        return FeatureStore(encoder_id, lambda wanted: encode(views(wanted)))

    def known(self, count: int) -> list[Row]:
        """Up to `count` training photos, from all classes in turn."""
        turns: defaultdict[int, int] = defaultdict(int)
        placed = []
        for row in sorted(row for row in self.rows if row.role == Role.TRAINING):
            turns[row.label] += 1
            placed.append((turns[row.label], row))
        return [row for _, row in sorted(placed)[:count]]

    def clipped(self, head: Head, store: FeatureStore, options: ExportOptions) -> Head:
        """The head with the levels at which ReAct and BATS clip, from the training photos' activations."""
        if not options.shapes:
            return head
        rows = [row for row in self.rows if row.role == Role.TRAINING]
        store.fill(list(map(view_of, rows)))
        activations = np.concatenate([features["pooled"][:, 0] for features in stored_features(store, rows)])
        check(
            options.ash is None or bool(activations.min() >= 0),
            "ASH needs activations that are never negative, and this backbone's are signed. Use --react.",
        )
        levels = clip_levels(activations, options.react, options.react_level, options.bats)
        return Head.of(head.spec, head.tensors | {name: x.astype(np.float32) for name, x in levels.items()})

    def support(
        self, head: Head, store: FeatureStore, fold_texts: np.ndarray | None, rows: Sequence[Row] | None = None
    ) -> Support:
        """Of `rows`, or of all the photos with their views. Each is measured by prompts that have not seen it."""
        if rows is None:
            rows = with_views(self.rows) if SCORES[head.spec.score].weighted else self.rows
        store.fill(list(map(view_of, rows)))
        by_prompts: defaultdict[int, list[Row]] = defaultdict(list)
        for row in rows:
            fold = self.folds.get(row.key, -1)
            by_prompts[-1 if fold_texts is None or fold < 0 else fold % len(fold_texts)].append(row)

        def part(fold: int, members: list[Row]) -> Support:
            text = {} if fold_texts is None or fold < 0 else {"text": fold_texts[fold]}
            return support_of(
                members, stored_features(store, members), Head.of(head.spec, head.tensors | text), head.spec.terms
            )

        return reduce(add, (part(fold, members) for fold, members in by_prompts.items()))
