"""`fobor calibrate`: a new threshold for a bundle, from known photos of its site or for another goal."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fobor.bundle.bundle import BUNDLES, Bundle
from fobor.bundle.revisions import revise
from fobor.calib.calibration import Calibration, Goal, Scores, calibration_from
from fobor.calib.fit import scores_of
from fobor.calib.support import Entry, Role, Support
from fobor.calib.threshold import FEWEST_OBSERVATIONS
from fobor.errors import FoborError, check
from fobor.inputs.photos.walk import Walk
from fobor.runtime.detector import Detector
from fobor.runtime.engines.base import joined
from fobor.system.files import PathLike
from fobor.system.progress import log, progress
from fobor.system.wording import counted
from fobor.teaching.encoding import BundleEncoder
from fobor.teaching.photos import apart, read_photos, short_name
from fobor.teaching.refit import Refit, inherited_goal, refit
from fobor.teaching.still_frames import StillFrames
from fobor.teaching.summary import describe

TOO_FEW_NEW = (
    "{} of those {} photos are training photos or near copies of them, which pass too easily to set a threshold by. "
    f"Give at least {FEWEST_OBSERVATIONS} distinct known photos that the bundle has not learned from."
)
# Photos are taken for known ones if this share of them pass already, or lie in the folders of the classes named.
PLAUSIBLE_SHARE = 0.5
# New photos lie on both sides of the held-out ones' median. If this share lie above it, the head has seen them.
SEEN_SHARE = 0.95
FEWEST_TO_SEEM_SEEN = 10


@dataclass(frozen=True)
class _Measured:
    """A new calibration and the photos that it was measured on. A bundle with a support set gets the whole `refit`."""

    calibration: Calibration
    known: Scores
    unknown: Scores
    refit: Refit | None = None


def calibrate(
    bundle: PathLike,
    known: PathLike | Iterable[PathLike] = (),
    *,
    unknown: PathLike | Iterable[PathLike] = (),
    accept: float | None = None,
    max_false_accept: float | None = None,
    per_class: bool | None = None,
    force: bool = False,
    **loading: Any,
) -> Calibration:
    """Reset a bundle's threshold, in place, from known photos that it was not trained on. `undo` puts it back.

    With no `known` photos it uses those that it has. `unknown` ones are only measured, and `teach` learns from them.
    What is not given of the goal stays as it is. `force` takes photos that do not seem known. The other keywords are
    `Detector.load`'s.
    """
    asked, walks = Goal(accept, max_false_accept, per_class), (Walk(known), Walk(unknown))
    check(
        asked != Goal() or bool(walks[0].paths),
        "there is nothing to change. Give known photos, --accept or --max-false-accept. `fobor eval` only measures.",
    )
    check(bool(walks[0].paths) or not force, "--force is for known photos that do not seem so. Give some.")
    paths, others = map(list, walks)
    for walk, found in zip(walks, (paths, others), strict=True):
        check(bool(found) or not walk.paths, f"there are no photos in {', '.join(walk.paths[:3])}. Check the path.")
    paths, others = apart(paths, others)
    with BUNDLES.locked(Path(bundle)):
        opened = Bundle.open(bundle)
        manifest = opened.manifest
        measure = _with_support if opened.has_support else _from_scores
        new = measure(opened, paths, others, asked, force, loading)
        # With no support set, the site's light is not known, and the training photos' would raise false alarms.
        fields = new.refit.manifest_fields if new.refit else {"light": () if paths else manifest.light}
        changed = replace(
            manifest, **fields | {"calibration": new.calibration}, changes=(*manifest.changes, "calibrate")
        )
        revise(opened, changed, new.refit.write_support if new.refit else lambda _: None)
    for line in (*describe(new.calibration), *_compare(manifest.calibration, new, manifest.classes)):
        log.info("%s", line)
    return new.calibration


def _with_support(
    bundle: Bundle, paths: list[str], others: list[str], goal: Goal, force: bool, loading: dict[str, Any]
) -> _Measured:
    """The site's photos join the support set, so that a later `teach` keeps to them."""
    manifest, support, head = bundle.manifest, bundle.support(), bundle.head()
    engine = {
        name: value for name, value in loading.items() if name not in ("workers", "top", "review", "where", "bgr")
    }
    encoder = BundleEncoder(bundle, support, **engine) if paths or others else None
    lesson, unknown = len(manifest.changes) + 1, None

    def encoded(sources: list[str]) -> Support:
        assert encoder
        still, photos = StillFrames(), read_photos(sources, manifest.preprocessing, loading.get("workers"))
        rows = ((Entry(p.key, short_name(sources[p.number]), role=Role.SITE, lesson=lesson), p.pixels) for p in photos)
        if (found := encoder.encode(row for row in rows if not still.repeats(*row))) is None:
            raise FoborError(f"none of the photos, such as {sources[0]}, can be read.")
        return found[np.unique(found.keys, return_index=True)[1]]

    if paths:
        site = encoded(paths)
        given, site = len(site), site[~np.isin(site.keys, support.keys[support.roles == Role.TRAINING])]
        check(len(site) >= min(given, FEWEST_OBSERVATIONS), TOO_FEW_NEW.format(given - len(site), given))
        scores = scores_of(head, site)
        _check_known(bundle, scores, site.names.tolist(), force)
        support = support[support.roles != Role.SITE] + replace(site, labels=scores.labels)
    if others:
        examples = encoded(others)
        # The fit scores those that the head has learned from as if they were new.
        examples = examples[~np.isin(examples.keys, support.keys[support.roles == Role.UNKNOWN])]
        unknown = scores_of(head, examples) if len(examples) else None
    earlier = manifest.calibration
    goal = goal.over(earlier.goal if unknown or goal.accept else inherited_goal(earlier, support))
    new = refit(
        support, head, manifest.classes, goal, keep_outliers=manifest.keep_suspects, keep_head=True, unknown=unknown
    )
    fit = new.fit
    if paths:
        seen = given - len(site) + int((fit.repeats & (fit.support.roles == Role.SITE)).sum())
        check(fit.calibration.source == "site", TOO_FEW_NEW.format(seen, given))
        if given > len(site):
            log.warning("Left out %s that the bundle has learned from.", counted(given - len(site), "photo"))
    new.review("Give photos of the bundle's own classes, or lower --accept.", lesson)
    return _Measured(fit.calibration, fit.scores[fit.known], unknown or fit.scores[fit.examples], new)


