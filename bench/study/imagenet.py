"""FoBoR at the size that it was made for: 1,000 classes of one photo, on OpenAI's CLIP, scored by GL-MCM.

FOLDER holds train/CLASS, test/known/CLASS, test/far and names.txt.
"""

import logging
import time
from pathlib import Path

import click

from bench.study.episodes import WITHOUT_FOBOR, Episode, Training
from bench.study.features import Features, Task, sample_of
from bench.verdicts import print_row
from fobor.toolkit.options import CLIP
from fobor.toolkit.pretrained_clip import load_clip

PUBLISHED = {"alpha": 0.2, "beta": 3, "n_class": 2, "n_patch": 3}
# The published recipe on two cached crops. Its steps see a sample of the classes, or it would take hours on a CPU.
PAPER = {"folds": 0, "views": 2, "epochs": 8, "step_classes": 160}
ROWS = {
    "zero-shot": Training("zero-shot"),
    "LoCoOp, auto": Training(changes={"folds": 0, **WITHOUT_FOBOR}),
    "LoCoOp + FoBoR, auto": Training(changes={"folds": 0}),
    "LoCoOp + FoBoR, auto with the published weights": Training(changes={"folds": 0, **PUBLISHED}),
    "LoCoOp, paper": Training(recipe="paper", changes=PAPER | WITHOUT_FOBOR),
    "LoCoOp + FoBoR, paper": Training(recipe="paper", changes=PAPER),
}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--seed", default=0, show_default=True)
@click.option("--rows", default="", help="Only those whose name holds this text.")
def main(folder: Path, seed: int, rows: str) -> None:
    logging.basicConfig(format="%(message)s")
    task = Task(folder.resolve(), "far", folder / "names.txt")
    episode = Episode(Features(load_clip(CLIP), sample_of([task])), task, seed)
    print("| | FPR95 | AUROC | accuracy | seconds |\n" + "|---" * 5 + "|")
    for name, training in ROWS.items():
        if rows in name:
            started, figures = time.perf_counter(), episode.measure(training, "gl-mcm")
            print_row(name, [figures["fpr95"], figures["auroc"], figures["accuracy"], time.perf_counter() - started])


if __name__ == "__main__":
    main()
