"""`fobor teach`: more photos, new classes and examples of unknowns for a bundle, where it is deployed."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fobor.bundle.bundle import BUNDLES, Bundle
from fobor.calib.calibration import Goal
from fobor.errors import check
from fobor.inputs.datasets.crops import item_of
from fobor.inputs.video.sources import is_video_name
from fobor.system.files import PathLike, as_paths
from fobor.system.progress import log
from fobor.teaching.encoding import BundleEncoder
from fobor.teaching.lesson import Lesson, TeachResult, check_teachable
from fobor.teaching.material import gather
from fobor.teaching.site import Site
from fobor.teaching.site_photos import site_photos


def teach(
    bundle: PathLike,
    photos: PathLike | Mapping[str, Any] | None = None,
    *,
    unknown: Any = (),
    unlabelled: PathLike | Iterable[PathLike] = (),
    forget: str | Iterable[str] = (),
    items: bool = False,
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
    photos. Those, and `unknown`, can be folders or anything that `Detector.predict` takes. Of `unlabelled`, which are
    photos, clips or result files, those that are surely unknown are learned as such. A lesson that would do harm
    raises an error and changes nothing, unless you `force` it. A `dry_run` only reports. The other keywords are those
    of `Detector.load` that choose an engine. With `items`, clips give the things that pass in them.
    """
    asked, forget = Goal(accept, max_false_accept, per_class), [forget] if isinstance(forget, str) else list(forget)
    target = Path(output or bundle)
    in_place = target.resolve() == Path(bundle).resolve()
    BUNDLES.check_replaceable(target, keep_others=in_place)
    with BUNDLES.locked(target):
        opened = Bundle.open(bundle)
        check_teachable(opened)
        given, named = gather(photos, unknown, opened.manifest, bgr, items), as_paths(unlabelled)
        check(
            bool(given or forget or named),
            "there is nothing to teach. Give a folder of classes, --unknown, --unlabelled or --forget.",
        )
        check(
            not items or any(item_of(each.name) for each in given) or any(map(is_video_name, named)),
            "--items is for clips, and there is none with an item in it. Check the path, or leave it out.",
        )
        paths = site_photos(named, opened.manifest.preprocessing, items) if named else []
        encoder = BundleEncoder(opened, opened.support(), **engine)
        lesson = Lesson(encoder, (each.label for each in given), forget)
        lesson.add_photos(given, workers)
        lesson.complete(Site(encoder, paths, workers) if paths else None)
        if in_place and lesson.result.is_empty and asked == Goal():
            cause = (
                "has nothing new to learn from those photos" if paths else "has been taught all of those photos already"
            )
            log.info("%s %s, so it stays as it is.", bundle, cause)
            return lesson.result
        lesson.fit(asked)
        lesson.judge(only_warn=force or dry_run)
        if not dry_run:
            lesson.write(None if in_place else target)
    log.info("%s%s", lesson.result, "\nThis was a dry run, so the bundle is unchanged." if dry_run else "")
    return lesson.result