def _from_scores(
    bundle: Bundle, paths: list[str], others: list[str], goal: Goal, force: bool, loading: dict[str, Any]
) -> _Measured:
    """For a bundle with no support set, by its served graph."""
    old, classes = bundle.manifest.calibration, bundle.manifest.classes
    goal = goal.over(old.goal if others else old.goal_by_known)
    check(bool(paths) or not goal.per_class, "this bundle needs known photos for a threshold of each class. Give some.")
    # The stored scores come with no classes, so each is given as a choice between two with its stored margin.
    count = len(old.scores)
    known = Scores(np.array(old.scores), np.outer(old.margins, [0, -1]), np.full(count, old.photos / count))
    with Detector.load(bundle.folder, throughput=True, **loading) as detector:
        unknown = _served(detector, others)[0] if others else Scores.blank(0, len(classes))
        if paths:
            known, read = _served(detector, paths)
            _check_known(bundle, known, list(map(short_name, read)), force)
            high = float(np.mean(known.values > np.median(old.scores)))
            check(
                force or high < SEEN_SHARE or len(read) < FEWEST_TO_SEEM_SEEN or bundle.manifest.score != "fused",
                "those photos score as high as training photos do, which pass too easily to set a threshold by. Give "
                "known photos that the bundle has not learned from, or if these are new, pass --force.",
            )
    return _Measured(calibration_from(known, unknown, classes, goal, "site" if paths else old.source), known, unknown)


def _served(detector: Detector, paths: list[str]) -> tuple[Scores, list[str]]:
    """The readable photos' scores, and their paths."""
    outputs, read = [], []
    for scored in detector.score(progress(paths, "Scoring", "photos"), settled=True):
        outputs += [scored.outputs] if scored.outputs else []
        for path, failure in zip(scored.paths, scored.failures, strict=True):
            if failure:
                log.warning("Left out %s: %s", path, failure.cause)
            else:
                read.append(str(path))
    check(bool(outputs), f"none of the photos, such as {paths[0]}, can be read.")
    whole = joined(outputs)
    _, copies, counts = np.unique(whole["score"], return_inverse=True, return_counts=True)
    return Scores(whole["score"], np.log(whole["probabilities"].clip(1e-30)), 1 / counts[copies]), read


def _check_known(bundle: Bundle, known: Scores, names: list[str], force: bool) -> None:
    """`names` are each photo's folder and file."""
    classes, count = bundle.manifest.classes, len(names)
    check(
        count >= FEWEST_OBSERVATIONS,
        f"a threshold needs at least {FEWEST_OBSERVATIONS} distinct, readable known photos, and 50 are better.",
    )
    passed = int(bundle.manifest.calibration.passes(known, classes).sum())
    filed = sum(
        unicodedata.normalize("NFC", name).startswith(unicodedata.normalize("NFC", f"{classes[label]}/"))
        for name, label in zip(names, known.labels, strict=True)
    )
    check(
        force or max(passed, filed) >= PLAUSIBLE_SHARE * count,
        f"only {passed} of those {count} photos pass now, so they may be of something else, and a threshold that "
        "passed them would pass most unknowns. If they are known, put them in folders named after their classes, or "
        "pass --force. `fobor teach` serves a changed site better.",
    )


def _compare(old: Calibration, new: _Measured, classes: tuple[str, ...]) -> list[str]:
    """What the change costs and gains, on the same photos."""
    counts = [
        f"{old.passes(scored, classes).sum()} of those {len(scored)} {kind} photos"
        for kind, scored in (("known", new.known), ("unknown", new.unknown))
        if scored
    ]
    return [f"The old threshold, {old.threshold:.6g}, passed {' and '.join(counts)}. `fobor undo` brings it back."]
