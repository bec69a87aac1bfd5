"""A lesson: a change to what a bundle knows, which is put together, fitted and checked before anything is written."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fobor.bundle.bundle import ENCODER_GRAPH, Bundle
from fobor.bundle.revisions import revise
from fobor.calib.calibration import DEFAULT_ACCEPT, Calibration, Goal
from fobor.calib.fit import scores_of
from fobor.calib.support import MAX_PHOTOS_A_CLASS, Entry, Role, Support
from fobor.errors import FoborError, check
from fobor.head.spec import UNKNOWN
from fobor.inputs.datasets.dataset import MAX_CLASSES
from fobor.inputs.datasets.naming import find_class
from fobor.system.progress import log
from fobor.system.wording import counted
from fobor.teaching.class_names import with_names
from fobor.teaching.compose import compose
from fobor.teaching.encoding import BundleEncoder
from fobor.teaching.guessing import sure_unknowns, with_guesses
from fobor.teaching.lesson_check import LessonCheck
from fobor.teaching.material import Given
from fobor.teaching.photos import read_photos
from fobor.teaching.refit import Refit, inherited_goal, refit
from fobor.teaching.site import Site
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

    `guessed` counts the unlabelled photos that were taken for unknowns, and `withdrawn` the earlier such guesses that
    no longer hold. `removed` photos were taken out in a review.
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
    guessed: int = 0
    withdrawn: int = 0
    removed: int = 0
    check: LessonCheck | None = None
    summary: list[str] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not any((self.added, self.examples, self.forgotten, self.guessed, self.withdrawn, self.removed))

    @property
    def changes(self) -> list[str]:
        """What was learned and dropped, in sentences."""
        counts = some([f"{name} ({count})" for name, count in self.added.items()])
        lines = {
            f"Added {counted(self.added.total(), 'photo')}: {counts}.": self.added,
            f"New classes: {some(self.new_classes)}.": self.new_classes,
            f"The names of these help to find them: {some(self.named)}.": self.named,
            f"Added {counted(self.examples, 'example')} of unknowns.": self.examples,
            f"Took {counted(self.guessed, 'unlabelled photo')} for unknowns.": self.guessed,
            f"Dropped {counted(self.withdrawn, 'photo')} that it had taken for unknowns.": self.withdrawn,
            f"Removed {counted(self.removed, 'photo')}.": self.removed,
            f"{self.moved} of the photos had another label before.": self.moved,
            f"The bundle got {self.corrected} of them wrong before.": self.corrected,
            f"Left out {counted(self.repeated, 'repeat')}, since a photo or a still scene counts once.": self.repeated,
            f"Forgot {some(self.forgotten)}.": self.forgotten,
            f"{counted(self.dropped, 'photo')} made way, as it keeps {MAX_PHOTOS_A_CLASS} a class.": self.dropped,
        }
        return [line for line, applies in lines.items() if applies]

    def __str__(self) -> str:
        return "\n".join(self.changes + (self.check.lines() if self.check else []) + self.summary)


class Lesson:
    """A change to the encoder's bundle. Add to it, then `complete`, `fit` and `write` it. They fill in its `result`.

    `labels` are the class names that photos will be given, with None for unknown.
    """

    def __init__(self, encoder: BundleEncoder, labels: Iterable[str | None], forget: Iterable[str] = ()) -> None:
        self.encoder, self.bundle, self.old = encoder, encoder.bundle, encoder.bundle.manifest
        self.number = len(self.old.changes) + 1
        forgotten = tuple(dict.fromkeys(_own_class(name, self.old.classes) for name in forget))
        self.result = TeachResult(self.bundle, self.old.calibration, forgotten=forgotten)
        names = dict.fromkeys([*self.old.classes, *filter(None, labels)])
        check(len(names) <= MAX_CLASSES, f"that would make {len(names)} classes, and the limit is {MAX_CLASSES}.")
        self._labels: dict[str | None, int] = {name: label for label, name in enumerate(names)} | {None: UNKNOWN}
        self._support = encoder.support[~np.isin(encoder.support.labels, [self._labels[name] for name in forgotten])]
        learned = self._support[self._support.photos(*LEARNED) & ~self._support.guessed]
        self._held = dict(zip(learned.keys.tolist(), learned.labels.tolist(), strict=True))

    def add_photos(self, given: list[Given], workers: int | None) -> None:
        """Encode the photos with their augmented views, and learn them."""
        if given and (new := self.encoder.encode(self._new_photos(given, workers), Counter(self._held.values()))):
            self._add(replace(new, corrections=1 * np.isin(new.keys, self._mistakes(new))))

    def add_answers(self, rows: Support, labels: Sequence[str | None]) -> None:
        """Learn a review's photos, from the rows that scoring them gave."""
        is_new = np.array([self._counts(key, label) for key, label in zip(rows.keys, labels, strict=True)])
        if new := as_answered(rows, np.array([self._labels[label] for label in labels]), self.number)[is_new]:
            self._mistakes(new)
            self._add(new)

    def remove(self, keys: Sequence[str]) -> None:
        gone = np.isin(self._support.keys, keys)
        self.result.removed += int((gone & (self._support.views == 0)).sum())
        self._support = self._support[~gone]

    def complete(self, unlabelled: Site | None = None) -> None:
        """Settle the `classes`, of which the new ones come last, and the `head` to fit. Then guess at unknowns."""
        old, result = self.old, self.result
        filled = sorted(set(self._support.labels[self._support.photos(Role.TRAINING)].tolist()))
        for label, name in enumerate(old.classes):
            check(
                label in filled or name in result.forgotten,
                f'all the photos of "{name}" would move to other labels. To drop the class, add --forget "{name}".',
            )
        check(
            bool(filled), "that would leave the bundle with no class. Keep one, or teach a new one in the same command."
        )
        self.classes = tuple(name for name, label in self._labels.items() if name and label in filled)
        new = {label: name for label, name in enumerate(self.classes) if name not in old.classes}
        head = self.encoder.offered.of_classes([label if label < len(old.classes) else None for label in filled])
        self.head, self._support, result.named = with_names(head, self._support.of_classes(filled), old, new)
        result.new_classes = tuple(new.values())
        if unlabelled or self._support.guessed.any():
            self._guess(unlabelled)

    def fit(self, asked: Goal) -> Refit:
        result, goal = self.result, asked.over(inherited_goal(self.old.calibration, self._support))
        self.after = refit(self._support, self.head, self.classes, goal, keep_outliers=self.old.keep_suspects)
        result.dropped = int(self._support.photos(*Role).sum() - self.after.support.photos(*Role).sum())
        result.calibration, result.summary = self.after.fit.calibration, self.after.summary()
        by_known = self.old.calibration.goal_by_known
        result.check = LessonCheck.of(as_it_stands(self.encoder), self.after, by_known, self.number)
        return self.after

    def judge(self, only_warn: bool) -> None:
        """Refuse a lesson that would do harm, or that would leave a detector of no use."""
        assert self.result.check
        _judge(self.result.check, only_warn)
        self.after.review(REMEDY, self.number)

    def write(self, output: Path | None = None) -> None:
        """The caller holds the bundle's lock."""

        def write(folder: Path) -> None:
            pictures = self.encoder.self_test.pixels, self.encoder.self_test_features
            compose(folder, self.bundle.path(ENCODER_GRAPH), self.after.fit.head, *pictures)
            self.after.write_support(folder)

        manifest = replace(self.old, **self.after.manifest_fields, changes=(*self.old.changes, "teach"))
        self.result.bundle = revise(self.bundle, manifest, write, output)

    def _add(self, new: Support) -> None:
        self._support = self._support[~np.isin(self._support.keys, new.keys)] + new

    def _mistakes(self, new: Support) -> np.ndarray:
        """The keys of the photos that the bundle gets wrong as it stands."""
        old, before = self.old, scores_of(self.encoder.head, new)
        answers = np.where(old.calibration.passes(before, old.classes), before.labels, UNKNOWN)
        wrong = new.keys[(answers != new.labels) & (new.labels < len(old.classes)) & (new.views == 0)]
        self.result.corrected += len(wrong)
        return wrong

    def _counts(self, key: str, label: str | None, is_repeat: bool = False) -> bool:
        """Whether a photo is new under its label, and no repeat. Either way it is counted in the result."""
        if is_repeat or self._held.get(key) == self._labels[label]:
            self.result.repeated += 1
            return False
        self.result.moved += key in self._held
        self.result.examples += not label
        self.result.added.update([label] if label else [])
        return True

    def _new_photos(self, given: list[Given], workers: int | None) -> Iterator[tuple[Entry, np.ndarray]]:
        seen: dict[str, Given] = {}
        still = StillFrames()
        for photo in read_photos([each.source for each in given], self.old.preprocessing, workers):
            each = given[photo.number]
            twin = seen.setdefault(photo.key, each)
            check(
                twin.label == each.label,
                f"{twin.name} and {each.name} are the same photo, with two labels. Remove one.",
            )
            role = Role.TRAINING if each.label else Role.UNKNOWN
            entry = Entry(photo.key, each.name, self._labels[each.label], role, lesson=self.number)
            # A photo that the bundle has under another label must move, even if it shows a still scene.
            is_still = still.repeats(entry, photo.pixels) and photo.key not in self._held
            if self._counts(photo.key, each.label, is_still or twin is not each):
                yield entry, photo.pixels
        check(bool(seen), f"none of the photos, such as {given[0].name}, can be read.")

    def _guess(self, site: Site | None) -> None:
        """Old guesses and new are judged by what people have taught alone, so that one never leads to another."""
        earlier, sure = self._support.keys[self._support.guessed], None
        taught, goal = self._support[~self._support.guessed], Goal(max(self.old.calibration.accept, DEFAULT_ACCEPT))
        judge = refit(taught, self.head, self.classes, goal, keep_outliers=self.old.keep_suspects)
        if site:
            numbers, scores = site.score(self.head, judge.fit.head, judge.support)
            chosen, account = sure_unknowns(judge, scores, site.lights[numbers])
            sure = site.rows(self.head, numbers[chosen]) if len(chosen) else None
            log.info("%s", account)
        self._support = with_guesses(self._support, judge, sure, self.number)
        now = self._support.keys[self._support.guessed]
        self.result.guessed, self.result.withdrawn = len(np.setdiff1d(now, earlier)), len(np.setdiff1d(earlier, now))


def as_answered(rows: Support, labels: np.ndarray, lesson: int) -> Support:
    """A review asks about doubtful photos. They are no fair sample, so like corrections they spare the threshold."""
    roles, ones = np.where(labels == UNKNOWN, Role.UNKNOWN, Role.TRAINING), np.ones(len(rows), int)
    return replace(rows, labels=labels, roles=roles, lessons=lesson * ones, corrections=ones)


def as_it_stands(encoder: BundleEncoder) -> Refit:
    """The bundle's own head, with the held-out scores of its photos."""
    old = encoder.bundle.manifest
    goal = old.calibration.goal_by_known
    return refit(encoder.support, encoder.head, old.classes, goal, keep_outliers=old.keep_suspects, keep_head=True)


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


def check_teachable(bundle: Bundle) -> None:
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
