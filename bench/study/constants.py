"""Try other values of the fit's tuned numbers, and choose among them with each task left out in turn.

Each seed draws 3 to 8 classes, and their shots from all the known photos. A value is judged by the unknown photos that
pass plus four times the known ones that fail, which is roughly how the two trade at 95%. The left-out figure is the
mean over the tasks of what each gets from the value that is best on the others.
"""

import logging
from pathlib import Path
from unittest.mock import patch

import click
import numpy as np

from bench.study.episodes import Episode, Training
from bench.study.features import Features, Task, sample_of
from bench.verdicts import OPEN_SET
from fobor.calib import cross_validation, fusion, observations, outliers
from fobor.toolkit.options import DEFAULT
from fobor.toolkit.pretrained_clip import load_clip

MISS_COST = 4
# Each number, with the dictionary that holds it and the values to try beside the present one.
NUMBERS = {
    "FOLDS": (vars(cross_validation), (4,)),
    "SHOOT_DISTANCE": (vars(observations), (0.6,)),
    "LOW": (vars(outliers), (2,)),
    "SEPARATION_POWER": (vars(fusion), (1, 2)),
    "CLASSES_AT_PAR": (vars(fusion), (2, 8)),
}


def measured(features: Features, tasks: list[Task], seeds: int) -> np.ndarray:
    """For each task, the means of the AUROC and of the cost."""
    runs = [
        [
            Episode(features, task, seed, 3 + seed % 6, pooled=True).measure(Training("zero-shot"))
            for seed in range(seeds)
        ]
        for task in tasks
    ]
    return np.mean(
        [[(run["auroc"], run["unknown pass"] + MISS_COST * (100 - run["known pass"])) for run in row] for row in runs],
        1,
    )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--seeds", default=3, show_default=True)
def main(folder: Path, seeds: int) -> None:
    logging.basicConfig(format="%(message)s")
    tasks = [Task((folder / name).resolve()) for name in OPEN_SET]
    features = Features(load_clip(DEFAULT), sample_of(tasks), patches=False)
    present = measured(features, tasks, seeds)
    print("| number | AUROC / cost at each value, the present one first | left out |\n|---|---|---|")
    for name, (holder, others) in NUMBERS.items():
        results = {holder[name]: present}
        for value in others:
            with patch.dict(holder, {name: value}):
                results[value] = measured(features, tasks, seeds)
        table = np.array(list(results.values()))  # [values, tasks, 2]
        chosen = (table[..., 1].sum(1, keepdims=True) - table[..., 1]).argmin(0)
        cells = ", ".join("{}: {:.2f} / {:.1f}".format(value, *result.mean(0)) for value, result in results.items())
        left_out = "{:.2f} / {:.1f}".format(*table[chosen, np.arange(len(tasks))].mean(0))
        print(f"| `{name}` | {cells} | {left_out} |", flush=True)


if __name__ == "__main__":
    main()
