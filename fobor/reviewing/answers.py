"""A review's answers, which are on the disk before the page is told that they count."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from uuid import uuid4

import msgspec

from fobor.errors import FoborError
from fobor.system.files import replacing


@dataclass(frozen=True)
class Answer:
    """What some photos show, by their keys: a class or "unknown". With no `label`, the bundle is to forget them."""

    keys: tuple[str, ...]
    label: str | None
    id: str = ""


@dataclass(frozen=True)
class _Stored:
    """The `applied` answers are those of the latest lesson, which gave the bundle that `revision`."""

    pending: tuple[Answer, ...] = ()
    applied: tuple[Answer, ...] = ()
    revision: str = ""


class Answers:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        try:
            self._stored = msgspec.json.decode(path.read_bytes(), type=_Stored) if path.exists() else _Stored()
        except msgspec.DecodeError as error:
            raise FoborError(f"{path} is damaged ({error}). Restore it, or remove it to drop its answers.") from None

    @property
    def pending(self) -> tuple[Answer, ...]:
        """Those that have not been applied. Of two answers about one photo, the later counts."""
        return self._stored.pending

    def add(self, answer: Answer) -> None:
        self._change(lambda now: replace(now, pending=(*now.pending, replace(answer, id=uuid4().hex))))

    def take_back(self, answer_id: str) -> None:
        self._change(lambda now: replace(now, pending=tuple(each for each in now.pending if each.id != answer_id)))

    def mark_applied(self, answers: Sequence[Answer], revision: str) -> None:
        self._change(lambda now: _Stored(tuple(a for a in now.pending if a not in answers), tuple(answers), revision))

    def mark_undone(self, revision: str) -> None:
        """The answers that made that revision are pending again, so that a wrong one can be put right."""
        self._change(lambda now: _Stored(now.applied + now.pending) if now.revision == revision else now)

    def _change(self, changed: Callable[[_Stored], _Stored]) -> None:
        with self._lock:
            stored = changed(self._stored)
            self._path.parent.mkdir(exist_ok=True)
            with replacing(self._path) as file:
                file.write(msgspec.json.encode(stored))
            self._stored = stored
