"""The one way from a support set to a bundle's head and threshold, which export, teach and calibrate all take."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fobor.bundle.bundle import SUPPORT
from fobor.calib.calibration import LEAST_ACCEPT, Calibration, Goal
from fobor.calib.fit import Fit, fit
from fobor.calib.support import SYNTHETIC_ROLES, Role, Support
from fobor.calib.threshold import FEWEST_OBSERVATIONS
from fobor.errors import check
from fobor.head.forward import Head
from fobor.inputs.datasets.crops import item_of
from fobor.system.progress import log
from fobor.teaching.summary import describe, mix_ups, some


@dataclass(frozen=True)
class Refit:
    """A fit, with the classes and the support set that a bundle stores beside it."""

    fit: Fit
    classes: tuple[str, ...]
    support: Support

    @property
    def manifest_fields(self) -> dict[str, Any]:
        fit = self.fit
        return {
            "classes": self.classes,
            "terms": fit.head.spec.terms,
            "head": msgspec.to_builtins(fit.head.spec),
            "calibration": fit.calibration,
            "light": fit.support[~fit.set_aside].light_ranges(len(self.classes)),
        }

    def write_support(self, folder: Path) -> None:
        if self.fit.head.learns:
            (folder / SUPPORT).write_bytes(self.support.to_bytes())

    def review(self, remedy: str, lesson: int = 0) -> None:
        """Warn of the odd photos that came with this `lesson`, and refuse a detector that is of no use."""
        fit, support = self.fit, self.fit.support
        new = (support.lessons == lesson) & (support.views == 0)
        if odd := support.names[fit.outliers & new].tolist():
            if lesson:
                outcome = "They are learned. If one is misfiled, teach it under its right label"
            elif fit.set_aside.any():
                outcome = "They are set aside. Check them, and if they are right, export with --keep-suspects"
            else:
                outcome = "Check them"
            log.warning("These photos do not look like their class: %s. %s.", some(odd), outcome)
        if repeats := support.names[fit.repeats & new].tolist():
            log.warning(
                "These are near copies of training photos, so they do not set the threshold: %s.", some(repeats)
            )
        if fit.raised:
            calibration, fault = fit.calibration, "blank frames and noise score as high as known photos do"
            passes_most = calibration.source == "views" or calibration.expected >= LEAST_ACCEPT
            check(passes_most, f"{fault}, so the bundle was not written. {remedy}")
            log.warning(
                "Some %s, so the threshold is raised to turn them away, and fewer known photos may pass.", fault
            )
        if passing := support.names[fit.passes(self.classes) & support.photos(*SYNTHETIC_ROLES)].tolist():
            # The papers' scores are as published, whatever they pass.
            log.warning("The %s score passes %s. The default score does not.", fit.head.spec.score, some(passing))

    def summary(self) -> list[str]:
        """What the detector passes, and which of its classes it mixes up."""
        fit = self.fit
        labelled = fit.support.photos(Role.TRAINING) & (fit.support.labels >= 0) & (fit.scores.weights > 0)
        lines = describe(fit.calibration)
        if items := {*map(item_of, fit.support.names[fit.known])} - {""}:
            lines.append(f"They include the views of {len(items)} items, and the rates are those of whole items.")
        if fit.head.exits_early:
            share = fit.left[fit.known].mean()
            lines.append(
                f"The scout would pass {share:.0%} of the known photos alone, which spares them the large encoder."
            )
        return lines + mix_ups(fit.support.labels[labelled], fit.scores.labels[labelled], self.classes)


def refit(support: Support, head: Head, classes: tuple[str, ...], goal: Goal, **options: Any) -> Refit:
    """It fits on just the photos that a bundle has room for, so that a later fit of that bundle gives the same.

    The keywords are `calib.fit.fit`'s.
    """
    support = support.bounded()
    return Refit(fit(support, head, classes, goal, **options), classes, support)


def inherited_goal(earlier: Calibration, support: Support) -> Goal:
    """The goal of an earlier fit. Calibrate keeps no unknown photos, so a goal that it set by them may change."""
    if earlier.max_false_accept and support.examples.sum() < FEWEST_OBSERVATIONS:
        log.info(
            "The bundle keeps too few examples of unknowns for --max-false-accept, so the threshold goes on passing "
            "%.0f%% of known photos. Teach it such examples, or calibrate it again.",
            100 * max(earlier.accept, LEAST_ACCEPT),
        )
        return earlier.goal_by_known
    return earlier.goal
