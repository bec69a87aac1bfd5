"""Drift's rates of misses and false alarms, on streams in their natural order.

BUNDLES holds a bundle for each task, under the task's name. Each photo is scored once and kept in CACHE.

A stream shows a task's test photos in the order of their files, so class follows class and shots of one item follow
one another. It starts at a random place, goes round and round, and has runs of unknown photos mixed in.
"""

import io
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image, ImageFilter

from fobor import Detector
from fobor.bundle.bundle import Bundle
from fobor.inputs.photos.light import light_of
from fobor.serving.drift import DriftMonitor

# A stream has this many photos before a change, and as many while it lasts, and as many after it.
STRETCH = 400
UNKNOWN_SHARES, UNKNOWN_RUN, STARTS = (0.0, 0.2, 0.5), 5, 10
# To save time, only so many of the unknown photos are scored, and only so many of the known ones with each change.
UNKNOWN_PHOTOS, CHANGED_PHOTOS = 50, 50
# A change is harmful if the share of known photos that pass falls by this much.
HARM = 0.15
FOLDER = click.Path(file_okay=False, path_type=Path)


def lit(*gains: float) -> Callable[[Image.Image], Image.Image]:
    return lambda photo: photo.point([min(255, round(gain * level)) for gain in gains for level in range(256)])


def noisy(photo: Image.Image) -> Image.Image:
    noise = np.random.default_rng(0).normal(0, 16, (photo.height, photo.width, 3))
    return Image.fromarray((np.asarray(photo) + noise).clip(0, 255).astype(np.uint8))


def compressed(photo: Image.Image) -> Image.Image:
    photo.save(jpeg := io.BytesIO(), "JPEG", quality=10)
    return Image.open(jpeg)


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "dim light": lit(0.5, 0.5, 0.5),
    "warm light": lit(1.0, 0.85, 0.6),
    "out of focus": lambda photo: photo.filter(ImageFilter.GaussianBlur(min(photo.size) / 75)),
    "sensor noise": noisy,
    "heavy compression": compressed,
}


def score(bundle: Path, task: Path) -> dict[str, np.ndarray]:
    """For each set of photos, a row a photo: its score, its best class and its light."""
    known, unknown = (sorted((task / "test" / part).rglob("*.*")) for part in ("known", "near"))
    some = [known[at] for at in np.linspace(0, len(known) - 1, CHANGED_PHOTOS, dtype=int)]
    sets: dict[str, Iterator[Path | Image.Image]] = {"known": iter(known), "unknown": iter(unknown[:UNKNOWN_PHOTOS])}
    sets |= {name: map(change, (Image.open(path).convert("RGB") for path in some)) for name, change in CHANGES.items()}
    rows = defaultdict(list)
    with Detector.load(bundle, device="cpu", threads=1) as detector:
        manifest = detector.bundle.manifest
        for name, photos in sets.items():
            for photo in photos:
                (result,), light = detector.predict([photo]), light_of(manifest.preprocessing.load(photo))
                rows[name].append([result.score, manifest.classes.index(result.label), *light])
    return {name: np.array(each) for name, each in rows.items()}


def stretch(known: np.ndarray, unknown: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    """Rows of one stretch of a stream. A set that was thinned is slowed down to the pace of the whole one."""
    known = np.repeat(known, max(1, 200 // len(known)), 0)
    sources = [islice(cycle(rows), int(random.integers(len(rows))), None) for rows in (known, unknown)]
    is_unknown = np.repeat(random.random(STRETCH // UNKNOWN_RUN) < share, UNKNOWN_RUN)
    return np.array([next(sources[which]) for which in is_unknown.tolist()])


def watch(bundle: Bundle, rows: np.ndarray, live: bool = True) -> tuple[np.ndarray, str]:
    """Whether the alarm is on after each photo, and the run's summary."""
    monitor, alarms = DriftMonitor(live), []
    for row in rows:
        monitor.observe_scores(bundle, row[:1], row[1:2].astype(int), {0: row[2:]})
        alarms.append(bool(monitor.alarm))
    return np.array(alarms), monitor.summary()


def trials(bundle: Bundle, rows: dict[str, np.ndarray]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each stream's kind, with what came of it."""
    thresholds, random = bundle.manifest.calibration.thresholds(bundle.manifest.classes), np.random.default_rng(0)
    passing = {name: np.mean(each[:, 0] >= thresholds[each[:, 1].astype(int)]) for name, each in rows.items()}
    for share, _ in product(UNKNOWN_SHARES, range(STARTS)):
        before, between, after = (stretch(rows["known"], rows["unknown"], share, random) for _ in range(3))
        alarms, _ = watch(bundle, np.vstack([before, between, after]))
        folder = watch(bundle, before, live=False)[1]
        yield f"no change, {share:.0%} unknown", {"alarm": alarms.any(), "alarm as a folder": bool(folder)}
        for name in CHANGES:
            changed = stretch(rows[name], rows["unknown"], share, random)
            alarms, _ = watch(bundle, np.vstack([before, changed, after]))
            during, folder = alarms[STRETCH : 2 * STRETCH], watch(bundle, changed, live=False)[1]
            found: dict[str, Any] = {"missed": not during.any(), "missed as a folder": not folder}
            if during.any():
                delay = during.argmax()
                found |= {"delay": delay, "cleared early": not during[delay:].all(), "stayed on": alarms[-1]}
            kind = "harmful" if passing["known"] - passing[name] >= HARM else "mild"
            yield from ((label, found) for label in (f"{kind}, all", f"{kind}, {name}"))


@click.command(help=__doc__)
@click.argument("bundles", type=FOLDER)
@click.argument("tasks", type=FOLDER, nargs=-1, required=True)
@click.option("--cache", type=FOLDER, required=True)
def main(bundles: Path, tasks: tuple[Path, ...], cache: Path) -> None:
    logging.disable(logging.WARNING)
    cache.mkdir(parents=True, exist_ok=True)
    outcomes = defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    for task in tasks:
        bundle = Bundle.open(bundles / task.name)
        if not (cached := cache / f"{task.name}-{bundle.revision}.npz").exists():
            np.savez(cached, allow_pickle=False, **score(bundles / task.name, task))
        for kind, found in trials(bundle, dict(np.load(cached))):
            for name, value in found.items():
                outcomes[kind][name].append(value)
    for kind, values in sorted(outcomes.items()):
        cells = (
            f"median delay {np.median(each):.0f}" if name == "delay" else f"{name} {sum(each)}/{len(each)}"
            for name, each in values.items()
        )
        click.echo(f"{kind}: {', '.join(cells)}")


if __name__ == "__main__":
    main()
