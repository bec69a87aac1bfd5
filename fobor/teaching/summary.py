"""What a fitted detector does, in plain words."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fobor.calib.calibration import Calibration
from fobor.calib.threshold import count_interval, photos_needed

SOURCES = {
    "val": "validation photos",
    "cross-fitted": "training photos, each scored as if new",
    "training": "training photos",
    "views": "altered copies of the training photos",
    "site": "photos taken on site",
}
CAVEATS = {
    "training": "The prompts were tuned on those photos, which flatters them, so fewer new ones may pass.",
    "views": "There are too few distinct photos to hold any out, so this threshold is a rough guess. Near copies, "
    "and the frames of one clip, count as one photo.",
}
MOST_NAMED = 10
# A class is named as mixed up with another that takes this share of its photos.
MIXED_UP = 0.2


def passing(passed: int, total: int, what: str) -> str:
    """Such as "24 of 24 unknown photos would pass (100%; 90% interval 92% to 100%)"."""
    low, high = count_interval(passed, total)
    return f"{passed} of {total} {what} would pass ({passed / total:.0%}; 90% interval {low:.0%} to {high:.0%})"


def some(names: Sequence[str]) -> str:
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


def mix_ups(labels: np.ndarray, answers: np.ndarray, classes: Sequence[str]) -> list[str]:
    """A line for each class whose held-out photos are often taken for one other class."""
    sizes, wrong = np.bincount(labels), Counter(zip(labels[labels != answers], answers[labels != answers], strict=True))
    return [
        f'"{classes[label]}" is mixed up with "{classes[other]}": {count} of its {sizes[label]} photos are taken for '
        "that when scored as if new. Add photos that show the difference."
        for (label, other), count in wrong.most_common()
        if count >= max(2, MIXED_UP * sizes[label])
    ][:MOST_NAMED]
