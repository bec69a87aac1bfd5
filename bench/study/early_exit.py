"""What the scout gains and costs, and its bar's tuned numbers chosen with each task left out in turn.

BUNDLES are those of `bench.verdicts`. Each seed draws some classes and shots from a bundle's support set, and fits on
those. The figures are changes from the same fit with no scout, in points, and the rate on known photos that follows
from the share of them that leave early. A choice of numbers is judged by its gain in rate plus the AUROC's change.
"""

import logging
import random
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from bench.study.features import Task, class_of
from bench.verdicts import OPEN_SET
from fobor.bundle.bundle import Bundle
from fobor.calib import early_exit, fit
from fobor.calib.calibration import DEFAULT_ACCEPT, Goal, Scores
from fobor.calib.cross_validation import terms_of
from fobor.calib.fusion import fit_fusion
from fobor.calib.metrics import auroc
from fobor.calib.support import Entry, Role, Support
from fobor.calib.threshold import fit_threshold
from fobor.head.forward import Head, decide
from fobor.head.ops import NUMPY
from fobor.head.spec import UNKNOWN
from fobor.head.tensors import EarlyExit
from fobor.head.terms import SCOUT, SCOUT_PRIOR, TERMS
from fobor.system.files import file_digest
from fobor.teaching.encoding import BundleEncoder, store_of, support_of

NUMBERS = {
    "SCOUT_PRIOR": (0.25, 1),
    "STAND_INS_BELOW": (0.5, 0.7, 0.85),
    "LACK_WEIGHT": (1, 1.5),
    "FEW_CLASSES": (1, 2),
    "LEAST_LEAD": (1, 1.5),
}
# The classes, or None for all, and the shots of each kind of draw.
SHAPES = ((None, 16), (None, 8), (None, 4), (2, 16), (3, 16), (4, 16))


def closed_exit(head: Head, *_: np.ndarray) -> EarlyExit:
    """No photo leaves by it, but the fit keeps the scout's terms."""
    return EarlyExit(**vars(head.fusion), least_score=np.array([np.inf]), least_lead=np.array([np.inf]))


@dataclass(frozen=True)
class Draw:
    """A fit's head and what its bar was set by, the test photos' `terms` and `truth`, and the figures with no scout."""

    head: Head
    evidence: tuple[np.ndarray, ...]
    terms: np.ndarray
    truth: np.ndarray
    plain: np.ndarray

    @classmethod
    def of(cls, support: Support, head: Head, test: Support, classes: int | None, shots: int, seed: int) -> Draw:
        choose = random.Random(seed).sample
        kept = sorted(choose(range(head.spec.classes), classes or head.spec.classes))
        photos = [sorted(support.keys[support.photos(Role.TRAINING) & (support.labels == label)]) for label in kept]
        keys = [key for own in photos for key in choose(own, min(shots, len(own)))]
        support = support[np.isin(support.keys, keys) | (support.labels == UNKNOWN)].of_classes(kept)
        head, test, names = head.of_classes(kept), test.of_classes(kept), tuple(map(str, kept))
        sides = []
        for each in (head.without_scout(), head):
            with patch.object(fit, "fit_early_exit", side_effect=closed_exit) as spy:
                fitted = fit.fit(support, each, names, Goal()).head
            sides.append(cls(fitted, spy.call_args.args[1:], terms_of(fitted, test), test.labels, np.zeros(5)))
        return replace(sides[1], plain=sides[0].figures())

    def figures(self) -> np.ndarray:
        """The changes in AUROC, known pass, unknown pass and accuracy, and then the rate."""
        head = replace(self.head, fusion=fit_fusion(self.head, *self.evidence))
        head = replace(head, exit=early_exit.fit_early_exit(head, *self.evidence))
        if head.scout_terms and not head.exits_early:
            return np.array([0, 0, 0, 0, 1])
        held_out, test = (decide(NUMPY, terms, head) for terms in (self.evidence[0], self.terms))
        scores, known = Scores(test.terms.sum(1), test.class_logits, np.ones(0)), self.truth != UNKNOWN
        passes = scores.values >= fit_threshold(held_out.terms.sum(1), DEFAULT_ACCEPT)
        shares = passes[known], passes[~known], (scores.labels == self.truth)[known]
        percents = 100 * np.array([auroc(scores.values[known], scores.values[~known]), *map(np.mean, shares)])
        stay = test.terms[known][:, ~np.isin(head.spec.terms, head.scout_terms)].any(1).mean()
        return np.append(percents - self.plain[:4], 1 / (early_exit.SCOUT_COST + stay))


def draws_of(task: Task, folder: Path, seeds: int) -> list[Draw]:
    bundle = Bundle.open(folder)
    support, classes = bundle.support(), bundle.manifest.classes
    encoder = BundleEncoder(bundle, support)
    paths = {file_digest(Path(path)): path for side in ("known", "near") for path in task.photos(f"test/{side}")}
    known = set(task.photos("test/known"))
    entries = [
        Entry(key, path, classes.index(class_of(path)) if path in known else UNKNOWN) for key, path in paths.items()
    ]
    store = store_of(encoder.id, encoder.engines.map, lambda key: bundle.manifest.preprocessing.load(paths[key]))
    test = support_of(entries, replace(store, section="study"), encoder.offered)
    return [
        Draw.of(support, encoder.offered, test, *shape, len(SHAPES) * seed + number)
        for number, shape in enumerate(SHAPES)
        for seed in range(seeds)
    ]


def print_row(name: Any, figures: np.ndarray) -> None:
    print("| {} | {:+.2f} | {:+.1f} | {:+.1f} | {:+.1f} | {:.2f} |".format(name, *figures.reshape(-1, 5).mean(0)))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("bundles", type=click.Path(exists=True, path_type=Path))
@click.option("--tasks", "names", default=",".join(OPEN_SET), show_default=True)
@click.option("--seeds", default=2, show_default=True)
def main(folder: Path, bundles: Path, names: str, seeds: int) -> None:
    logging.basicConfig(format="%(message)s")
    draws = [draws_of(Task(folder / name), bundles / f"{name}.bundle", seeds) for name in names.split(",")]

    def measured(numbers: dict[str, float]) -> np.ndarray:
        prior = numbers.get("SCOUT_PRIOR", SCOUT_PRIOR)
        terms = {name: replace(term, prior=prior) for name, term in TERMS.items() if name.startswith(SCOUT)}
        with patch.dict(vars(early_exit), numbers), patch.dict(TERMS, terms):
            return np.array([[draw.figures() for draw in own] for own in draws])  # [tasks, draws, figures]

    print("| draws | AUROC | known pass | unknown pass | accuracy | rate |\n" + "|---" * 6 + "|")
    present = measured({})
    for (classes, shots), part in zip(SHAPES, np.split(present, len(SHAPES), 1), strict=True):
        print_row(f"{classes or 'all'} classes, {shots} photos each", part)
    print_row("all those draws", present)
    choices = [dict(zip(NUMBERS, values, strict=True)) for values in product(*NUMBERS.values())]
    table = np.array([measured(choice) for choice in choices])
    merits = (table[..., 0] + table[..., 4]).mean(2)
    print_row(f"with the best numbers, {choices[merits.sum(1).argmax()]}", table[merits.sum(1).argmax()])
    chosen = (merits.sum(1, keepdims=True) - merits).argmax(0)
    print_row("with the best on the other tasks", table[chosen, np.arange(len(draws))])


if __name__ == "__main__":
    main()
