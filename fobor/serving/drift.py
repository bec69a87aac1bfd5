"""Drift: signs that the photos are no longer like those that set the threshold, so that its promise may not hold."""

import math
from collections import deque
from collections.abc import Iterable
from itertools import islice

import numpy as np

from fobor.bundle.bundle import Bundle
from fobor.calib.light import light_of
from fobor.inputs.photos.worker import Failure, attempt
from fobor.runtime.detector import ScoredBatch
from fobor.serving.rows import Row, frame_of
from fobor.system.progress import log

# Of this many photos that pass, this share lie outside their class's usual light. A short run is judged on fewer.
LIGHT_WINDOW, FEWEST, ODD_LIGHT_SHARE = 60, 20, 0.75
# Photos that pass rank this low on average among those that set the threshold. It would be a half with no unknowns.
LOW_RANK, FEWEST_RANKED = 0.2, 50
# The share rejected among this many photos lies this far, and this many standard errors, above that of earlier ones.
WINDOW, EARLIER, JUMP, JUMP_ERRORS = 100, 1000, 0.2, 4.0
REMEDY = "Known photos may be turned away. Give `fobor teach` a few of each class as they look now."
# Where only rows are at hand, this many of their photos are read again.
MOST_REREAD = 2 * LIGHT_WINDOW


class DriftMonitor:
    """`alarm` says how recent photos have drifted, and is empty while they have not.

    A `live` source's photos come in the order of time, so they are judged by a moving window, and an alarm is logged.
    A folder's order means nothing, so its scores are judged together.
    """

    def __init__(self, live: bool) -> None:
        self.live, self.alarm, self._first_alarm, self._reread = live, "", "", 0
        self._bundle: Bundle | None = None
        self._quiet = WINDOW  # photos since the last alarm, so that one that flickers is logged once
        self._odd_light: deque[bool] = deque(maxlen=LIGHT_WINDOW)
        self._ranks: deque[float] = deque(maxlen=WINDOW)
        self._rank_sum, self._ranked = 0.0, 0
        self._rejected: deque[bool] = deque(maxlen=WINDOW + EARLIER)

    @property
    def rejected(self) -> float:
        """The share of the latest photos that did not pass."""
        return sum(islice(reversed(self._rejected), WINDOW)) / max(1, min(WINDOW, len(self._rejected)))

    def observe(self, scored: ScoredBatch) -> None:
        if scored.outputs:
            self._observe(
                scored.bundle, scored.outputs["score"], scored.outputs["probabilities"].argmax(1), scored.lights
            )

    def observe_rows(self, rows: Iterable[Row], bundle: Bundle) -> None:
        """Of photos that were scored elsewhere."""
        manifest = bundle.manifest
        labels = {name: label for label, name in enumerate(manifest.classes)}
        scored = [row for row in rows if row["score"] is not None and row["label"] in labels]
        lights = {}
        if manifest.light:
            passing = [at for at, row in enumerate(scored) if row["verdict"] == "known" and not frame_of(row)]
            for at in passing[:: max(1, len(passing) // MOST_REREAD)][: MOST_REREAD - self._reread]:
                self._reread += 1
                if not isinstance(pixels := attempt(manifest.preprocessing.load, scored[at]["path"]), Failure):
                    lights[at] = light_of(pixels)
        scores = np.array([row["score"] for row in scored])
        self._observe(bundle, scores, np.array([labels[row["label"]] for row in scored], int), lights)

    def summary(self) -> str:
        """How the run has drifted, if it has at any time."""
        found = (
            self._first_alarm
            or self._light(FEWEST)
            or (not self.live and self._low_ranks(self._rank_sum, self._ranked))
        )
        return f"Drift: {found}. {REMEDY}" if found else ""

    def _observe(self, bundle: Bundle, scores: np.ndarray, labels: np.ndarray, lights: dict[int, np.ndarray]) -> None:
        if bundle is not self._bundle:
            self._follow(bundle)
        passes = scores >= self._thresholds[labels]
        ranks = np.searchsorted(self._known, scores[passes]) / max(1, len(self._known))
        self._rejected.extend((~passes).tolist())
        self._ranks.extend(ranks.tolist())
        self._rank_sum, self._ranked = self._rank_sum + ranks.sum(), self._ranked + len(ranks)
        for row, light in lights.items() if len(self._ranges) else ():
            if passes[row]:
                low, high = self._ranges[labels[row]]
                self._odd_light.append(bool(((light < low) | (light > high)).any()))
        alarm = self._light(LIGHT_WINDOW)
        if self.live and len(self._rejected) >= WINDOW:
            alarm = alarm or self._low_ranks(sum(self._ranks), len(self._ranks)) or self._jump()
        if alarm and self.live and self._quiet >= WINDOW:
            log.warning("Drift: %s. %s", alarm, REMEDY)
        self._quiet = 0 if alarm else self._quiet + len(scores)
        self.alarm, self._first_alarm = alarm, self._first_alarm or alarm

    def _follow(self, bundle: Bundle) -> None:
        """A taught or calibrated bundle starts afresh."""
        manifest, calibration = bundle.manifest, bundle.manifest.calibration
        self._bundle, self._thresholds = bundle, calibration.thresholds(manifest.classes)
        self._known = np.sort([score for score in calibration.scores if score >= calibration.threshold])
        self._ranges = np.array(manifest.light).reshape(-1, 2, 3)
        self.alarm, self._first_alarm, self._quiet, self._rank_sum, self._ranked = "", "", WINDOW, 0.0, 0
        for window in (self._odd_light, self._ranks, self._rejected):
            window.clear()

    def _light(self, fewest: int) -> str:
        odd, seen = sum(self._odd_light), len(self._odd_light)
        is_odd = seen >= fewest and odd >= ODD_LIGHT_SHARE * seen
        return f"{odd} of {seen} photos that passed were in other light than the bundle's own photos" if is_odd else ""

    def _low_ranks(self, total: float, count: int) -> str:
        is_low = count >= FEWEST_RANKED and total < LOW_RANK * count and len(self._known) >= FEWEST // 2
        return "the photos that pass score far lower than those that set the threshold" if is_low else ""

    def _jump(self) -> str:
        if (earlier := len(self._rejected) - WINDOW) < WINDOW:
            return ""
        now = self.rejected
        before = (sum(self._rejected) - now * WINDOW) / earlier
        error = math.sqrt((pooled := (now + before) / 2) * (1 - pooled) * (1 / WINDOW + 1 / earlier))
        has_jumped = now - before > max(JUMP, JUMP_ERRORS * error)
        return f"the share of photos called unknown has jumped from {before:.0%} to {now:.0%}" if has_jumped else ""
