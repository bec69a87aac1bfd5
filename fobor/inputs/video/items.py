"""The things that pass a fixed camera, each with a few of its best views."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fobor.inputs.photos.boxes import Box, as_box
from fobor.inputs.video.foreground import OUTWARDS, Blob
from fobor.inputs.video.frames import TRIMS, Frame, Item
from fobor.inputs.video.touching import parts_of
from fobor.inputs.video.tracking import STEP, Track, Tracker, centre, size

# The views are chosen from its latest few frames.
VIEWS, CANDIDATES = len(TRIMS), 8
# A view's area may differ from the usual by about this share. Otherwise it has a shadow too many, or lacks a piece.
AREA_CHANGE = 0.2
# An item that stops is decided after this long.
STOP_SECONDS = 1.0


class _View(NamedTuple):
    """`cut_sides` counts the blob's sides that the frame cuts off. `distance` is from the middle of the frame."""

    frame: Frame
    blob: Blob
    cut_sides: int
    distance: float


@dataclass
class _Passage:
    """What is kept of a track until it is decided. `nearest` is its least distance yet from the middle."""

    views: list[_View] = field(default_factory=list)
    nearest: float = np.inf

    def is_ripe(self, track: Track, frame: Frame) -> bool:
        """Take in a frame. No better view is likely once the thing has passed the middle, or has stopped in view."""
        cut_sides, step = int(track.cut_sides(track.box).sum()), STEP * size(track.box).min()
        distance = np.hypot(*centre(track.box) - centre(track.bounds))
        if track.blob and (not self.views or np.hypot(*centre(track.box) - centre(self.views[-1].blob.box)) > step):
            self.views.append(_View(frame, track.blob, cut_sides, distance))
            if len(self.views) > CANDIDATES:
                del self.views[np.argmax([view.cut_sides for view in self.views])]
        self.nearest = min(self.nearest, distance)
        has_passed = distance > self.nearest + step and len(self.views) >= VIEWS
        return track.has_travelled and bool(has_passed or (track.still > STOP_SECONDS and not cut_sides))

    def best(self) -> list[_View]:
        """Views of the usual size among those that are cut least, well spread, with the most central first.

        A frame serves more than once if there are too few.
        """
        fewest = min(view.cut_sides for view in self.views)
        whole = [view for view in self.views if view.cut_sides == fewest]
        areas = np.log([size(view.blob.box).prod() for view in whole])
        is_usual = abs(areas - np.quantile(areas, 0.75 if fewest else 0.5, method="higher")) <= AREA_CHANGE
        usual = sorted((whole[at] for at in np.flatnonzero(is_usual)), key=lambda view: view.distance)
        return [usual[at] for at in np.linspace(0, len(usual) - 1, VIEWS).astype(int)]


class ItemFinder:
    """Is given the frames of one source, whose pictures are small. An item's views have a little over `side` pixels."""

    def __init__(self, side: float) -> None:
        self.side, self.count = side, 0
        self._last: Frame | None = None
        self._passages: dict[Track, _Passage | None] = {}  # None for a track that has been decided

    def see(self, frame: Frame) -> list[Item]:
        """The items that this frame decides."""
        last, self._last = self._last, frame
        if last is None or last.pixels.shape != frame.pixels.shape:
            self.tracker = Tracker(frame.pixels)
        else:
            seconds = max(0, frame.seconds - last.seconds)
            self.tracker.step(frame.pixels, frame.seconds, seconds, frame.number - last.number)
        items = self.end(keeping=self.tracker.tracks)
        for track in self.tracker.tracks:
            if (passage := self._passages.setdefault(track, _Passage())) and passage.is_ripe(track, frame):
                items += self._decide(track, passage)
                self._passages[track] = None
        return items

    def end(self, keeping: Iterable[Track] = ()) -> list[Item]:
        """Decide all the other tracks by the views that they have."""
        ended, items = self._passages, list[Item]()
        self._passages = {track: ended.pop(track) for track in keeping if track in ended}
        for track, passage in ended.items():
            if passage and track.has_travelled:
                items += self._decide(track, passage)
        return items

    def _decide(self, track: Track, passage: _Passage) -> Iterator[Item]:
        """Things that have touched all the way are an item each, if every view shows the same number of them."""
        views = passage.best()
        parts = [parts_of(view.blob) for view in views]
        if len(set(map(len, parts))) > 1:
            parts = [[view.blob.box] for view in views]
        boxes = [[_trimmed(box, trim, track) for box in each] for trim, each in zip(TRIMS, parts, strict=True)]
        crops = [view.frame.crops(each, self.side) for view, each in zip(views, boxes, strict=True)]
        best, times = views[0].frame, (track.first_seen, track.last_seen)
        for box, *pictures in zip(boxes[0], *crops, strict=True):
            self.count += 1
            yield Item(best.path, self.count, best.number, best.seconds, best.time, *times, box, pictures)


def _trimmed(box: np.ndarray, share: float, track: Track) -> Box:
    """Less that share of each side, and as shares of the frame."""
    return as_box(((box - share * OUTWARDS * np.tile(size(box), 2)) / np.tile(track.bounds[2:], 2)).round(4))
