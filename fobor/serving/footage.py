"""Videos and cameras to rows."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from fobor.inputs.video.cameras import Cameras
from fobor.inputs.video.files import read_video
from fobor.inputs.video.frames import Frame, Gap
from fobor.runtime.detector import Detector
from fobor.runtime.results import Result
from fobor.serving.drift import DriftMonitor
from fobor.serving.rows import MISSING, Row, stamp_of, to_row
from fobor.serving.scoring import run_id

IDLE_SECONDS = 0.5
DRIFT_SECONDS = 1.0


@dataclass(frozen=True)
class Footage:
    """`keep` is given each frame's row with its pixels, which are in no file of their own."""

    detector: Detector
    every: float | None
    stop: threading.Event
    keep: Callable[[Row, np.ndarray], None] | None
    drift: DriftMonitor
    _observed: dict[str, float] = field(default_factory=dict)

    @property
    def side(self) -> float:
        return self.detector.bundle.manifest.preprocessing.least_side()

    def of_file(self, path: str, is_done: Callable[[int], bool]) -> Iterator[list[Row]]:
        """A video that can't be read, or breaks off, ends with an error row."""
        yield from self._rows(
            takewhile(
                lambda _: not self.stop.is_set(),
                read_video(path, self.side, self.every, lambda number: not is_done(number)),
            ),
            stamp_of(path),
        )

    def of_cameras(self, cameras: Cameras) -> Iterator[list[Row]]:
        """Until stopped. An idle turn gives no rows."""
        while not self.stop.is_set():
            self.detector.refresh()
            frames = cameras.take(IDLE_SECONDS)
            yield from self._rows(frames, MISSING) if frames else [[]]

    def _rows(self, frames: Iterable[Frame | Gap], stamp: str) -> Iterator[list[Row]]:
        waiting: deque[Frame] = deque()
        gaps: list[Gap] = []

        def pictures() -> Iterator[np.ndarray]:
            for frame in frames:
                if isinstance(frame, Gap):
                    gaps.append(frame)
                    continue
                waiting.append(frame)
                yield frame.pixels

        run = ""
        for scored in self.detector.score(pictures(), settled=True, bgr=False):
            run, rows = run or run_id(scored.bundle, scored.rule), []
            # Frames that follow closely show one thing, which must not pass for a trend.
            if abs(waiting[0].seconds - self._observed.get(waiting[0].path, -math.inf)) >= DRIFT_SECONDS:
                self._observed[waiting[0].path] = waiting[0].seconds
                self.drift.observe(scored)
            for result in self.detector.results(scored):
                frame = waiting.popleft()
                place = {"path": frame.path, "frame": frame.number, "seconds": frame.seconds, "time": frame.time}
                rows.append(to_row(result, run, stamp) | place)
                if self.keep:
                    self.keep(rows[-1], frame.pixels)
            yield rows
        for gap in gaps:
            row = to_row(
                Result(gap.path, "error", error=gap.message), run_id(self.detector.bundle, self.detector.rule), stamp
            )
            yield [row | {"seconds": gap.seconds, "time": gap.time}]
