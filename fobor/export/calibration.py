"""A bundle's threshold from the scores of known photos: at export, and again on site. Needs no torch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fobor.calib.threshold import fit_threshold, photos_needed
from fobor.errors import check
from fobor.export.options import check_accept
from fobor.progress import log, progress
from fobor.runtime.bundle import BUNDLES, Calibration
from fobor.runtime.detector import Detector
from fobor.runtime.photos.walk import Walk
from fobor.runtime.results import margins
from fobor.storage import PathLike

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


def calibration_from(
    scores: np.ndarray,
    probabilities: np.ndarray,
    classes: Sequence[str],
    accept: float,
    per_class: bool,
    source: str,
    photos: int,
) -> Calibration:
    """`photos` is how many distinct ones the scores come from."""
    scores = scores.astype(float)
    overall = fit_threshold(scores, accept, photos)
    best = probabilities.argmax(1)
    ample = np.flatnonzero(np.bincount(best) * photos / len(scores) >= photos_needed(accept)) if per_class else ()
    own = {classes[int(label)]: fit_threshold(scores[best == label], accept).value for label in ample}
    if per_class:
        log.info(
            "%d of %d classes have the %d photos that a threshold of their own needs.",
            len(own),
            len(classes),
            photos_needed(accept),
        )
    known, leads = (tuple(values.tolist()) for values in (scores, margins(probabilities)))
    return Calibration(
        accept, overall.value, known, leads, source, photos, overall.expected, overall.low, overall.high, own
    )


def describe(calibration: Calibration) -> list[str]:
    """What the threshold promises, and what it does not."""
    c = calibration
    basis = f"Threshold {c.threshold:.6g}, from {len(c.scores)} {SOURCES.get(c.source, c.source)}."
    remedy = "Add photos, pass --val to train, or run `fobor calibrate` on new ones."
    if c.source in CAVEATS:
        return [basis, f"{CAVEATS[c.source]} {remedy}"]
    if c.photos < photos_needed(c.accept):
        return [
            f"{basis} At least {c.expected:.0%} of new known photos should pass (90% interval from {c.low:.0%} up).",
            f"{c.photos} distinct photos are too few to promise {100 * c.accept:g}%, "
            f"which needs {photos_needed(c.accept)}. {remedy}",
        ]
    return [f"{basis} Expect {c.expected:.1%} of new known photos to pass (90% interval {c.low:.1%} to {c.high:.1%})."]


def calibrate(
    bundle: PathLike,
    known: PathLike | Iterable[PathLike],
    *,
    accept: float | None = None,
    per_class: bool = False,
    **loading: Any,
) -> Calibration:
    """Reset a bundle's threshold, in place, from known photos that it was not trained on.

    The other keywords are `Detector.load`'s.
    """
    if accept is not None:
        check_accept(accept)
    walk = Walk(known)
    with Detector.load(bundle, throughput=True, **loading) as detector:
        outputs = []
        for scored in detector.score(progress(list(walk), "Scoring", "photos")):
            outputs += [scored.outputs] if scored.outputs else []
            for path, failure in zip(scored.paths, scored.failures, strict=True):
                if failure:
                    log.warning("Left out %s: %s", path, failure.cause)
    check(
        sum(len(part["score"]) for part in outputs) >= 5,
        "a threshold needs at least 5 readable known photos, and 50 are better.",
    )
    scores, probabilities = (np.concatenate([part[name] for part in outputs]) for name in ("score", "probabilities"))
    opened, distinct = detector.bundle, len(np.unique(scores))
    accept = accept or opened.manifest.calibration.accept
    calibration = calibration_from(scores, probabilities, detector.classes, accept, per_class, "site", distinct)
    BUNDLES.seal(opened.folder, replace(opened.manifest, calibration=calibration), opened.files)
    return calibration
