"""Following the foreground's blobs from frame to frame, as in SORT (Bewley et al., 2016), at a constant velocity.

Distances are in a thing's own sizes, so that neither the resolution nor the frame rate matters.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components

from fobor.inputs.video.foreground import OUTWARDS, Blob, Foreground

# A blob can continue a track that was expected within this many sizes of it.
REACH = 1.5
# Blobs are pieces of one thing if they lie where it was expected, with gaps under this share of its size.
GAP = 0.25
# A piece that has had a track of its own covers less than this share of the thing.
PIECE = 0.25
# A thing has moved once it has gone this share of its size.
STEP = 0.15
# A track is given up after this long without a blob, by whether it has travelled.
LOST_SECONDS = {False: 0.2, True: 1.0}
# What stands still joins the background after the first time if it has never travelled, and after the second if it
# has. That second time runs only while something else moves, so a belt may stop for as long as it likes.
FLICKER_SECONDS, PARKED_SECONDS = 3.0, 30.0
FEWEST_FRAMES = 3


def centre(box: np.ndarray) -> np.ndarray:
    return (box[..., :2] + box[..., 2:]) / 2


def size(box: np.ndarray) -> np.ndarray:
    return np.maximum(box[..., 2:] - box[..., :2], 1)


def _boxes(things: Sequence[Blob | Track]) -> np.ndarray:
    return np.array([thing.box for thing in things]).reshape(-1, 4)


def _overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Across and down, for each pair. A gap is negative. [N, 4], [M, 4] -> [N, M, 2]."""
    return np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2])


