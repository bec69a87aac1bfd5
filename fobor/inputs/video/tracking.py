"""Following the foreground's blobs from frame to frame, as in SORT (Bewley et al., 2016), at a constant velocity.

Distances are in a thing's own sizes, so that neither the resolution nor the frame rate matters.
"""

from dataclasses import dataclass, field
from itertools import permutations

import numpy as np
from scipy.optimize import linear_sum_assignment

from fobor.inputs.video.foreground import OUTWARDS, Blob, Foreground

# A blob can continue a track that was expected within this many sizes of it.
REACH = 1.5
# Blobs are pieces of one thing if they lie where it was expected, with gaps under this share of its size.
GAP = 0.25
# A piece that has had a track of its own covers less than this share of the thing.
PIECE = 0.25
# A thing has moved once it has gone this share of its size.
STEP = 0.15
# A track is given up after this long without a blob.
LOST_SECONDS = 1.0
# What stands still joins the background after the first time if it has never travelled, and after the second if it
# has. That second time runs only while something else moves, so a belt may stop for as long as it likes.
FLICKER_SECONDS, PARKED_SECONDS = 3.0, 30.0
FEWEST_FRAMES = 3


def centre(box: np.ndarray) -> np.ndarray:
    return (box[:2] + box[2:]) / 2


def size(box: np.ndarray) -> np.ndarray:
    return np.maximum(box[2:] - box[:2], 1)


def _share_within(box: np.ndarray, other: np.ndarray) -> float:
    overlap = np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2])
    return float(overlap.clip(0).prod() / size(box).prod())


def _union(blobs: list[Blob]) -> Blob:
    if len(blobs) == 1:
        return blobs[0]
    boxes = np.array([blob.box for blob in blobs], int)
    start, end = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    mask = np.zeros((end - start)[::-1], np.uint8)
    for blob, (left, top, right, bottom) in zip(blobs, boxes - np.tile(start, 2), strict=True):
        mask[top:bottom, left:right] |= blob.mask
    return Blob(np.concatenate([start, end]).astype(float), mask)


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

    def distance(self, box: np.ndarray) -> float:
        """How far the box's sides are from where this thing's were expected."""
        return float(np.abs(box - self.box).sum() / np.maximum(size(box), size(self.box)).sum())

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

    def is_piece_of(self, other: Track) -> bool:
        """Whether it is a small thing on or right beside the other, and moves with it."""
        margin, speed = GAP * size(other.box).min(), np.hypot(*other.velocity)
        return bool(
            size(self.box).prod() < PIECE * size(other.box).prod()
            and np.hypot(*self.velocity - other.velocity) < speed / 2
            and _share_within(self.box, other.box + margin * OUTWARDS) > 0.5
            and not self.cut_sides(self.box).any()
        )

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
        blobs, free = (
            self.foreground.blobs(pixels),
            [track for track in self.tracks if (track.box[2:] > track.box[:2]).all()],
        )
        self.tracks = free.copy()

        # Things that were seen apart keep their own tracks while they touch or hide one another.
        for blob in blobs.copy():
            inside = [track for track in free if _share_within(track.box, blob.box) > 0.5]
            if len(sharing := [track for track in inside if track.has_travelled]) > 1:
                blobs, free = [each for each in blobs if each is not blob], [t for t in free if t not in sharing]
                for track in sharing:
                    track.hide_in(blob.box)
                    track.last_seen = now
        blobs = self._joined(blobs, free)
        costs = np.array([[track.distance(blob.box) for blob in blobs] for track in free]).reshape(
            len(free), len(blobs)
        )
        costs = np.minimum(costs, REACH) - 0.5 * np.array([track.has_travelled for track in free])[:, None] * (
            costs < REACH
        )
        new = dict(enumerate(blobs))
        for row, column in zip(*linear_sum_assignment(costs), strict=True):
            if costs[row, column] < REACH:
                free[row].update(new.pop(column), frames)
                free[row].last_seen = now
        self.tracks = [t for t in self.tracks if now - t.last_seen <= LOST_SECONDS * (1 if t.has_travelled else 0.2)]
        self.tracks += [Track(blob.box, self.bounds, now, now, blob) for blob in new.values()]
        for piece, whole in permutations(self.tracks, 2):
            if piece.is_piece_of(whole) and piece in self.tracks:
                whole.box = np.concatenate([np.minimum(whole.box, piece.box)[:2], np.maximum(whole.box, piece.box)[2:]])
                piece.has_travelled = False
                self.tracks.remove(piece)
        for track in self.tracks:
            track.age(seconds, self.foreground.is_moving)
        self.foreground.learn(seconds, (track.box for track in self.tracks if not track.is_background))

    def _joined(self, blobs: list[Blob], tracks: list[Track]) -> list[Blob]:
        """With the pieces of each thing as one blob. A blob that lies where another thing was expected is no piece."""
        joined: list[Blob] = []
        for blob in sorted(blobs, key=lambda each: -size(each.box).prod()):
            for at, larger in enumerate(joined):
                gap = np.maximum(blob.box[:2] - larger.box[2:], larger.box[:2] - blob.box[2:]).max()
                near = [track for track in tracks if _share_within(blob.box, track.box) > 0.5]
                owners = [track for track in near if _share_within(larger.box, track.box) > 0.5]
                is_another = any(track.has_travelled for track in near if track not in owners)
                is_piece = _share_within(blob.box, larger.box) > 0.5 or any(
                    gap < GAP * size(t.box).max() for t in owners
                )
                if is_piece and not is_another:
                    joined[at] = _union([larger, blob])
                    break
            else:
                joined.append(blob)
        return joined
