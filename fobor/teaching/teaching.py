"""`fobor teach`: more photos, new classes and examples of unknowns for a bundle, where it is deployed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fobor.bundle.bundle import BUNDLES, ENCODER_GRAPH, Bundle
from fobor.bundle.revisions import revise
from fobor.calib.calibration import Calibration, Goal
from fobor.calib.fit import scores_of
from fobor.calib.support import MAX_PHOTOS_A_CLASS, Entry, Role, Support
from fobor.errors import FoborError, check
from fobor.head.spec import UNKNOWN
from fobor.inputs.datasets.dataset import MAX_CLASSES
from fobor.inputs.datasets.naming import find_class
from fobor.system.files import PathLike
from fobor.system.progress import log
from fobor.system.wording import counted
from fobor.teaching.class_names import with_names
from fobor.teaching.compose import compose
from fobor.teaching.encoding import BundleEncoder
from fobor.teaching.lesson_check import LessonCheck
from fobor.teaching.material import Given, gather
from fobor.teaching.photos import read_photos
from fobor.teaching.refit import inherited_goal, refit
from fobor.teaching.still_frames import StillFrames
from fobor.teaching.summary import some

REMEDY = "Check that each folder holds only its own photos, and that none of them is blank."
LEARNED = (Role.TRAINING, Role.UNKNOWN)


@dataclass
class TeachResult:
    """What a teach did. `added` counts the photos by class, and `examples` those of unknowns.

    Of those, `moved` had another label before, and `corrected` got a wrong answer from the bundle as it was.
    `repeated` photos were there already, or show the same still scene as another. `dropped` ones made way to keep the
    support set within its size. Of the new classes, the `named` ones have had their names read. `check` compares the
    bundle before and after. After a dry run, `bundle` is the unchanged one, and the rest says what would happen.
    """

    bundle: Bundle
    calibration: Calibration
    added: Counter[str] = field(default_factory=Counter)
    examples: int = 0
    new_classes: tuple[str, ...] = ()
    named: tuple[str, ...] = ()
    forgotten: tuple[str, ...] = ()
    moved: int = 0
    corrected: int = 0
    repeated: int = 0
    dropped: int = 0
    check: LessonCheck | None = None
    summary: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        counts = some([f"{name} ({count})" for name, count in self.added.items()])
        lines = {
            f"Added {counted(self.added.total(), 'photo')}: {counts}.": self.added,
            f"New classes: {some(self.new_classes)}.": self.new_classes,
            f"The names of these help to find them: {some(self.named)}.": self.named,
            f"Added {counted(self.examples, 'example')} of unknowns.": self.examples,
            f"{self.moved} of the photos had another label before.": self.moved,
            f"The bundle got {self.corrected} of them wrong before.": self.corrected,
            f"Left out {counted(self.repeated, 'repeat')}, since a photo or a still scene counts once.": self.repeated,
            f"Forgot {some(self.forgotten)}.": self.forgotten,
            f"{counted(self.dropped, 'photo')} made way, as it keeps {MAX_PHOTOS_A_CLASS} a class.": self.dropped,
        }
        checked = self.check.lines() if self.check else []
        return "\n".join([line for line, applies in lines.items() if applies] + checked + self.summary)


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
    force: bool = False,
    dry_run: bool = False,
    bgr: bool = False,
    workers: int | None = None,
    **engine: Any,
) -> TeachResult:
    """Refit a bundle's head and threshold with more photos, in place or as `output`. `undo` takes it back.

    `photos` is a folder of classes, such as one that serve-batch has sorted, or a mapping from each class to its
    photos. Those, and `unknown`, can be folders or anything that `Detector.predict` takes. A lesson that would do harm
    raises an error and changes nothing, unless you `force` it. A `dry_run` only reports. The other keywords are those
    of `Detector.load` that choose an engine.
    """
    asked, forget = Goal(accept, max_false_accept, per_class), [forget] if isinstance(forget, str) else list(forget)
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
        support, result = opened.support(), TeachResult(opened, old.calibration, forgotten=forgotten)
        encoder, lesson = BundleEncoder(opened, support, **engine), len(old.changes) + 1
        classes, taught = _learned(result, support, given, encoder, workers)
        if in_place and not (result.added or result.examples or forgotten or asked != Goal()):
            log.info("%s has been taught all of those photos already, so it stays as it is.", bundle)
            return result

        head = encoder.offered.of_classes(
            [old.classes.index(name) if name in old.classes else None for name in classes]
        )
        new = {label: name for label, name in enumerate(classes) if name in result.new_classes}
        head, taught, result.named = with_names(head, taught, old, new)
        goal = asked.over(inherited_goal(old.calibration, taught))
        after = refit(taught, head, classes, goal, keep_outliers=old.keep_suspects)
        result.dropped = int(taught.photos(*Role).sum() - after.support.photos(*Role).sum())
        result.calibration, result.summary = after.fit.calibration, after.summary()
        by_known = old.calibration.goal_by_known
        before = refit(support, encoder.head, old.classes, by_known, keep_outliers=old.keep_suspects, keep_head=True)
        result.check = LessonCheck.of(before, after, by_known, lesson)
        _judge(result.check, force or dry_run)
        after.review(REMEDY, lesson)

        def write(folder: Path) -> None:
            pictures = encoder.self_test.pixels, encoder.self_test_features
            compose(folder, opened.path(ENCODER_GRAPH), after.fit.head, *pictures)
            after.write_support(folder)

        if not dry_run:
            manifest = replace(old, **after.manifest_fields, changes=(*old.changes, "teach"))
            result.bundle = revise(opened, manifest, write, None if in_place else target)
    log.info("%s%s", result, "\nThis was a dry run, so the bundle is unchanged." if dry_run else "")
    return result


def _judge(found: LessonCheck, only_warn: bool) -> None:
    if not found.harms:
        return
    harm = f"this lesson would do harm, as {' and '.join(found.harms)}"
    blame = f" These photos disagree most with their labels: {some(found.doubtful)}." if found.doubtful else ""
    check(
        only_warn,
        f"{harm}, so the bundle is unchanged. {' '.join(found.lines())}{blame} Remove or relabel the wrong ones, or if "
        "the lesson is right, pass --force.",
    )
    log.warning("Only --force applies it: %s.%s", harm, blame)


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
        raise FoborError(f'the bundle has no class "{name}" to forget. It has {some(classes)}.')
    return found


def _learned(
    result: TeachResult, support: Support, given: list[Given], encoder: BundleEncoder, workers: int | None
) -> tuple[tuple[str, ...], Support]:
    """The classes and the support set after the lesson, whose counts are filled in. New classes come last."""
    old = result.bundle.manifest
    every = tuple(dict.fromkeys([*old.classes, *(each.label for each in given if each.label)]))
    check(len(every) <= MAX_CLASSES, f"that would make {len(every)} classes, and the limit is {MAX_CLASSES}.")
    support = support[~np.isin(support.labels, [every.index(name) for name in result.forgotten])]
    sizes = Counter(support.labels[support.photos(*LEARNED)].tolist())
    if (new := encoder.encode(_new_photos(result, support, given, every, workers), sizes)) is not None:
        before = scores_of(encoder.head, new)
        answers = np.where(old.calibration.passes(before, old.classes), before.labels, UNKNOWN)
        wrong = new.keys[(answers != new.labels) & (new.labels < len(old.classes)) & (new.views == 0)]
        result.corrected = len(wrong)
        support = support[~np.isin(support.keys, new.keys)] + replace(new, corrections=1 * np.isin(new.keys, wrong))

    filled = set(support.labels[support.photos(Role.TRAINING)].tolist())
    for label, name in enumerate(old.classes):
        check(
            label in filled or name in result.forgotten,
            f'all the photos of "{name}" would move to other labels. To drop the class, add --forget "{name}".',
        )
    check(bool(filled), "that would leave the bundle with no class. Keep one, or teach a new one in the same command.")
    classes = tuple(every[label] for label in sorted(filled))
    result.new_classes = tuple(name for name in classes if name not in old.classes)
    return classes, support.of_classes(sorted(filled))


def _new_photos(
    result: TeachResult, support: Support, given: list[Given], classes: Sequence[str], workers: int | None
) -> Iterator[tuple[Entry, np.ndarray]]:
    """The photos that the support set does not hold under the same label."""
    old, numbers = result.bundle.manifest, {name: label for label, name in enumerate(classes)}
    learned = support[support.photos(*LEARNED)]
    held = dict(zip(learned.keys.tolist(), learned.labels.tolist(), strict=True))
    seen: dict[str, Given] = {}
    still = StillFrames()
    for photo in read_photos([each.source for each in given], old.preprocessing, workers) if given else ():
        each = given[photo.number]
        label, twin = numbers.get(each.label or "", UNKNOWN), seen.setdefault(photo.key, each)
        check(twin.label == each.label, f"{twin.name} and {each.name} are the same photo, with two labels. Remove one.")
        role = Role.TRAINING if each.label else Role.UNKNOWN
        entry = Entry(photo.key, each.name, label, role, lesson=len(old.changes) + 1)
        # A photo that the bundle has under another label must move, even if it shows a still scene.
        if (
            (still.repeats(entry, photo.pixels) and photo.key not in held)
            or twin is not each
            or held.get(photo.key) == label
        ):
            result.repeated += 1
            continue
        result.moved += photo.key in held
        result.examples += not each.label
        result.added.update([each.label] if each.label else [])
        yield entry, photo.pixels
    if given:
        check(bool(seen), f"none of the photos, such as {given[0].name}, can be read.")
