"""What `teach` is given: photos by class, from a folder in any layout or from Python, and examples of unknowns."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fobor.errors import check
from fobor.inputs.datasets.dataset import photos_by_class
from fobor.inputs.datasets.naming import UNKNOWN, find_class, is_unknown
from fobor.inputs.photos.sources import as_many, captured, from_bgr, path_of
from fobor.inputs.photos.walk import Walk
from fobor.system.files import PathLike
from fobor.teaching.photos import short_name


class Given(NamedTuple):
    """A photo to teach. `label` is its class's name, or None for an example of an unknown."""

    source: Any
    name: str
    label: str | None


def gather(photos: PathLike | Mapping[str, Any] | None, unknown: Any, classes: Sequence[str], bgr: bool) -> list[Given]:
    """Class names come out as `classes` spell them, where they name one of those."""
    by_class = {} if photos is None else photos if isinstance(photos, Mapping) else photos_by_class(photos, classes)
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
