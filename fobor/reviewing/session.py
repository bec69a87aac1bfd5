"""One review: a bundle, a site's photos, the groups to ask about, and what becomes of the answers."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fobor.bundle.bundle import BUNDLES, Bundle
from fobor.bundle.revisions import undo
from fobor.calib.calibration import Goal, Scores
from fobor.errors import FoborError, check
from fobor.inputs.datasets.naming import UNKNOWN, find_class, is_unknown, same_name
from fobor.reviewing.album import Album
from fobor.reviewing.answers import Answer, Answers
from fobor.system.progress import log
from fobor.teaching.calibrating import calibrate
from fobor.teaching.encoding import BundleEncoder
from fobor.teaching.lesson import Lesson, as_it_stands
from fobor.teaching.refit import Refit
from fobor.teaching.site import Site
from fobor.teaching.suggesting import Group, groups_of

LONGEST_NAME = 100


@dataclass
class Scoring:
    """What one revision of the bundle makes of the site's photos with those `numbers`."""

    encoder: BundleEncoder
    bundle: Bundle
    numbers: np.ndarray
    scores: Scores
    groups: list[Group] = field(default_factory=list)

    @cached_property
    def refit(self) -> Refit:
        return as_it_stands(self.encoder)


@dataclass(frozen=True)
class Draft:
    """The lesson that some `answers` make, and its `scores` for the site's photos that it has not learned from."""

    answers: tuple[Answer, ...]
    lesson: Lesson
    numbers: np.ndarray
    scores: Scores


class Session:
    """Whatever scores, fits or writes the bundle runs as a `job`, one at a time, so that answers never wait for it."""

    def __init__(self, encoder: BundleEncoder, site: Site, folder: Path, training: Sequence[str]) -> None:
        self.encoder, self.site, self.answers = encoder, site, Answers(folder / "answers.json")
        self.album, self._path = Album(encoder.bundle, folder / ".photos", training), encoder.bundle.folder
        self._worker = ThreadPoolExecutor(1, "fobor-review")
        self._draft: Draft | None = None
        self._checksum: str | None = encoder.bundle.checksum
        self._scoring = self.job(self._score)

    def close(self) -> None:
        """A lesson that is being written is finished first."""
        self.site.stop.set()
        self._worker.shutdown(cancel_futures=True)
        self.album.close()

    def job[T](self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._worker.submit(work, *arguments)

    def latest(self) -> Scoring | None:
        """None while the photos are being scored, which starts again whenever any program changes the bundle."""
        if self._scoring.done() and (checksum := BUNDLES.stated_checksum(self._path)) != self._checksum:
            self._checksum, self.site.done, self._scoring = checksum, 0.0, self.job(self._score)
        return self._scoring.result() if self._scoring.done() else None

    @property
    def scoring(self) -> Scoring:
        if not (scoring := self.latest()):
            raise FoborError("the photos are being scored. Try again when that is done.")
        return scoring

    def answer(self, keys: Sequence[str], label: str | None) -> None:
        check(bool(keys), "no photo is ticked. Tick those that the answer is about, or skip the group.")
        if label is None:
            check(set(keys) <= set(self.encoder.support.keys), "the bundle no longer has that photo. Reload the page.")
        else:
            check(all(key in self.site.numbers for key in keys), "that photo is not in this review. Reload the page.")
            label = same_name(" ".join(label.split())) if label not in self.classes else label
            is_name = label in self.classes or (0 < len(label) <= LONGEST_NAME and label.isprintable())
            check(is_name, f"a class needs a name of 1 to {LONGEST_NAME} letters, digits or other marks.")
            label = UNKNOWN if is_unknown(label) else find_class(label, self.classes) or label
        self.answers.add(Answer(tuple(keys), label))

    @property
    def classes(self) -> list[str]:
        """The bundle's, and then those that pending answers have started."""
        started = [answer.label for answer in self.answers.pending if answer.label and answer.label != UNKNOWN]
        return list(dict.fromkeys([*self.encoder.bundle.manifest.classes, *started]))

    @property
    def usable(self) -> tuple[Answer, ...]:
        """The pending answers, less those about the photos of another review, which wait for that one."""
        return tuple(a for a in self.answers.pending if not a.label or any(key in self.site.numbers for key in a.keys))

    def add_groups(self, scoring: Scoring) -> None:
        rest = ~np.isin(scoring.numbers, [number for group in scoring.groups for number in group.members])
        scoring.groups = scoring.groups + groups_of(
            self.encoder, self.site, scoring.numbers[rest], scoring.scores[rest]
        )

    def draft(self) -> Draft:
        answers, bundle = self.usable, self.scoring.bundle
        if self._draft and (self._draft.answers, self._draft.lesson.bundle) == (answers, bundle):
            return self._draft
        check(bool(answers), "there are no answers to apply yet.")
        said = {key: answer.label for answer in answers for key in answer.keys}
        taught = {
            self.site.numbers[k]: None if label == UNKNOWN else label
            for k, label in said.items()
            if label and k in self.site.numbers
        }
        lesson = Lesson(self.encoder, taught.values())
        lesson.remove([key for key, label in said.items() if not label])
        if taught:
            lesson.add_answers(self.site.rows(self.encoder.offered, list(taught)), list(taught.values()))
        lesson.complete()
        after = lesson.fit(Goal())
        self._draft = Draft(answers, lesson, *self.site.score(lesson.head, after.fit.head, after.support))
        return self._draft

    def apply(self, answer_ids: Sequence[str], revision: str, force: bool) -> None:
        """Only the lesson that the person has been shown is written."""
        self._check_revision(revision)
        check([answer.id for answer in self.usable] == list(answer_ids), "the answers have changed. Check them again.")
        draft = self.draft()
        draft.lesson.judge(only_warn=force)
        self.album.keep((key for answer in draft.answers if answer.label for key in answer.keys), self.site)
        with BUNDLES.locked(self._path):
            draft.lesson.write()
        self.answers.mark_applied(draft.answers, draft.lesson.result.bundle.revision)
        log.info("%s", draft.lesson.result)

    def undo(self, revision: str) -> None:
        with BUNDLES.locked(self._path):
            self._check_revision(revision)
            undo(self._path)
        self.answers.mark_undone(revision)

    def set_accept(self, accept: float, revision: str) -> None:
        with BUNDLES.locked(self._path):
            self._check_revision(revision)
            calibrate(self._path, accept=accept)

    def _check_revision(self, revision: str) -> None:
        check(self.scoring.bundle.revision == revision, "the bundle has changed meanwhile. Look at it again.")

    def _score(self) -> Scoring:
        encoder = self.encoder
        if self._checksum != encoder.bundle.checksum:
            encoder.take_up(bundle := Bundle.open(self._path), bundle.support())
        scoring = Scoring(encoder, encoder.bundle, *self.site.score(encoder.offered, encoder.head, encoder.support))
        self.add_groups(scoring)
        return scoring
