"""Drift: signs that the photos are no longer like those that set the threshold, so that fewer known ones may pass.

Each sign is a share of photos, held against a level that never follows the stream. So an alarm lasts as long as its
cause does, and a slow change is seen as well as a sudden one.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fobor.bundle.bundle import Bundle
from fobor.inputs.photos.light import light_of
from fobor.inputs.photos.worker import Failure, attempt
from fobor.runtime.detector import ScoredBatch
from fobor.serving.rows import Row, is_picture
from fobor.serving.scoring import Batch, Sink
from fobor.system.progress import log

# A score is low if no more than this share of the photos that set the threshold, and passed, scored under it.
LOW = 0.25
# A stream's first photos show its usual share of unknowns, which may rise by this much.
RISE = 0.3
# Where only rows are at hand, this many of their photos are read again for their light.
MOST_REREAD = 120
# Frames that follow closely show one thing, which must not pass for a trend. So drift sees them this far apart.
DRIFT_SECONDS = 1.0
REMEDY = "Known photos may be turned away. Give `fobor teach` a few of each class as they look now."


@dataclass
class Sign:
    """It is raised when the share of hits in the latest `window` photos reaches `level`, and lowered `margin` under it.

    With no window, all photos count. A run that ends before the window is full is judged if it has `fewest` photos.
    """

    message: str
    window: int | None
    fewest: int
    level: float
    margin: float
    is_raised: bool = False
    _hits: int = 0
    _seen: int = 0
    _latest: deque[bool] = field(default_factory=deque)

    @property
    def share(self) -> float:
        return self._hits / max(1, self._seen)

    @property
    def is_full(self) -> bool:
        return self._seen == self.window

    def add(self, is_hit: bool) -> None:
        if self.is_full:
            self._hits, self._seen = self._hits - self._latest.popleft(), self._seen - 1
        self._hits, self._seen = self._hits + is_hit, self._seen + 1
        if self.window:
            self._latest.append(is_hit)
        self.is_raised = self.is_full and self.share >= self.level - self.margin * self.is_raised

    def is_raised_at_end(self) -> bool:
        return self._seen >= self.fewest and self.share >= self.level

    def __str__(self) -> str:
        return f"{self._hits} of {self._seen} photos {self.message}"


class DriftMonitor:
    """Watches a run's scores and light for the signs of drift.

    `alarm` says how recent photos have drifted, and is empty while they have not. A `live` source's photos come in the
    order of time, so they are judged by a moving window, and an alarm is logged. A folder's order means nothing, so its
    photos are judged together.
    """

    def __init__(self, live: bool) -> None:
        self.live, self._reread = live, 0
        self._start(None)

    def _start(self, bundle: Bundle | None) -> None:
        """A taught or calibrated bundle starts afresh."""
        short, long = (60, 100) if self.live else (None, None)
        self._light = Sign("that passed were in other light than the bundle's own photos", short, 20, 0.75, 0.35)
        self._low = Sign("that passed score far lower than those that set the threshold", long, 50, 0.7, 0.2)
        self._unknown = Sign("were called unknown, which is far more than usual", long, 50, 0.9, RISE / 2)
        self._signs = (self._light, self._low, self._unknown)
        self._bundle, self.alarm, self._first_alarm, self._knows_usual = bundle, "", "", False

    @property
    def rejected(self) -> float:
        """The share of the latest photos that did not pass."""
        return self._unknown.share

    def observe(self, scored: ScoredBatch, most: int | None = None) -> None:
        """Observe a batch's photos, or only the first `most`. Frames that follow closely should count as one."""
        if outputs := scored.outputs:
            scores, labels = outputs["score"][:most], outputs["probabilities"][:most].argmax(1)
            self.observe_scores(scored.bundle, scores, labels, scored.lights)

    def observe_rows(self, rows: Iterable[Row], bundle: Bundle) -> None:
        """Observe photos that were scored elsewhere."""
        manifest = bundle.manifest
        labels = {name: label for label, name in enumerate(manifest.classes)}
        scored = [row for row in rows if row["score"] is not None and row["label"] in labels]
        lights = {}
        if manifest.light:
            passing = [at for at, row in enumerate(scored) if row["verdict"] == "known" and not is_picture(row)]
            for at in passing[:: max(1, len(passing) // MOST_REREAD)][: MOST_REREAD - self._reread]:
                self._reread += 1
                if not isinstance(pixels := attempt(manifest.preprocessing.load, scored[at]["path"]), Failure):
                    lights[at] = light_of(pixels)
        scores = np.array([row["score"] for row in scored])
        self.observe_scores(bundle, scores, np.array([labels[row["label"]] for row in scored], int), lights)

    def observe_scores(
        self, bundle: Bundle, scores: np.ndarray, labels: np.ndarray, lights: dict[int, np.ndarray]
    ) -> None:
        """`labels` number the photos' best classes, and `lights` has the light of some of them, by position."""
        if bundle is not self._bundle:
            self._start(bundle)
            calibration = bundle.manifest.calibration
            known = [score for score in calibration.scores if score >= calibration.threshold]
            self._low_score = np.quantile(known, LOW, method="lower") if len(known) >= 10 else -np.inf
            self._thresholds = calibration.thresholds(bundle.manifest.classes)
            self._ranges = np.array(bundle.manifest.light).reshape(-1, 2, 3)
        for at, passes in enumerate((scores >= self._thresholds[labels]).tolist()):
            self._unknown.add(not passes)
            if self._unknown.is_full and not self._knows_usual:
                self._unknown.level, self._knows_usual = min(self._unknown.level, self._unknown.share + RISE), True
            if passes:
                self._low.add(bool(scores[at] < self._low_score))
            if passes and at in lights and len(self._ranges):
                least, most = self._ranges[labels[at]]
                self._light.add(bool(((lights[at] < least) | (lights[at] > most)).any()))
            self._announce(next((str(sign) for sign in self._signs if sign.is_raised), ""))

    def _announce(self, alarm: str) -> None:
        if alarm and not self.alarm:
            log.warning("Drift: %s. %s", alarm, REMEDY)
        elif self.alarm and not alarm:
            log.warning("The drift has ended.")
        self.alarm, self._first_alarm = alarm, self._first_alarm or alarm

    def summary(self) -> str:
        """How the run has drifted, if it has at any time."""
        found = self._first_alarm or next((str(sign) for sign in self._signs if sign.is_raised_at_end()), "")
        return f"Drift: {found}. {REMEDY}" if found else ""


def drift_sink(monitor: DriftMonitor, bundle: Bundle) -> Sink:
    """`bundle` is that of the batches that were scored on a cluster, of which only the rows are at hand."""
    last: dict[str, float] = {}  # for some videos and cameras, the second that was last observed

    def is_due(row: Row) -> bool:
        if row["seconds"] is None or row.get("item"):
            return True
        if due := abs(row["seconds"] - last.get(row["path"], -math.inf)) >= DRIFT_SECONDS:
            if len(last) > 1000:
                last.clear()
            last[row["path"]] = row["seconds"]
        return due

    def observe(batch: Batch) -> None:
        rows = [outcome.row for outcome in batch.outcomes if outcome.row["score"] is not None and is_due(outcome.row)]
        if rows and batch.scored:
            monitor.observe(batch.scored, most=len(rows))
        elif rows:
            monitor.observe_rows(rows, bundle)

    return observe
