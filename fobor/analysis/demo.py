"""`fobor demo`: the main job in one go, on the user's folders or on tiles of scikit-image's sample photos."""

import os
from collections.abc import Iterable
from importlib.resources import files
from itertools import count, product
from pathlib import Path
from typing import Any

from PIL import Image

from fobor.analysis.report import report_results
from fobor.errors import check
from fobor.export.exporting import export_bundle
from fobor.inputs.photos.walk import SORTED_MARK, Walk
from fobor.serving.serving import serve_batch
from fobor.system.files import PathLike
from fobor.toolkit.training import train

SAMPLE_CLASSES = ("brick", "grass", "gravel")
SAMPLE_UNKNOWNS = ("astronaut", "camera", "chelsea", "coffee", "coins", "moon", "page", "rocket")
TILE = 102


def write_samples(folder: Path) -> tuple[Path, Path]:
    """Each texture cut into 25 tiles: three in five train, and the rest are mixed with the other pictures."""
    source, classes, photos = files("skimage") / "data", folder / "classes", folder / "photos"
    for name in SAMPLE_CLASSES:
        with (source / f"{name}.png").open("rb") as opened, Image.open(opened) as texture:
            for row, column in product(range(5), repeat=2):
                target = (classes if (row + 2 * column) % 5 < 3 else photos / "known") / name
                target.mkdir(parents=True, exist_ok=True)
                texture.crop((column * TILE, row * TILE, (column + 1) * TILE, (row + 1) * TILE)).save(
                    target / f"{name}-{row}{column}.png"
                )
    (photos / "other").mkdir(exist_ok=True)
    for file in source.iterdir():
        if Path(file.name).stem in SAMPLE_UNKNOWNS:
            (photos / "other" / file.name).write_bytes(file.read_bytes())
    return classes, photos


def run_demo(
    classes: PathLike | None = None, photos: Iterable[PathLike] = (), output: PathLike = "fobor-output", **training: Any
) -> str:
    """Train, export, score and sort into a new folder `output`, numbered if that is taken. Says where things are."""
    photos = Walk(photos).paths
    check(bool(classes) == bool(photos), "give both a folder of class folders and the photos to sort, or neither.")
    names = (f"{output}-{number}" if number > 1 else output for number in count(1))
    folder = Path(next(name for name in names if not os.path.lexists(name)))
    if not classes:
        classes, samples = write_samples(folder / "samples")
        photos = [str(samples)]
    train(classes, folder / "model", **training)
    export_bundle(folder / "model", folder / "bundle")
    summary = serve_batch(folder / "bundle", photos, folder / "results.csv", sort_into=folder / "sorted")
    report_results(folder / "bundle", folder / "results.csv", folder / "report.html")
    lines = [str(summary)]
    for place, _, held in sorted(os.walk(folder / "sorted")):
        if held := sorted(set(held) - {SORTED_MARK}):
            lines.append(f"  {place}: {len(held)} ({', '.join(held[:3])}{', ...' * (len(held) > 3)})")
    lines.append(f"The rows are in {folder / 'results.csv'}. Open {folder / 'report.html'} to look at them.")
    return "\n".join(lines)
