"""A site's unlabelled photos. Each is encoded once, and its features wait in the cache for whatever is asked next."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from fobor.calib.calibration import Scores
from fobor.calib.fit import scores_of
from fobor.calib.support import Entry, Support
from fobor.errors import check
from fobor.head.forward import Head
from fobor.inputs.photos.light import light_of
from fobor.runtime.engines.base import Outputs
from fobor.runtime.feature_store import VIEWS_AT_ONCE
from fobor.serving.stamps import stamp_of
from fobor.system import cache
from fobor.system.progress import progress
from fobor.teaching.encoding import BundleEncoder, rows_of, store_of, view_of
from fobor.teaching.photos import read_photos, short_name
from fobor.teaching.still_frames import StillFrames

SECTION = "site"


class Site:
    """The distinct `photos` among some files, which have their `numbers` by key once `score` has read them.

    `done` is the share of the present `score` that is done, for another thread to show. Setting `stop` ends it.
    An `offered` head is one with all the terms that a support set has values for.
    """

    def __init__(self, encoder: BundleEncoder, paths: Sequence[str], workers: int | None = None) -> None:
        self.photos: list[Entry] = []
        self.numbers: dict[str, int] = {}
        self.paths, self.done, self.stop = paths, 0.0, threading.Event()
        self._files: dict[str, tuple[str, str]] = {}
        self._lights: list[np.ndarray] = []
        self._fresh: dict[str, np.ndarray] = {}
        self._preprocessing, self._workers = encoder.bundle.manifest.preprocessing, workers
        self._store = replace(store_of(encoder.id, encoder.engines.map, self._pixels), section=SECTION)

    @property
    def lights(self) -> np.ndarray:
        return np.array(self._lights)

    def file(self, key: str) -> str | None:
        """A photo's path, unless the file has changed since it was read."""
        path, stamp = self._files.get(key, (None, None))
        return path if path and stamp_of(path) == stamp else None

    def score(self, offered: Head, head: Head, learned: Support) -> tuple[np.ndarray, Scores]:
        """The numbers of the photos that no person has put in the `learned` support set, and their scores."""
        self.done, parts, held = 0.0, [], set(learned.keys[~learned.guessed])
        every = progress(range(len(self.photos)), "Scoring", "photos") if self.photos else self._read()
        for some in batched((n for n in every if self.photos[n].key not in held), VIEWS_AT_ONCE, strict=False):
            check(not self.stop.is_set(), "the scoring was stopped.")
            scores = scores_of(head, self.rows(offered, some))
            parts.append((some, scores.values, scores.logits))
            self.done = max(self.done, some[-1] / len(self.paths))
            self._fresh.clear()
        if not parts:
            return np.zeros(0, int), Scores.blank(0, head.spec.classes)
        numbers, values, logits = map(np.concatenate, zip(*parts, strict=True))
        return numbers, Scores(values, logits, np.ones(len(values)))

    def rows(self, offered: Head, numbers: Sequence[int] | np.ndarray) -> Support:
        """Those photos as rows of a support set, with no labels yet."""
        entries = [self.photos[number] for number in numbers]
        rows = rows_of(entries, map(self.features, batched(entries, VIEWS_AT_ONCE, strict=False)), offered)
        return replace(rows, measured=rows.measured | {"light": np.stack([self._lights[n] for n in numbers])})

    def features(self, entries: Sequence[Entry]) -> Outputs:
        return self._store([*map(view_of, entries)])

    def _read(self) -> Iterator[int]:
        """Copies of a photo, and more frames of a scene that stood still, are left out."""
        cache.prune(SECTION)
        still = StillFrames()
        for photo in read_photos(self.paths, self._preprocessing, self._workers, "Scoring"):
            path, self.done = self.paths[photo.number], photo.number / len(self.paths)
            entry = Entry(photo.key, short_name(path))
            if photo.key not in self.numbers and not still.repeats(entry, photo.pixels):
                self._files[photo.key], self._fresh[photo.key] = (path, stamp_of(path)), photo.pixels
                self._lights.append(light_of(photo.pixels))
                self.photos.append(entry)
                self.numbers[photo.key] = len(self.photos) - 1
                yield len(self.photos) - 1
        check(bool(self.photos), f"none of the photos, such as {self.paths[0]}, can be read.")

    def _pixels(self, key: str) -> np.ndarray:
        """A photo is read again only if the cache has lost its features."""
        if key in self._fresh:
            return self._fresh[key]
        found = [photo for photo in read_photos([self._files[key][0]], self._preprocessing, 1) if photo.key == key]
        check(bool(found), f"{self._files[key][0]} has changed since it was scored. Run the command again.")
        return found[0].pixels
