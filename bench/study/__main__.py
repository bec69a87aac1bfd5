"""Print the study's tables as Markdown. The first run encodes photos and tunes prompts; later ones take seconds."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np

from bench.study.episodes import WITHOUT_FOBOR, Episode, Training
from bench.study.features import Features, Task, sample_of
from bench.study.relevances import RELEVANCES
from bench.verdicts import OPEN_SET
from fobor.network.summaries import SUMMARIES
from fobor.toolkit.options import DEFAULT
from fobor.toolkit.pretrained_clip import load_clip

Measure = Callable[[Episode], dict[str, float]]
Table = Iterator[tuple[str, Measure]]

AUTO, ZERO_SHOT = Training(), Training("zero-shot")
CACHED_PAPER = {"views": 4, "folds": 0}


def scored(training: Training, score: str = "fused", **options: object) -> Measure:
    return partial(Episode.measure, training=training, score=score, **options)


def reshaped(measure: Measure, **shape: object) -> Measure:
    return lambda episode: measure(replace(episode, **shape))


def main_table() -> Table:
    yield "fobor's default", scored(AUTO)


def baselines_table() -> Table:
    yield "fobor's score with plain prompts", scored(ZERO_SHOT)
    yield "zero-shot, GL-MCM", scored(ZERO_SHOT, "gl-mcm")
    yield "Mahalanobis", partial(Episode.baseline, name="mahalanobis")
    yield "nearest training photo", partial(Episode.baseline, name="nearest")


def paper_table() -> Table:
    for name, changes in (("LoCoOp", WITHOUT_FOBOR), ("LoCoOp + FoBoR", {})):
        yield name, scored(Training("locoop", "paper", CACHED_PAPER | changes), "gl-mcm")


def shapes_table() -> Table:
    """This and the tables of draws use plain prompts, which score as tuned ones do and take no time."""
    yield "folders named by number", reshaped(scored(ZERO_SHOT), numbered=True)
    for shots in (4, 2, 1):
        yield f"{shots} a class", reshaped(scored(ZERO_SHOT), shots=shots)


def drawn(measure: Measure, **shape: object) -> Measure:
    """Each seed draws another 3 to 8 classes."""
    return lambda episode: measure(replace(episode, classes=3 + episode.seed % 6, **shape))


def draws_table() -> Table:
    yield "3 to 8 classes", drawn(scored(ZERO_SHOT))


def one_class_table() -> Table:
    """Each seed draws another class."""
    yield "1 class", reshaped(scored(ZERO_SHOT), classes=1)


def misfiled_table() -> Table:
    for shots in (16, 8):
        yield f"{shots} a class", drawn(scored(ZERO_SHOT), shots=shots)
        yield "and 2 misfiled unknowns", drawn(scored(ZERO_SHOT), shots=shots, misfiled=2)


def threshold_table() -> Table:
    """Each seed draws other shots."""
    yield "16 a class, drawn from all the known photos", reshaped(scored(ZERO_SHOT), pooled=True)


def terms_table() -> Table:
    yield "all", scored(ZERO_SHOT)
    yield "without the names", scored(ZERO_SHOT, without=("name",))
    for space in SUMMARIES:
        yield f"without {space}", scored(ZERO_SHOT, without=(f"{space}_match", f"{space}_distance"))


def prompts_alone(method: str, changes: dict[str, object]) -> Measure:
    """The default's own prompts are tuned already; no others need folds, since no threshold is at stake."""
    training = Training(method, changes={"folds": 0, **changes}) if changes or method != AUTO.method else AUTO
    return scored(training, "r-mcm" if method == "mambo" else "gl-mcm")


def fobor_table() -> Table:
    yield "without FoBoR", prompts_alone("locoop", WITHOUT_FOBOR)
    yield "FoBoR, auto's weights", prompts_alone("locoop", {})
    yield "FoBoR, published weights", prompts_alone("locoop", {"alpha": 0.2, "beta": 3, "n_class": 2, "n_patch": 3})


def hosts_table() -> Table:
    for method in ("locoop", "sct", "mambo", "fa"):
        yield method, prompts_alone(method, WITHOUT_FOBOR)
        yield f"{method} + FoBoR", prompts_alone(method, {})
    yield "locoop + ABS alone", prompts_alone("locoop", {"cfr": False})
    yield "locoop + CFR alone", prompts_alone("locoop", {"abs": False})


def relevance_table() -> Table:
    yield "attention", prompts_alone("locoop", {})
    for name in RELEVANCES:
        yield name, scored(Training(changes={"folds": 0}, relevance=name), "gl-mcm")


TABLES = {
    "main": main_table,
    "baselines": baselines_table,
    "paper": paper_table,
    "shapes": shapes_table,
    "draws": draws_table,
    "misfiled": misfiled_table,
    "one-class": one_class_table,
    "threshold": threshold_table,
    "terms": terms_table,
    "fobor": fobor_table,
    "hosts": hosts_table,
    "relevance": relevance_table,
}

# These use plain prompts and no patch features.
LIGHT_TABLES = ("shapes", "draws", "misfiled", "one-class", "threshold", "terms")


def print_table(rows: Table, tasks: list[Task], features: Features, seeds: int) -> None:
    names = " | ".join(task.folder.name for task in tasks)
    rates = "known pass (range over tasks) | unknown pass | waste"
    print(f"| | {names} | mean | AUROC's deviation over seeds | {rates} | far FPR95 |")
    print("|---" * (len(tasks) + 7) + "|")
    for name, measure in rows:
        runs = np.array(
            [[list(measure(Episode(features, task, seed)).values()) for task in tasks] for seed in range(seeds)]
        )
        by_task = runs.mean(0)
        cells = [" / ".join(f"{value:.1f}" for value in row[:3]) for row in (*by_task, by_task.mean(0))]
        spread = f"{runs[..., 1].mean(1).std(ddof=1):.1f}" if seeds > 1 else ""
        known, unknown, waste = by_task[:, 3:6].T
        passing = [
            f"{known.mean():.1f} ({known.min():.1f} to {known.max():.1f})",
            f"{unknown.mean():.1f}",
            f"{waste.mean():.1f}",
        ]
        far = ", ".join(f"{value:.1f}" for value in by_task[:, 6] if not np.isnan(value))
        print(
            "|",
            " | ".join([name, *cells, spread, *([""] * 3 if np.isnan(known[0]) else passing), far]),
            "|",
            flush=True,
        )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("tables", type=click.Choice(list(TABLES)), nargs=-1, required=True)
@click.option("--seeds", default=3, show_default=True)
@click.option("--tasks", "names", default=",".join(OPEN_SET), show_default=True)
@click.option("--backbone", default=DEFAULT, show_default=True)
def main(folder: Path, tables: tuple[str, ...], seeds: int, names: str, backbone: str) -> None:
    logging.basicConfig(format="%(message)s")
    tasks = [Task((folder / name).resolve()) for name in names.split(",")]
    clip = load_clip(backbone)
    for table in tables:
        features = Features(clip, sample_of(tasks), patches=table not in LIGHT_TABLES)
        print(f"\n{table}: near FPR95 / AUROC / accuracy\n")
        print_table(TABLES[table](), tasks, features, seeds)


if __name__ == "__main__":
    main()
