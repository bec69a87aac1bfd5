"""What `teach` is given: photos by class, from a folder in any layout or from Python, and examples of unknowns."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fobor.bundle.storage import PathLike
from fobor.errors import check
from fobor.inputs.datasets.folders import subfolders
from fobor.inputs.datasets.layouts import find_layout
from fobor.inputs.datasets.naming import UNKNOWN, class_name, is_unknown, same_name
from fobor.inputs.photos.sources import as_many, captured, from_bgr, path_of
from fobor.inputs.photos.walk import Walk
from fobor.serving.sorting import folder_name
from fobor.system.progress import log
from fobor.teaching.photos import short_name


class Given(NamedTuple):
    """A photo to teach. `label` is its class's name, or None for an example of an unknown."""

    source: Any
    name: str
    label: str | None


def gather(photos: PathLike | Mapping[str, Any] | None, unknown: Any, classes: Sequence[str], bgr: bool) -> list[Given]:
    """Class names come out as `classes` spell them, where they name one of those."""
    by_class = {} if photos is None else photos if isinstance(photos, Mapping) else _in_folder(Path(photos), classes)
    given: list[Given] = []
    for name, sources in by_class.items():
        check(isinstance(name, str) and bool(name.strip()), f"{name!r} is no name for a class. Use some text.")
        given += _listed(sources, None if is_unknown(name) else find_class(name, classes) or name)
    check(bool(given) or photos is None, "there are no photos to teach in what was given. Check the path.")
    examples = list(_listed(unknown, None))
    check(bool(examples) or not any(map(path_of, as_many(unknown))), "--unknown holds no photos. Check the path.")
    # A folder of unknowns may lie among the class folders, and then it is no class.
    named = {os.path.realpath(path) for each in examples if (path := path_of(each.source))}
    given = [each for each in given if not _is_among(each, named)] + examples
    return [each._replace(source=from_bgr(each.source)) for each in given] if bgr else given


def find_class(name: str, classes: Sequence[str]) -> str | None:
    """The class that a folder's name stands for: itself, its sorted folder, or itself in another letter case."""
    name = same_name(name)
    exact = [each for each in classes if name in (same_name(each), same_name(folder_name(each)))]
    loose = [each for each in classes if name.strip().casefold() == same_name(each).casefold()]
    return exact[0] if exact else loose[0] if len(loose) == 1 else None


def _in_folder(root: Path, classes: Sequence[str]) -> Mapping[str, list[Path]]:
    check(root.exists(), f"{root} does not exist.")
    if root.is_dir() and not subfolders(root):
        name = class_name(Path(os.path.abspath(root)))
        if is_unknown(name) or find_class(name, classes):
            return {name: [root]}
    layout = find_layout(root, classes)
    if layout.val or layout.val_source:
        log.info("Left out the validation split of %s. `fobor calibrate` takes such photos.", root)
    return layout.train


def _listed(sources: Any, label: str | None) -> Iterator[Given]:
    many = as_many(sources)
    if isinstance(many, list | tuple) and all(map(path_of, many)):
        yield from (Given(path, short_name(path), label) for path in Walk(many))
    else:
        started = time.time()
        for number, source in enumerate(many, 1):
            yield Given(captured(source, started), f"{label or UNKNOWN}/photo {number}", label)


def _is_among(given: Given, paths: set[str]) -> bool:
    return bool(paths) and (path := path_of(given.source)) is not None and os.path.realpath(path) in paths
