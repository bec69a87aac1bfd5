"""What each view of the page shows, as plain data."""

from collections import Counter
from datetime import date
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from fobor.bundle.bundle import PREVIOUS_MANIFEST
from fobor.calib.calibration import Calibration, Goal, Scores, calibration_from
from fobor.calib.support import Role, Support
from fobor.calib.threshold import count_interval
from fobor.inputs.datasets.naming import UNKNOWN
from fobor.reviewing.session import Scoring, Session
from fobor.system.version import __version__
from fobor.teaching.suggesting import directions
from fobor.teaching.summary import CAVEATS, SOURCES, some

type Json = dict[str, Any]

NEAREST, LIKELIEST, MOST_DOUBTFUL, MOST_FLIPS = 6, 7, 8, 48
ACCEPTS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, *(percent / 100 for percent in range(88, 100)), 0.995)


def state(session: Session) -> Json:
    """The page asks for this every few seconds, and gets it back after each answer."""
    name = session.encoder.bundle.folder.name
    if not (scoring := session.latest()):
        return {"name": name, "done": session.site.done, "total": len(session.site.paths)}
    bundle, usable = scoring.bundle, session.usable
    has_text = "patches" in bundle.manifest.encoder["outputs"] and session.encoder.head.model.text is not None
    return {
        "name": name,
        "revision": bundle.revision,
        "classes": session.classes,
        "answers": usable,
        "elsewhere": len(session.answers.pending) - len(usable),
        "canUndo": PREVIOUS_MANIFEST in bundle.files,
        "heat": "unfamiliar" if bundle.inspects else "class" if has_text else None,
    }


def groups(session: Session) -> Json:
    """Each with the bundle's guess, and the training photos that it is most like."""
    scoring, head, support = session.scoring, session.encoder.head, session.encoder.support
    classes, known = scoring.bundle.manifest.classes, support[support.photos(Role.TRAINING)]
    points = directions(head, known)
    return {
        "left": len(scoring.numbers) - sum(len(group.members) for group in scoring.groups),
        "groups": [
            {
                "photos": [_site_photo(session, number) for number in group.members],
                "guess": classes[group.ranking[0]] if group.passes else UNKNOWN,
                "likeliest": [classes[label] for label in group.ranking[:LIKELIEST]],
                "nearest": [
                    _own_photo(known, row) | {"note": classes[known.labels[row]]}
                    for row in np.argsort(-(points @ group.centre))[:NEAREST]
                ],
            }
            for group in scoring.groups
        ],
    }


def changes(session: Session) -> Json:
    """What the pending answers would do to the site's other photos, and what the check of the lesson says."""
    draft, scoring = session.draft(), session.scoring
    lesson, old, found = draft.lesson, scoring.bundle.manifest, draft.lesson.result.check
    assert found
    numbers, earlier, later = np.intersect1d(scoring.numbers, draft.numbers, return_indices=True)
    before = _verdicts(scoring.scores[earlier], old.calibration, old.classes)
    after = _verdicts(draft.scores[later], lesson.result.calibration, lesson.classes)
    kinds = {
        "rejected": after == UNKNOWN,
        "accepted": before == UNKNOWN,
        "renamed": (before != UNKNOWN) & (after != UNKNOWN),
    }
    flips = {kind: np.flatnonzero(applies & (before != after)) for kind, applies in kinds.items()}
    taught = lesson.after.support[lesson.after.support.lessons == lesson.number]
    answered = {
        name: _own_photo(taught, row) | {"note": f"answered {(*lesson.classes, UNKNOWN)[taught.labels[row]]}"}
        for row, name in enumerate(taught.names)
    }
    return {
        "learned": lesson.result.changes,
        "harms": found.harms,
        "doubtful": [answered[name] for name in found.doubtful if name in answered][:MOST_DOUBTFUL],
        "others": [int((before != UNKNOWN).sum()), int((after != UNKNOWN).sum()), len(numbers)],
        "known": found.known,
        "examples": found.examples,
        "flips": {
            kind: {
                "count": len(places),
                "photos": [
                    _site_photo(session, numbers[at]) | {"note": f"{before[at]} → {after[at]}"}
                    for at in places[:MOST_FLIPS]
                ],
            }
            for kind, places in flips.items()
        },
    }


