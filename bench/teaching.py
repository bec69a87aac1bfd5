"""What `fobor teach` does for the bundles that `bench.verdicts` made, through the commands.

PYTHON may be an install with no torch. `dim` needs a folder of the grocery task's known test photos in dim light.
"""

import random
import tempfile
from collections.abc import Iterable
from pathlib import Path

import click
import numpy as np

from bench import verdicts
from bench.verdicts import OPEN_SET, evaluate, fobor, print_row

EXAMPLES, NEW_CLASSES, DIM_SHOTS = 16, 4, 4


def linked(folder: Path, photos: Iterable[Path], by_class: bool = False) -> Path:
    for photo in photos:
        (target := folder / photo.parent.name if by_class else folder).mkdir(parents=True, exist_ok=True)
        (target / photo.name).symlink_to(photo.resolve())
    return folder


def examples(task: Path, bundle: Path, scratch: Path) -> list[float]:
    """Some of the near unknowns are taught, and left out of the test."""
    near = sorted((task / "test/near").iterdir())
    taught = random.Random(0).sample(near, EXAMPLES)
    seconds = fobor("teach", bundle, "--unknown", linked(scratch / "taught", taught), "-o", scratch / "bundle")[1]
    if (far := task / "test/far").exists():
        for name, each in (("far, before", bundle), ("far, after", scratch / "bundle")):
            print_row(name, evaluate(each, task / "test/known", far))
    return [
        *evaluate(scratch / "bundle", task / "test/known", linked(scratch / "rest", set(near) - set(taught))),
        seconds,
    ]


def classes(task: Path, _bundle: Path, scratch: Path) -> list[float]:
    """A bundle of all but a few classes is taught those."""
    folders = sorted((task / "train").iterdir())
    new = random.Random(0).sample(folders, min(NEW_CLASSES, len(folders) - 1))
    for folder in folders:
        linked(scratch / ("new" if folder in new else "old"), folder.iterdir(), by_class=True)
    fobor("train", scratch / "old", "-o", scratch / "model")
    fobor("export", scratch / "model", "-o", scratch / "bundle")
    seconds = fobor("teach", scratch / "bundle", scratch / "new")[1]
    return [*evaluate(scratch / "bundle", task / "test/known", task / "test/near"), seconds]


def dim_light(task: Path, bundle: Path, scratch: Path, dim: Path) -> list[float]:
    """The known photos are the other dim ones, and the unknown ones are in normal light."""
    by_class = [sorted(folder.iterdir()) for folder in sorted(dim.iterdir())]
    taught = {photo for photos in by_class for photo in random.Random(0).sample(photos, DIM_SHOTS)}
    rest = linked(scratch / "rest", {photo for photos in by_class for photo in photos} - taught, by_class=True)
    print_row("before", evaluate(bundle, rest, task / "test/near"))
    seconds = fobor("teach", bundle, linked(scratch / "taught", taught, by_class=True), "-o", scratch / "bundle")[1]
    return [*evaluate(scratch / "bundle", rest, task / "test/near"), seconds]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("bundles", type=click.Path(exists=True, path_type=Path))
@click.argument("part", type=click.Choice(["examples", "classes", "dim"]))
@click.option("--tasks", default=",".join(OPEN_SET), show_default=True)
@click.option("--dim", type=click.Path(exists=True, path_type=Path))
@click.option("--python", help="The Python that runs teach and eval.")
def main(folder: Path, bundles: Path, part: str, tasks: str, dim: Path, python: str | None) -> None:
    verdicts.PYTHONS |= dict.fromkeys(("teach", "eval"), python) if python else {}
    print("| task |", " | ".join(verdicts.FIGURES), "| accuracy | teach, s |\n" + "|---" * 7 + "|")
    rows = []
    for name in ["grocery"] if part == "dim" else tasks.split(","):
        with tempfile.TemporaryDirectory() as scratch:
            places = folder / name, bundles / f"{name}.bundle", Path(scratch)
            rows.append(
                dim_light(*places, dim) if part == "dim" else {"examples": examples, "classes": classes}[part](*places)
            )
        print_row(name, rows[-1])
    print_row("mean", np.mean(rows, 0).tolist())


if __name__ == "__main__":
    main()
