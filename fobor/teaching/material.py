"""What `teach` is given: photos by class, from a folder in any layout or from Python, and examples of unknowns."""

import os
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from fobor.bundle.bundle import Manifest
from fobor.errors import check
from fobor.inputs.datasets.crops import item_photos
from fobor.inputs.datasets.dataset import photos_by_class, with_clips
from fobor.inputs.datasets.naming import UNKNOWN, find_class, is_unknown
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.sources import as_many, captured, from_bgr, path_of
from fobor.inputs.photos.walk import Walk
from fobor.inputs.video.sources import SUFFIXES, is_video_name
from fobor.system.files import PathLike
from fobor.teaching.photos import short_name

REMEDY = "Check the path. For clips, pass --items."


class Given(NamedTuple):
    """A photo to teach. `label` is its class's name, or None for an example of an unknown."""

    source: Any
    name: str
    label: str | None


def gather(
    photos: PathLike | Mapping[str, Any] | None, unknown: Any, manifest: Manifest, bgr: bool, items: bool
) -> list[Given]:
    """Class names come out as the bundle spells them. With `items`, a clip gives the views of the things that pass."""
    classes, given = manifest.classes, list[Given]()
    listed = partial(_listed, preprocessing=manifest.preprocessing, items=items)
    with with_clips(items):
        if not (photos is None or isinstance(photos, Mapping)):
            photos = photos_by_class(photos, classes, manifest.preprocessing)
    for name, sources in (photos or {}).items():
        check(isinstance(name, str) and bool(name.strip()), f"{name!r} is no name for a class. Use some text.")
        given += listed(sources, None if is_unknown(name) else find_class(name, classes) or name)
    check(bool(given) or photos is None, f"there are no photos to teach in what was given. {REMEDY}")
    examples = list(listed(unknown, None))
    check(bool(examples) or not any(map(path_of, as_many(unknown))), f"--unknown holds no photos. {REMEDY}")
    # A folder of unknowns may lie among the class folders, and then it is no class.
    named = {os.path.realpath(path) for each in examples if (path := path_of(each.source))}
    given = [each for each in given if not _is_among(each, named)] + examples
    return [each._replace(source=from_bgr(each.source)) for each in given] if bgr else given


def _listed(sources: Any, label: str | None, preprocessing: Preprocessing, items: bool) -> Iterator[Given]:
    many = as_many(sources)
    if isinstance(many, list | tuple) and all(map(path_of, many)):
        for path in Walk(many, also=SUFFIXES if items else ()):
            paths = item_photos(path, preprocessing) if items and is_video_name(path) else [path]
            yield from (Given(each, short_name(each), label) for each in paths)
    else:
        started = time.time()
        for number, source in enumerate(many, 1):
            yield Given(captured(source, started), f"{label or UNKNOWN}/photo {number}", label)


def _is_among(given: Given, paths: set[str]) -> bool:
    return bool(paths) and (path := path_of(given.source)) is not None and os.path.realpath(path) in paths
