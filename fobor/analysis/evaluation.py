"""`fobor eval`: how well a bundle tells known photos from unknown ones."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fobor.calib.metrics import auroc, fpr95
from fobor.errors import check
from fobor.progress import log, progress
from fobor.runtime.detector import Detector
from fobor.runtime.photos.walk import Walk, is_photo_name, locate, read_lines
from fobor.runtime.results import Result
from fobor.storage import PathLike, as_paths


@dataclass(frozen=True)
class UnknownSet:
    """Percentages. `false_accepts` is at the bundle's own threshold."""

    photos: int
    fpr95: float
    auroc: float
    false_accepts: float


@dataclass(frozen=True)
class Evaluation:
    """`truth` is each known photo's class, or None where its folder does not say. Rates are percentages."""

    known: list[Result]
    truth: list[str | None]
    unknown: dict[str, list[Result]]
    errors: int
    threshold: float

    @property
    def accepted(self) -> float:
        return _passing(self.known)

    @property
    def accuracy(self) -> float | None:
        right = [
            result.label == truth for result, truth in zip(self.known, self.truth, strict=True) if truth is not None
        ]
        return 100 * float(np.mean(right)) if right else None

    @property
    def sets(self) -> dict[str, UnknownSet]:
        known = _scores(self.known)
        return {
            name: UnknownSet(
                len(results),
                100 * fpr95(known, _scores(results)),
                100 * auroc(known, _scores(results)),
                _passing(results),
            )
            for name, results in self.unknown.items()
        }

    @property
    def average(self) -> UnknownSet:
        """Over the sets, each counting the same, as in the papers' tables."""
        photos, *rates = zip(*(asdict(row).values() for row in self.sets.values()), strict=True)
        return UnknownSet(sum(photos), *(float(np.mean(rate)) for rate in rates))

    def as_dict(self) -> dict[str, Any]:
        """The top-level `fpr95`, `auroc` and `false_accepts` are the averages."""
        average = {name: value for name, value in asdict(self.average).items() if name != "photos"}
        known = {"known_photos": len(self.known), "accuracy": self.accuracy, "accepted": self.accepted}
        sets = {name: asdict(row) for name, row in self.sets.items()}
        return {**average, **known, "threshold": self.threshold, "errors": self.errors, "unknown": sets}

    def __str__(self) -> str:
        rows = [*self.sets.items(), *([("average", self.average)] if len(self.unknown) > 1 else [])]
        width = max(len(name) for name in ("unknown set", *self.unknown))
        accuracy = "no class folders, so no accuracy" if self.accuracy is None else f"accuracy {self.accuracy:.1f}%"
        return "\n".join(
            [
                f"{'unknown set':{width}}  photos   FPR95   AUROC  accepted",
                *(
                    f"{name:{width}}  {r.photos:6}  {r.fpr95:6.2f}  {r.auroc:6.2f}  {r.false_accepts:7.1f}%"
                    for name, r in rows
                ),
                f"{len(self.known)} known photos: {accuracy}; {self.accepted:.1f}% accepted "
                f"at the threshold {self.threshold:.6g}.",
                *([f"{self.errors} photos could not be read, and are left out."] if self.errors else []),
            ]
        )


def _scores(results: list[Result]) -> np.ndarray:
    return np.array([result.score for result in results])


def _passing(results: list[Result]) -> float:
    return 100 * float(np.mean([result.verdict == "known" for result in results]))


def evaluate(
    bundle: PathLike | Detector,
    known: PathLike,
    unknown: PathLike | Iterable[PathLike] | Mapping[str, PathLike],
    *,
    root: PathLike | None = None,
    report: PathLike | None = None,
    **loading: Any,
) -> Evaluation:
    """Each set is a folder, or an image list with lines of "path label", whose paths may be relative to `root`.

    `report` names an HTML page to write. The other keywords are `Detector.load`'s.
    """
    from fobor.analysis.report import check_report_path, report_evaluation

    check_report_path(report)
    listed = _list(known, root)
    unknown_paths = {name: list(_list(source, root)) for name, source in _named(unknown).items()}
    with ExitStack() as stack:
        detector = (
            bundle
            if isinstance(bundle, Detector)
            else stack.enter_context(Detector.load(bundle, throughput=True, **loading))
        )
        results = _score(detector, str(known), list(listed))
        sets = {name: _score(detector, name, paths) for name, paths in unknown_paths.items()}
        truth = _truths([listed[result.path or ""] for result in results], detector.classes)
        asked = len(listed) + sum(map(len, unknown_paths.values()))
        evaluation = Evaluation(
            results, truth, sets, asked - len(results) - sum(map(len, sets.values())), detector.threshold
        )
        if report:
            report_evaluation(evaluation, detector.bundle, report)
    return evaluation


def _named(unknown: PathLike | Iterable[PathLike] | Mapping[str, PathLike]) -> Mapping[str, PathLike]:
    """A set is called by what stands before "=", or else by its last name, or by its whole path if two share that."""
    if isinstance(unknown, Mapping):
        return unknown
    pairs = []
    for source in as_paths(unknown):
        name, equals, path = source.partition("=")
        whole = Path(os.path.abspath(source))
        pairs.append(
            (name, path) if equals and not whole.exists() else (whole.name if whole.is_dir() else whole.stem, source)
        )
    check(bool(pairs), "eval needs unknown photos. Pass --unknown DIR.")
    names = [name for name, _ in pairs]
    return {name if names.count(name) == 1 else path: path for name, path in pairs}


def _list(source: PathLike, root: PathLike | None) -> dict[str, tuple[str, ...] | int]:
    """Each photo, with what may name its class: the folders that it lies in, or an image list's class number."""
    source = os.fspath(source)
    listed: dict[str, tuple[str, ...] | int] = {}
    if os.path.isfile(source) and not is_photo_name(source):
        for line in read_lines(source):
            row = re.fullmatch(r"(.+?)(?:[\s,;]+(-?\d+))?", line)
            assert row
            if path := locate(row[1], root or os.path.dirname(source)):
                listed[path] = int(row[2]) if row[2] else Path(path).parts[-2:-1]
    else:
        own_name = Path(os.path.abspath(source)).name
        listed = {path: (*Path(os.path.relpath(path, source)).parts[:-1], own_name) for path in Walk([source])}
    check(bool(listed), f"there are no photos in {source}. Check the path.")
    return listed


def _truths(clues: list[tuple[str, ...] | int], classes: tuple[str, ...]) -> list[str | None]:
    names = {unicodedata.normalize("NFC", name): name for name in classes}

    def truth(clue: tuple[str, ...] | int) -> str | None:
        if isinstance(clue, int):
            return classes[clue] if 0 <= clue < len(classes) else None
        spelled = (
            unicodedata.normalize("NFC", os.fsencode(folder).decode(errors="backslashreplace")) for folder in clue
        )
        return next((names[folder] for folder in spelled if folder in names), None)

    truths = [truth(clue) for clue in clues]
    if 0 < (missing := truths.count(None)) < len(truths):
        log.warning("%d known photos lie in no folder named after a class, so accuracy leaves them out.", missing)
    return truths


def _score(detector: Detector, name: str, paths: list[str]) -> list[Result]:
    results = list(progress(detector.stream(paths), name, "photos", len(paths)))
    errors = [result for result in results if result.error]
    for result in errors[:5]:
        log.warning("Left out %s: %s", result.path, result.error)
    check(len(errors) < len(results), f"no photo of {name} could be read. For an image list, check --root.")
    return [result for result in results if not result.error]
