"""`fobor eval`: how well a bundle tells known photos from unknown ones."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from fobor.analysis.figures import Evaluation
from fobor.analysis.report import check_report_path, report_evaluation
from fobor.errors import check
from fobor.inputs.datasets.crops import origin_of
from fobor.inputs.datasets.dataset import cropped_classes
from fobor.inputs.datasets.layouts import boxes_to_evaluate
from fobor.inputs.datasets.naming import class_name, find_class
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.walk import Walk, is_photo_name, locate
from fobor.inputs.text_files import read_lines
from fobor.runtime.detector import Detector
from fobor.runtime.results import Result
from fobor.system.files import PathLike, as_paths
from fobor.system.progress import log, progress
from fobor.system.wording import counted
from fobor.teaching.photos import apart

OTHER_BOXES = "boxes of other classes"


def evaluate(
    bundle: PathLike | Detector,
    known: PathLike,
    unknown: PathLike | Iterable[PathLike] | Mapping[str, PathLike] = (),
    *,
    root: PathLike | None = None,
    min_accept: float | None = None,
    max_false_accept: float | None = None,
    report: PathLike | None = None,
    **loading: Any,
) -> Evaluation:
    """Each set is a folder, or an image list with lines of "path label", whose paths may be relative to `root`.

    A set can also be photos with boxes. Among the `known` boxes, those of classes that the bundle lacks are unknowns.
    `report` names an HTML page to write. The result's `shortfalls` say where the bundle misses `min_accept` or
    `max_false_accept`. The other keywords are `Detector.load`'s.
    """
    sources = _named(unknown)
    for name, share in (("min-accept", min_accept), ("max-false-accept", max_false_accept)):
        check(share is None or 0 <= share <= 1, f"{name} is {share}. Use a share from 0 to 1, such as 0.05 or 0.9.")
    check(
        root is None or any(map(_is_list, [known, *sources.values()])),
        "--root is where an image list's paths start, and no set is an image list. Leave it out.",
    )
    check_report_path(report)
    with Detector.given(bundle, loading) as detector:
        manifest = detector.bundle.manifest
        listed, unknown_paths = _list(known, root, manifest.preprocessing), {}
        truths = dict(zip(listed, _truths(list(listed.values()), manifest.classes), strict=True))
        if others := [path for path, truth in truths.items() if not truth and origin_of(path)]:
            check(len(others) < len(listed), f"no box in {known} is of the bundle's classes. Pass it as --unknown.")
            unknown_paths[OTHER_BOXES] = others
        check(
            bool(sources or others) or max_false_accept is None,
            "--max-false-accept needs unknown photos. Pass --unknown DIR.",
        )
        paths = [path for path, truth in truths.items() if truth or not origin_of(path)]
        for name, source in sources.items():
            paths, unknown_paths[name] = apart(paths, list(_list(source, root, manifest.preprocessing)))
        results = _score(detector, str(known), paths)
        sets = {name: _score(detector, name, others) for name, others in unknown_paths.items()}
        truth = [truths[result.path or ""] for result in results]
        if 0 < (missing := truth.count(None)) < len(truth):
            log.warning("Accuracy leaves out %s in no folder named after a class.", counted(missing, "known photo"))
        asked = len(paths) + sum(map(len, unknown_paths.values()))
        errors = asked - len(results) - sum(map(len, sets.values()))
        evaluation = Evaluation(
            results, truth, sets, errors, detector.threshold, len(detector.classes), min_accept, max_false_accept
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
    names = [name for name, _ in pairs]
    return {name if names.count(name) == 1 else path: path for name, path in pairs}


def _is_list(source: PathLike) -> bool:
    return os.path.isfile(source) and not is_photo_name(os.fspath(source))


def _list(source: PathLike, root: PathLike | None, preprocessing: Preprocessing) -> dict[str, tuple[str, ...] | int]:
    """Each photo, with what may name its class: its folders, its box's label, or an image list's class number."""
    source = os.fspath(source)
    listed: dict[str, tuple[str, ...] | int] = {}
    if boxes := boxes_to_evaluate(Path(source)):
        by_class = cropped_classes(boxes, preprocessing)
        listed = {path: (name,) for name, paths in by_class.items() for path in paths}
    elif _is_list(source):
        for line in filter(None, (line.strip(",;") for line in read_lines(source))):
            row = re.fullmatch(r'(.+?)(?:[\s,;]+"?(-?\d+)(?:\.0+)?"?)?', line)
            assert row
            if path := locate(row[1], root or os.path.dirname(source)):
                listed[path] = int(row[2]) if row[2] else Path(path).parts[-2:-1]
    else:
        own_name = Path(os.path.abspath(source)).name
        listed = {path: (*Path(os.path.relpath(path, source)).parts[:-1], own_name) for path in Walk([source])}
    check(bool(listed), f"there are no photos in {source}. Check the path.")
    return listed


def _truths(clues: list[tuple[str, ...] | int], classes: tuple[str, ...]) -> list[str | None]:
    """Each photo's class, from its number or from the outermost of its folders that is named after one."""
    find = cache(partial(find_class, classes=classes))

    def truth(clue: tuple[str, ...] | int) -> str | None:
        if isinstance(clue, int):
            return classes[clue] if 0 <= clue < len(classes) else None
        return next(filter(None, (find(class_name(Path(folder))) for folder in clue)), None)

    return [truth(clue) for clue in clues]


def _score(detector: Detector, name: str, paths: list[str]) -> list[Result]:
    results = list(progress(detector.stream(paths), name, "photos", len(paths)))
    errors = [result for result in results if result.error]
    for result in errors[:5]:
        log.warning("Left out %s: %s", result.path, result.error)
    check(len(errors) < len(results), f"no photo of {name} could be read. For an image list, check --root.")
    return [result for result in results if not result.error]