def _lie_within(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether most of each box lies within each of the others. [N, M]."""
    return _overlaps(boxes, others).clip(0).prod(2) > size(boxes).prod(1)[:, None] / 2


def _around(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def _union(blobs: list[Blob]) -> Blob:
    box = _around(boxes := _boxes(blobs))
    mask = np.zeros(size(box).astype(int)[::-1], np.uint8)
    for blob, (left, top, right, bottom) in zip(blobs, (boxes - np.tile(box[:2], 2)).astype(int), strict=True):
        mask[top:bottom, left:right] |= blob.mask
    return Blob(box, mask)


@dataclass(eq=False)
class Track:
    """One thing. `blob` is None in a frame where it is not seen, or not apart from others, and `box` is then a guess.

    It `has_travelled` once it has gone its own size, which flicker, swaying and changes of light never do.
    `still` counts the seconds since it last moved, and `parked` those of them in which something else moved.
    """

    box: np.ndarray
    bounds: np.ndarray
    first_seen: float
    last_seen: float
    blob: Blob | None
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(2))
    has_travelled: bool = False
    frames: int = 1
    still: float = 0.0
    parked: float = 0.0

    def __post_init__(self) -> None:
        self._start = self._rest = centre(self.box)
        self._largest, self._before = size(self.box), self.box

    def cut_sides(self, box: np.ndarray) -> np.ndarray:
        """Which of a box's four sides lie on the frame's."""
        return np.concatenate([box[:2] <= 1, box[2:] >= self.bounds[2:] - 1])

    def predict(self, frames: int) -> None:
        self._before, self.blob = self.box, None
        self.box = (self.box + frames * np.tile(self.velocity, 2)).clip(0, np.tile(self.bounds[2:], 2))

    def update(self, blob: Blob, frames: int) -> None:
        # A side that is cut off by the frame does not show the motion.
        free = ~(self.cut_sides(self._before) | self.cut_sides(blob.box)).reshape(2, 2)
        moved = ((blob.box - self._before).reshape(2, 2) * free).sum(0) / free.sum(0).clip(1) / frames
        self.velocity += (moved - self.velocity) / min(self.frames, 4)
        self.box, self.blob, self.frames = blob.box, blob, self.frames + 1
        self._largest = np.maximum(self._largest, size(blob.box))

    def hide_in(self, box: np.ndarray) -> None:
        """Go on at the same velocity, but stay within the blob that it shares with others."""
        shift = (box[:2] - self.box[:2]).clip(0) + (box[2:] - self.box[2:]).clip(max=0)
        self.box = (self.box + np.tile(shift, 2)).clip(np.tile(box[:2], 2), np.tile(box[2:], 2))

    def age(self, seconds: float, is_anything_moving: bool) -> None:
        # A large thing need cross only a quarter of the frame.
        unit, place = np.minimum(self._largest, self.bounds[2:] / 4), centre(self.box)
        way, way_before, step = (
            np.hypot(*(x / unit)) for x in (place - self._start, self._rest - self._start, place - self._rest)
        )
        self.has_travelled |= bool(way >= 1 and self.frames >= FEWEST_FRAMES and self.blob)
        self.still, self.parked = self.still + seconds, self.parked + seconds * is_anything_moving
        if step > STEP and (self.has_travelled or way > way_before):
            self._rest, self.still, self.parked = place, 0.0, 0.0

    @property
    def is_background(self) -> bool:
        return self.parked > PARKED_SECONDS if self.has_travelled else self.still > FLICKER_SECONDS


class Tracker:
    """It is made with the first frame's small picture, and is then given each later one."""

    def __init__(self, first: np.ndarray) -> None:
        self.tracks: list[Track] = []
        self.foreground, self.bounds = Foreground(first), np.array([0, 0, first.shape[1], first.shape[0]], float)

    def step(self, pixels: np.ndarray, now: float, seconds: float, frames: int) -> None:
        """The frame comes that many `seconds` and `frames` after the last."""
        for track in self.tracks:
            track.predict(frames)
        self.tracks = [track for track in self.tracks if (track.box[2:] > track.box[:2]).all()]
        blobs, free = self._unshared(self.foreground.blobs(pixels), now)
        blobs = _joined(blobs, free)
        new = dict(enumerate(blobs))
        for row, column in _matches(free, blobs):
            free[row].update(new.pop(column), frames)
            free[row].last_seen = now
        self.tracks = [each for each in self.tracks if now - each.last_seen <= LOST_SECONDS[each.has_travelled]]
        self.tracks += [Track(blob.box, self.bounds, now, now, blob) for blob in new.values()]
        self._drop_pieces()
        for track in self.tracks:
            track.age(seconds, self.foreground.is_moving)
        self.foreground.learn(seconds, (track.box for track in self.tracks if not track.is_background))

    def _unshared(self, blobs: list[Blob], now: float) -> tuple[list[Blob], list[Track]]:
        """Things that were seen apart keep their tracks while they share a blob. Gives the other blobs and tracks."""
        travelled, alone, hidden = [track for track in self.tracks if track.has_travelled], [], set()
        for blob, inside in zip(blobs, _lie_within(_boxes(travelled), _boxes(blobs)).T, strict=True):
            if inside.sum() < 2:
                alone.append(blob)
                continue
            for track in compress(travelled, inside):
                track.hide_in(blob.box)
                track.last_seen = now
                hidden.add(track)
        return alone, [track for track in self.tracks if track not in hidden]

    def _drop_pieces(self) -> None:
        """A small thing that lies on or right beside another, and moves with it, is a piece of it."""
        tracks, boxes = self.tracks.copy(), _boxes(self.tracks)
        areas, around = size(boxes).prod(1), boxes + GAP * size(boxes).min(1, keepdims=True) * OUTWARDS
        for row, column in np.argwhere(_lie_within(boxes, around) & (areas[:, None] < PIECE * areas)):
            piece, whole = tracks[row], tracks[column]
            moves_with = np.hypot(*piece.velocity - whole.velocity) < np.hypot(*whole.velocity) / 2
            if moves_with and piece in self.tracks and not piece.cut_sides(piece.box).any():
                whole.box, piece.has_travelled = _around(_boxes([whole, piece])), False
                self.tracks.remove(piece)


def _matches(tracks: list[Track], blobs: list[Blob]) -> list[tuple[int, int]]:
    """The pairs whose sides are nearest in all. A track that has travelled comes before a new one."""
    expected, seen = _boxes(tracks)[:, None], _boxes(blobs)
    distances = abs(seen - expected).sum(2) / np.maximum(size(seen), size(expected)).sum(2)
    preferred = np.array([track.has_travelled for track in tracks])[:, None] / 2
    pairs = zip(*linear_sum_assignment(np.where(distances < REACH, distances - preferred, REACH)), strict=True)
    return [pair for pair in pairs if distances[pair] < REACH]


def _joined(blobs: list[Blob], tracks: list[Track]) -> list[Blob]:
    """With the pieces of each thing as one blob. A blob that lies where another thing was expected is no piece."""
    boxes, expected = _boxes(blobs), _boxes(tracks)
    places, areas = _lie_within(boxes, expected), size(boxes).prod(1)
    shared_size = (places * size(expected).max(1)).max(1, initial=0)
    is_near = (places @ places.T) & (-_overlaps(boxes, boxes).min(2) < GAP * shared_size)
    is_another = (places & np.array([track.has_travelled for track in tracks], bool)) @ ~places.T
    is_piece = (is_near | _lie_within(boxes, boxes)) & ~is_another & (areas[:, None] <= areas)
    if is_piece.sum() == len(blobs):  # each is a piece only of itself
        return blobs
    count, things = connected_components(is_piece, directed=False)
    return [_union([*compress(blobs, things == thing)]) for thing in range(count)]
