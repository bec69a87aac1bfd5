"""`fobor teach`: more photos, new classes and examples of unknowns for a bundle, where it is deployed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fobor.bundle.bundle import BUNDLES, ENCODER_GRAPH, SUPPORT, Bundle
from fobor.bundle.revisions import revise
from fobor.bundle.storage import PathLike
from fobor.calib.calibration import Calibration, Goal
from fobor.calib.fit import Fit, fit, scored_by
from fobor.calib.support import MAX_PHOTOS_A_CLASS, Role, Row, Support
from fobor.errors import FoborError, check
from fobor.head.spec import UNKNOWN
from fobor.inputs.datasets.dataset import MAX_CLASSES
from fobor.system.progress import log
from fobor.teaching.compose import compose
from fobor.teaching.encoding import BundleEncoder
from fobor.teaching.material import Given, find_class, gather
from fobor.teaching.photos import read_photos
from fobor.teaching.summary import describe, review, some

REMEDY = "Check that each folder holds only its own photos, and that none of them is blank."
LEARNED = (Role.TRAINING, Role.UNKNOWN)


@dataclass
class Lesson:
    """What a teach did. `added` counts the photos by class, and `examples` those of unknowns.

    Of those, `moved` had another label before, and `corrected` got a wrong answer from the bundle as it was.
    `repeated` photos were there already, and `dropped` ones made way to keep the support set within its size.
    """

    bundle: Bundle
    added: Counter[str] = field(default_factory=Counter)
    examples: int = 0
    new_classes: tuple[str, ...] = ()
    forgotten: tuple[str, ...] = ()
    moved: int = 0
    corrected: int = 0
    repeated: int = 0
    dropped: int = 0

    @property
    def calibration(self) -> Calibration:
        return self.bundle.manifest.calibration

    def __str__(self) -> str:
        counts = some([f"{name} ({count})" for name, count in self.added.items()])
        lines = {
            f"Added {self.added.total()} photos: {counts}.": self.added,
            f"New classes: {some(list(self.new_classes))}.": self.new_classes,
            f"Added {self.examples} examples of unknowns.": self.examples,
            f"{self.moved} of the photos had another label before.": self.moved,
            f"The bundle got {self.corrected} of them wrong before.": self.corrected,
            f"{self.repeated} photos had been taught already, and count once.": self.repeated,
            f"Forgot {some(list(self.forgotten))}.": self.forgotten,
            f"{self.dropped} photos made way, since a bundle keeps {MAX_PHOTOS_A_CLASS} a class.": self.dropped,
        }
        return "\n".join([line for line, applies in lines.items() if applies] + describe(self.calibration))


def teach(
    bundle: PathLike,
    photos: PathLike | Mapping[str, Any] | None = None,
    *,
    unknown: Any = (),
    forget: str | Iterable[str] = (),
    output: PathLike | None = None,
    accept: float | None = None,
    max_false_accept: float | None = None,
    per_class: bool | None = None,
    bgr: bool = False,
    workers: int | None = None,
    **engine: Any,
) -> Lesson:
    """Refit a bundle's head and threshold with more photos, in place or as `output`. `undo` takes it back.

    `photos` is a folder of classes, such as one that serve-batch has sorted, or a mapping from each class to its
    photos. Those, and `unknown`, can be folders or anything that `Detector.predict` takes. The other keywords are
    those of `Detector.load` that choose an engine.
    """
    goal, forget = Goal(accept, max_false_accept, per_class), [forget] if isinstance(forget, str) else list(forget)
    target = Path(output or bundle)
    in_place = target.resolve() == Path(bundle).resolve()
    BUNDLES.check_replaceable(target, keep_others=in_place)
    with BUNDLES.locked(target):
        opened = Bundle.open(bundle)
        _check_teachable(opened)
        old = opened.manifest
        given = gather(photos, unknown, old.classes, bgr)
        check(bool(given or forget), "there is nothing to teach. Give a folder of classes, --unknown or --forget.")
        forgotten = tuple(dict.fromkeys(_own_class(name, old.classes) for name in forget))
        support = opened.support()
        encoder, lesson = BundleEncoder(opened, support, **engine), Lesson(opened, forgotten=forgotten)
        classes, support = _learned(lesson, support, given, encoder, workers)
        goal = goal.over(old.calibration.goal)
        if in_place and not (lesson.added or lesson.examples or forgotten or goal != old.calibration.goal):
            log.info("%s has been taught all of those photos already, so it stays as it is.", bundle)
            return lesson

        bounded = support.bounded()
        lesson.dropped = int(support.photos(*Role).sum() - bounded.photos(*Role).sum())
        head = encoder.head.of_classes([old.classes.index(name) if name in old.classes else None for name in classes])
        fitted = fit(bounded, head, classes, goal, keep_suspects=old.keep_suspects)
        _review(fitted, bounded.names[bounded.lessons > len(old.changes)].tolist())

        def write(folder: Path) -> None:
            compose(folder, opened.path(ENCODER_GRAPH), fitted.head, encoder.probe.pixels, encoder.probe_features)
            (folder / SUPPORT).write_bytes(bounded.to_bytes())

        new = replace(
            old,
            classes=classes,
            terms=fitted.head.spec.terms,
            head=msgspec.to_builtins(fitted.head.spec),
            calibration=fitted.calibration,
            changes=(*old.changes, "teach"),
            light=bounded.light_ranges(len(classes)),
        )
        lesson.bundle = revise(opened, new, write, None if in_place else target)
    log.info("%s", lesson)
    return lesson


def _check_teachable(bundle: Bundle) -> None:
    manifest = bundle.manifest
    check(
        bundle.has_support or bool(manifest.origin),
        f"{bundle.folder} has format 1, which keeps no features of its photos, so it needs exporting again to be "
        "taught. Run `fobor export` on its model.",
    )
    check(
        bundle.has_support,
        f"{bundle.folder} has the {manifest.score} score, which learns nothing from photos. Only a bundle with the "
        "default score, fused, can be taught.",
    )


def _own_class(name: str, classes: Sequence[str]) -> str:
    if not (found := find_class(name, classes)):
        raise FoborError(f'the bundle has no class "{name}" to forget. It has {some(list(classes))}.')
    return found


def _learned(
    lesson: Lesson, support: Support, given: list[Given], encoder: BundleEncoder, workers: int | None
) -> tuple[tuple[str, ...], Support]:
    """The classes and the support set after the lesson, whose counts are filled in. New classes come last."""
    old = lesson.bundle.manifest
    every = tuple(dict.fromkeys([*old.classes, *(each.label for each in given if each.label)]))
    check(len(every) <= MAX_CLASSES, f"that would make {len(every)} classes, and the limit is {MAX_CLASSES}.")
    support = support[~np.isin(support.labels, [every.index(name) for name in lesson.forgotten])]
    sizes = Counter(support.labels[support.photos(*LEARNED)].tolist())
    if (new := encoder.encode(_new_photos(lesson, support, given, every, workers), sizes)) is not None:
        before = scored_by(encoder.head, new)
        answers = np.where(old.calibration.passes(before, old.classes), before.probabilities.argmax(1), UNKNOWN)
        wrong = new.keys[(answers != new.labels) & (new.labels < len(old.classes)) & (new.views == 0)]
        lesson.corrected = len(wrong)
        support = support[~np.isin(support.keys, new.keys)] + replace(new, corrections=1 * np.isin(new.keys, wrong))

    filled = set(support.labels[support.photos(Role.TRAINING)].tolist())
    for label, name in enumerate(old.classes):
        check(
            label in filled or name in lesson.forgotten,
            f'all the photos of "{name}" would move to other labels. To drop the class, add --forget "{name}".',
        )
    check(bool(filled), "that would leave the bundle with no class. Keep one, or teach a new one in the same command.")
    classes = tuple(every[label] for label in sorted(filled))
    lesson.new_classes = tuple(name for name in classes if name not in old.classes)
    return classes, support.of_classes(sorted(filled))


def _new_photos(
    lesson: Lesson, support: Support, given: list[Given], classes: Sequence[str], workers: int | None
) -> Iterator[tuple[Row, np.ndarray]]:
    """The photos that the support set does not hold under the same label."""
    old, numbers = lesson.bundle.manifest, {name: label for label, name in enumerate(classes)}
    learned = support[support.photos(*LEARNED)]
    held = dict(zip(learned.keys.tolist(), learned.labels.tolist(), strict=True))
    seen: dict[str, Given] = {}
    for photo in read_photos([each.source for each in given], old.preprocessing, workers) if given else ():
        each = given[photo.number]
        label, twin = numbers.get(each.label or "", UNKNOWN), seen.setdefault(photo.key, each)
        check(twin.label == each.label, f"{twin.name} and {each.name} are the same photo, with two labels. Remove one.")
        if twin is not each or held.get(photo.key) == label:
            lesson.repeated += 1
            continue
        lesson.moved += photo.key in held
        lesson.examples += not each.label
        lesson.added.update([each.label] if each.label else [])
        role = Role.TRAINING if each.label else Role.UNKNOWN
        yield Row(photo.key, each.name, label, role, lesson=len(old.changes) + 1), photo.pixels
    if given:
        check(bool(seen), f"none of the photos, such as {given[0].name}, can be read.")


def _review(fitted: Fit, taught: list[str]) -> None:
    """Only this lesson's suspects are named, since export has named the others."""
    if odd := sorted(set(fitted.suspects) & set(taught)):
        log.warning(
            "These photos do not look like their class: %s. They are learned, but do not set the threshold. If one "
            "is misfiled, teach it under its right label.",
            some(odd),
        )
    review(replace(fitted, suspects=[]), REMEDY)
