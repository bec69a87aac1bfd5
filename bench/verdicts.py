"""Put tasks through `fobor train`, `export` and `eval`, and print what their bundles pass, as Markdown."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np

OPEN_SET = ("objects", "grocery", "flowers", "steel", "birds", "aerial", "clothing", "signs", "cells", "seedlings")
FIGURES = {"known pass": "accepted", "unknown pass": "false_accepts", "FPR95": "fpr95", "AUROC": "auroc"}
# Commands that another install runs.
PYTHONS: dict[str, str] = {}


def fobor(*arguments: object) -> tuple[str, float]:
    """What a command prints, and the seconds that it takes."""
    started = time.perf_counter()
    command = [PYTHONS.get(str(arguments[0]), sys.executable), "-m", "fobor", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout, time.perf_counter() - started


def evaluate(bundle: Path, known: Path, unknown: Path) -> list[float]:
    found = json.loads(fobor("eval", bundle, "--known", known, "--unknown", unknown, "--json")[0])
    return [found[name] for name in (*FIGURES.values(), "accuracy")]


def print_row(name: str, values: list[float], digits: int = 1) -> None:
    print("|", " | ".join([name, *(f"{value:.{digits}f}" for value in values)]), "|", flush=True)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@click.option("--tasks", default=",".join(OPEN_SET), show_default=True)
@click.option("--train", default="", help="Options for train. A model that OUTPUT holds already is used as it is.")
@click.option("--export", default="", help="Options for export.")
def main(folder: Path, output: Path, tasks: str, train: str, export: str) -> None:
    print("| task |", " | ".join(FIGURES), "| accuracy | train, s | export, s | MB |\n" + "|---" * 9 + "|")
    rows = []
    for name in tasks.split(","):
        task, model, bundle = (
            folder / name,
            output / f"{name}.model",
            output / f"{name}{export.replace(' ', '')}.bundle",
        )
        trained = np.nan if model.exists() else fobor("train", task / "train", "-o", model, *shlex.split(train))[1]
        exported = fobor("export", model, "-o", bundle, "--fresh", *shlex.split(export))[1]
        size = sum(path.stat().st_size for path in bundle.iterdir()) / 1e6
        rows.append([*evaluate(bundle, task / "test/known", task / "test/near"), trained, exported, size])
        print_row(name, rows[-1])
    print_row("mean", np.mean(rows, 0).tolist())


if __name__ == "__main__":
    main()