def knowledge(session: Session) -> Json:
    """Each photo is judged as if it were new, and in each class the most doubtful come first."""
    scoring = session.scoring
    fit, manifest = scoring.refit.fit, scoring.bundle.manifest
    support, names = fit.support, np.array([*manifest.classes, UNKNOWN], object)
    labels, verdicts = names[support.labels], _verdicts(fit.scores, manifest.calibration, manifest.classes)
    is_wrong = (labels != verdicts) & fit.scores.logits.any(1)
    learned = np.flatnonzero(support.photos(Role.TRAINING, Role.UNKNOWN))
    photos: dict[str, list[Json]] = {name: [] for name in names}
    for row in sorted(
        learned, key=lambda row: (not is_wrong[row], fit.scores.values[row] * (-1 if support.labels[row] < 0 else 1))
    ):
        note = f"taken for {verdicts[row]}" if is_wrong[row] else "fobor's own guess" if support.guessed[row] else ""
        photos[labels[row]].append(_own_photo(support, row) | {"note": note})
    mixed = Counter(
        (labels[row], verdicts[row]) for row in learned if is_wrong[row] and UNKNOWN not in (labels[row], verdicts[row])
    )
    return {
        "classes": [{"name": name, "photos": own} for name, own in photos.items() if own],
        "mixed": [
            {"name": name, "other": other, "count": count, "of": len(photos[name])}
            for (name, other), count in mixed.most_common(10)
        ],
        "lessons": [
            {"command": command, "photos": sorted(Counter(labels[learned[support.lessons[learned] == number]]).items())}
            for number, command in enumerate(("export", *manifest.changes))
        ],
    }


def operating_points(session: Session) -> Json:
    scoring = session.scoring
    fit, manifest = scoring.refit.fit, scoring.bundle.manifest
    own, known, unknown = manifest.calibration, fit.scores[fit.known], fit.scores[fit.examples]
    calibrations = {
        accept: calibration_from(known, unknown, manifest.classes, Goal(accept).over(own.goal), own.source, fit.floor)
        for accept in ACCEPTS
    } | {own.accept: own}
    return {
        "current": sorted(calibrations).index(own.accept),
        "points": [_point(scoring, calibrations[accept]) for accept in sorted(calibrations)],
        "caveat": CAVEATS.get(own.source, ""),
    }


def sheet(session: Session) -> str:
    """One page of HTML that stands alone, about the bundle as it is saved."""
    scoring = session.scoring
    manifest, own = scoring.bundle.manifest, scoring.bundle.manifest.calibration
    point, support = _point(scoring, own), scoring.refit.fit.support
    sizes = np.bincount(support.labels[support.photos(Role.TRAINING)])

    def rate(kind: str) -> str:
        return (
            "{share:.1%} (90% interval {low:.1%} to {high:.1%})".format(**point[kind])
            if point[kind]
            else "not measured"
        )

    fields = {
        "name": scoring.bundle.folder.name,
        "revision": scoring.bundle.revision,
        "date": date.today(),
        "version": __version__,
        "accept": f"{100 * own.accept:g}%",
        "threshold": f"{own.threshold:.6g}" + ", and some classes have their own" * bool(own.class_thresholds),
        "known": rate("known"),
        "known_basis": f"From {own.photos} {SOURCES.get(own.source, own.source)}. {CAVEATS.get(own.source, '')}",
        "unknown": rate("unknown"),
        "examples": support.examples.sum(),
        "site": "{} of {}".format(*point["site"]),
        "classes": some([f"{name[:40]} ({size})" for name, size in zip(manifest.classes, sizes, strict=True)]),
        "lessons": manifest.changes.count("teach"),
    }
    template = Template((files("fobor.reviewing") / "sheet.html").read_text("utf-8"))
    return template.substitute({name: escape(str(value)) for name, value in fields.items()})


def _point(scoring: Scoring, calibration: Calibration) -> Json:
    fit, classes, c = scoring.refit.fit, scoring.bundle.manifest.classes, calibration
    passing = c.passes(fit.scores[fit.examples], classes)
    unknown = None
    if count := len(passing):
        low, high = count_interval(int(passing.sum()), count)
        unknown = {"share": float(passing.mean()), "low": low, "high": high, "photos": count}
    return {
        "accept": c.accept,
        "known": {"share": c.expected, "low": c.low, "high": c.high, "photos": c.photos},
        "unknown": unknown,
        "site": [int(c.passes(scoring.scores, classes).sum()), len(scoring.scores)],
    }


def _verdicts(scores: Scores, calibration: Calibration, classes: tuple[str, ...]) -> np.ndarray:
    """Each photo's class, or "unknown"."""
    return np.array([*classes, UNKNOWN], object)[np.where(calibration.passes(scores, classes), scores.labels, -1)]


def _site_photo(session: Session, number: int) -> Json:
    return {"key": session.site.photos[number].key, "name": session.site.photos[number].name, "onSite": True}


def _own_photo(support: Support, row: int | np.integer) -> Json:
    return {"key": str(support.keys[row]), "name": support.names[row]}
