"""`fobor.suggest`: the groups of look-alikes whose names would teach a bundle most."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from scipy.cluster.hierarchy import linkage, to_tree

from fobor.bundle.bundle import Bundle
from fobor.calib.calibration import Calibration, Scores
from fobor.calib.support import Support
from fobor.errors import check
from fobor.head.forward import Head
from fobor.head.ops import NUMPY
from fobor.head.terms import local
from fobor.head.whitening import whiten
from fobor.inputs.datasets.naming import UNKNOWN
from fobor.system.files import PathLike
from fobor.teaching.encoding import BundleEncoder
from fobor.teaching.lesson import check_teachable
from fobor.teaching.site import Site
from fobor.teaching.site_photos import site_photos

GROUPS, MOST_GROUPS, GROUP_SIZE = 16, 128, 8
# Groups are made from a sample of the doubtful photos, with this many for each place in a group.
CHOICES_A_PLACE = 4
# A photo that is surely turned away may start a new class, so it keeps this share of the doubt at the threshold.
DOUBT_OF_A_REJECT = 0.05
# Another class, or a standard deviation of the score, parts two photos as much as this much less cosine does.
VERDICT_WEIGHT = 0.1


@dataclass(frozen=True)
class Suggestion:
    """Paths of `photos` that look alike. `label` is the guess: a class, or "unknown". `closest` is always a class."""

    photos: tuple[str, ...]
    label: str
    closest: str


class Group(NamedTuple):
    """`members` are places among the scores. `ranking` has the classes, the likeliest first."""

    members: np.ndarray
    centre: np.ndarray
    ranking: np.ndarray
    passes: bool


def suggest(
    bundle: PathLike,
    photos: PathLike | Iterable[PathLike],
    count: int = GROUPS,
    *,
    workers: int | None = None,
    **engine: Any,
) -> list[Suggestion]:
    """Up to `count` groups of at most 8 photos to ask a person about, the most useful first. No photo is in two.

    `photos` are files, folders, clips or result files. The other keywords are those of `Detector.load` that choose an
    engine.
    """
    check(1 <= count <= MOST_GROUPS, f"count is {count}. Use 1 to {MOST_GROUPS}.")
    check_teachable(opened := Bundle.open(bundle))
    paths, classes = site_photos(photos, opened.manifest.preprocessing), opened.manifest.classes
    encoder = BundleEncoder(opened, opened.support(), **engine)
    site = Site(encoder, paths, workers)
    numbers, scores = site.score(encoder.offered, encoder.head, encoder.support)
    return [
        Suggestion(
            tuple(filter(None, (site.file(site.photos[number].key) for number in group.members))),
            classes[group.ranking[0]] if group.passes else UNKNOWN,
            classes[group.ranking[0]],
        )
        for group in groups_of(encoder, site, numbers, scores, count)
    ]


def groups_of(
    encoder: BundleEncoder, site: Site, numbers: np.ndarray, scores: Scores, count: int = GROUPS
) -> list[Group]:
    """Among the site's photos with those `numbers`, by which the groups name their members."""
    manifest, rows = encoder.bundle.manifest, partial(site.rows, encoder.offered)
    groups = choose_groups(
        encoder.head, manifest.calibration, manifest.classes, scores, lambda some: rows(numbers[some]), count
    )
    return [group._replace(members=numbers[group.members]) for group in groups]


def directions(head: Head, rows: Support) -> np.ndarray:
    """Unit vectors whose dot product is two photos' mean cosine over the head's whitened spaces."""
    spaces = [
        NUMPY.unit(whiten(rows.spaces[name], space)) for name, space in head.spaces.items() if name != local.SPACE
    ]
    return NUMPY.unit(np.hstack(spaces))


def choose_groups(
    head: Head,
    calibration: Calibration,
    classes: tuple[str, ...],
    scores: Scores,
    rows: Callable[[np.ndarray], Support],
    count: int,
) -> list[Group]:
    """`rows` gives the features of the photos at some places among the `scores`.

    Doubt is greatest at the threshold. Photos are drawn by it (Efraimidis and Spirakis, 2006) and clustered, and the
    clusters with the most of it are asked about.
    """
    if not scores:
        return []
    clearances = (scores.values - calibration.thresholds(classes)[scores.labels]) / (np.std(calibration.scores) + 1e-9)
    doubt = np.exp(-0.5 * clearances**2) + DOUBT_OF_A_REJECT * (clearances < 0) + 1e-3
    drawn = np.argsort(np.random.default_rng(0).exponential(size=len(doubt)) / doubt)
    pool = drawn[: CHOICES_A_PLACE * GROUP_SIZE * count]
    points = np.concatenate([directions(head, rows(np.array(some))) for some in batched(pool, 64, strict=False)])
    # Photos that need one answer tend to get the same score, and unless they are far from passing, the same class.
    levels, labels = clearances[pool].clip(-3, 3), scores.labels[pool]
    differ = (labels[:, None] != labels) & (np.maximum(levels[:, None], levels) > -1)
    clusters = _small_clusters(1 - points @ points.T + VERDICT_WEIGHT * (differ + abs(levels[:, None] - levels)))
    return [
        Group(
            pool[own],
            points[own].mean(0),
            np.argsort(-scores.logits[pool[own]].mean(0)),
            bool(np.median(levels[own]) >= 0),
        )
        for own in sorted(clusters, key=lambda own: -doubt[pool[own]].sum())[:count]
    ]


def _small_clusters(distances: np.ndarray) -> list[list[int]]:
    """The largest branches of the average-linkage tree (Sokal and Michener, 1958) that fit in a group."""
    if len(distances) == 1:
        return [[0]]
    clusters, waiting = [], [to_tree(linkage(distances[np.triu_indices(len(distances), 1)].clip(0), "average"))]
    while waiting:
        if (branch := waiting.pop()).count <= GROUP_SIZE:
            clusters.append(branch.pre_order())
        else:
            waiting += [branch.left, branch.right]
    return clusters
