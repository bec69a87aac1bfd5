"""What a fitted detector does, in plain words."""

from fobor.calib.calibration import Calibration
from fobor.calib.fit import Fit
from fobor.calib.threshold import count_interval, photos_needed
from fobor.errors import check
from fobor.head.scores import SCORES
from fobor.system.progress import log

SOURCES = {
    "val": "validation photos",
    "cross-fitted": "training photos, each scored as if new",
    "training": "training photos",
    "views": "altered copies of the training photos",
    "site": "photos taken on site",
}
CAVEATS = {
    "training": "The prompts were tuned on those photos, which flatters them, so fewer new ones may pass.",
    "views": "There are too few distinct photos to hold any out, so this threshold is a rough guess.",
}
MOST_NAMED = 5


def passing(passed: int, total: int, what: str) -> str:
    """Such as "24 of 24 unknown photos would pass (100%; 90% interval 92% to 100%)"."""
    low, high = count_interval(passed, total)
    return f"{passed} of {total} {what} would pass ({passed / total:.0%}; 90% interval {low:.0%} to {high:.0%})"


def some(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + (f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else "")


def describe(calibration: Calibration) -> list[str]:
    """The two rates at the threshold, then what they rest on."""
    c, remedy = calibration, "Add photos, pass --val to train, or run `fobor calibrate` on new ones."
    kind = "altered copies of the known photos" if c.source == "views" else "known photos"
    known = f"{c.known_passed} of {len(c.scores)} {kind} would pass."
    if c.source in CAVEATS:
        promised = f"{CAVEATS[c.source]} {remedy}"
    elif c.photos < photos_needed(c.accept):
        promised = (
            f"About {c.accept:.0%} of new ones should (90% interval from {c.low:.0%} up), but {c.photos} distinct "
            f"photos are too few to promise {100 * c.accept:g}%, which needs {photos_needed(c.accept)}. {remedy}"
        )
    else:
        promised = f"Expect {c.expected:.1%} of new known photos to pass (90% interval {c.low:.1%} to {c.high:.1%})."
    unknown = (
        f"{passing(c.unknown_passed, c.unknown_photos, 'unknown photos')}, each scored as if new."
        if c.unknown_photos
        else "How many unknown photos would pass is not known yet. `fobor eval --unknown DIR` counts them."
    )
    copies = f", of which {c.photos} count as distinct" if c.photos < len(c.scores) and c.source != "views" else ""
    basis = f"The threshold is {c.threshold:.6g}, from {len(c.scores)} {SOURCES.get(c.source, c.source)}{copies}."
    own = [f"{len(c.class_thresholds)} classes have the photos for a threshold of their own."] if c.per_class else []
    return [f"{known} {promised}", unknown, basis, *own]


def review(fit: Fit, remedy: str, keep_suspects: bool = False) -> None:
    """Warn of what the fit set aside, and refuse a detector that passes what no user means to pass."""
    if fit.suspects:
        log.warning(
            "%s: %s. Check them%s.",
            "These photos do not look like their class" + ("" if keep_suspects else ", and are set aside"),
            some(fit.suspects),
            "" if keep_suspects else ", and if they are right, export with --keep-suspects",
        )
    if fit.repeats:
        log.warning(
            "These are near copies of training photos, so they do not set the threshold: %s.", some(fit.repeats)
        )
    if fit.raised:
        log.warning(
            "The threshold is raised to turn blank frames and noise away, so fewer known photos pass than was asked."
        )
    if fit.passing:
        fault = f"this detector would pass {some(fit.passing)}"
        # The papers' scores are as published, whatever they pass.
        check(not SCORES[fit.head.spec.score].weighted, f"{fault}, so it was not written. {remedy}")
        log.warning("With the %s score, %s. The default score does not.", fit.head.spec.score, fault)
