"""The photos that an export fits on, and their way into a support set."""

import heapq
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import starmap
from operator import add

import numpy as np

from fobor.calib.shaping import clip_levels
from fobor.calib.support import Entry, Role, Support
from fobor.errors import check
from fobor.export.options import ExportOptions
from fobor.export.turned_views import TRIED_PHOTOS, useful_turns
from fobor.head.forward import Head, term_inputs
from fobor.head.ops import NUMPY
from fobor.head.spec import UNKNOWN
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.walk import Walk
from fobor.runtime.engines.base import Outputs
from fobor.runtime.feature_store import FeatureStore
from fobor.system.progress import log
from fobor.system.wording import counted
from fobor.teaching.augment import with_views
from fobor.teaching.encoding import rows_of, store_of, view_of
from fobor.teaching.photos import read_photos, short_name
from fobor.teaching.still_frames import StillFrames
from fobor.teaching.synthetic import synthetic_pictures
from fobor.toolkit.model import Model, Shot


def entry_of(shot: Shot) -> Entry:
    role = Role.UNKNOWN if shot.unknown else Role.VALIDATION if shot.val else Role.TRAINING
    return Entry(shot.key, shot.name, UNKNOWN if shot.unknown else shot.label, role)


@dataclass(frozen=True)
class Sources:
    """`rows` are the photos, without views. `pixels` gives one by its key, and `folds` its prompts' fold."""

    rows: Sequence[Entry]
    pixels: Callable[[str], np.ndarray]
    folds: Mapping[str, int]

    @classmethod
    def of(cls, model: Model, preprocessing: Preprocessing, unknown: Walk, most: int) -> Sources:
        """The model's photos and those under `unknown`, up to `most` a class, and the synthetic pictures."""
        shots = {shot.key: shot for shot in model.manifest.shots}
        held, paths = synthetic_pictures(preprocessing.side), list(unknown)
        photos = heapq.nsmallest(most, read_photos(paths, preprocessing), key=lambda photo: photo.key)
        check(bool(photos) or not unknown.paths, "the --unknown folders hold no readable photo.")
        for key, photo in {photo.key: photo for photo in photos}.items():
            path = paths[photo.number]
            if key not in shots:
                held[Entry(key, short_name(path), role=Role.UNKNOWN)] = photo.pixels
            elif not shots[key].unknown:
                log.warning("Left out %s: it is the known photo %s.", os.fspath(path), shots[key].name)
        by_key = {row.key: pixels for row, pixels in held.items()}
        return cls(
            [*map(entry_of, shots.values()), *held],
            lambda key: by_key[key] if key in by_key else model.pixels(shots[key], preprocessing.margin),
            {key: shot.fold for key, shot in shots.items()},
        ).capped(most)

    def capped(self, most: int) -> Sources:
        """With at most that many photos of a class in each role, chosen by their keys and so in effect at random.

        Of the frames of a scene that stood still, only one is kept.
        """
        kinds: defaultdict[tuple[int, int], list[Entry]] = defaultdict(list)
        still, repeats = StillFrames(), 0
        for row in sorted(self.rows):
            if len(kept := kinds[row.label, row.role]) < most:
                if still.repeats(row, self.pixels(row.key)):
                    repeats += 1
                else:
                    kept.append(row)
        rows = [row for members in kinds.values() for row in members]
        if repeats:
            log.info("Left out %s, since a still scene counts once.", counted(repeats, "repeat"))
        if spare := len(self.rows) - len(rows) - repeats:
            log.info("Left out %s, since a bundle keeps %d a class.", counted(spare, "photo"), most)
        return replace(self, rows=rows)

    def including(self, pictures: Mapping[str, np.ndarray]) -> Sources:
        """With more pixels to be had, by these keys."""
        return replace(self, pixels=lambda key: pictures[key] if key in pictures else self.pixels(key))

    def store(self, encoder_id: str, encode: Callable[[Iterable[np.ndarray]], Iterable[Outputs]]) -> FeatureStore:
        return store_of(encoder_id, encode, self.pixels)

    def known(self, count: int) -> list[Entry]:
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
        views = [view_of(row) for row in self.rows if row.role == Role.TRAINING]
        activations = np.concatenate([features["pooled"][:, 0] for features in store.batches(views)])
        check(
            options.ash is None or bool(activations.min() >= 0),
            "ASH needs activations that are never negative, and this backbone's are signed. Use --react.",
        )
        levels = clip_levels(activations, options.react, options.react_level, options.bats)
        return replace(head, model=replace(head.model, **{name: x.astype(np.float32) for name, x in levels.items()}))

    def support(self, head: Head, store: FeatureStore, fold_texts: np.ndarray | None) -> Support:
        """Of all the photos, and for a head that learns, their augmented views."""
        measure = partial(self.measured, head, store, fold_texts)
        if not head.learns:
            return measure(self.rows)
        support = measure(with_views(self.rows))
        turns = useful_turns(support, self.known(TRIED_PHOTOS), measure)
        if not turns:
            return support
        log.info("The photos look the same when turned, so turned views of them are learned too.")
        return support + measure([row for row in with_views(self.rows, turns) if row.view in turns])

    def measured(
        self, head: Head, store: FeatureStore, fold_texts: np.ndarray | None, rows: Sequence[Entry]
    ) -> Support:
        """Those rows, each measured by prompts that were tuned without its photo."""
        by_prompts: defaultdict[int, list[Entry]] = defaultdict(list)
        for row in rows:
            fold = self.folds.get(row.key, -1)
            by_prompts[-1 if fold_texts is None or fold < 0 else fold % len(fold_texts)].append(row)
        store.fill([*map(view_of, rows)])
        embeddings: list[np.ndarray] = []

        def features_of(members: list[Entry]) -> Iterator[Outputs]:
            for features in store.batches([*map(view_of, members)]):
                embeddings.append(term_inputs(NUMPY, head, features).embedding)
                yield features

        def part(fold: int, members: list[Entry]) -> Support:
            text = head.model.text if fold_texts is None or fold < 0 else fold_texts[fold]
            return rows_of(members, features_of(members), replace(head, model=replace(head.model, text=text)))

        support = reduce(add, starmap(part, by_prompts.items()))
        folds = np.array([fold for fold, members in by_prompts.items() for _ in members])
        if fold_texts is not None and "prompt" in support.measured and (held_out := folds >= 0).any():
            # Tuning shifts a prompt's fit to all photos alike, and by another amount in each fold.
            mean = np.concatenate(embeddings)[support.roles == Role.TRAINING].mean(0)
            support.measured["prompt"][held_out] += ((head.model.text - fold_texts) @ mean)[folds[held_out]]
        return support
