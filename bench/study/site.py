"""What a site's own photos teach a bundle, with the data set's labels as the person.

Each seed draws half of a task's test photos as the site, and the other half are the test. A lesson that `teach` would
refuse counts as no change. Cells are the known and the unknown photos that pass, in percent.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click
import numpy as np

from bench.study.episodes import Episode, Training
from bench.study.features import Features, Task, class_of, sample_of
from bench.verdicts import OPEN_SET
from fobor.calib.calibration import Goal, Scores
from fobor.calib.fit import scores_of
from fobor.calib.support import Entry, Support
from fobor.head.forward import Head
from fobor.head.spec import UNKNOWN
from fobor.teaching.encoding import with_light
from fobor.teaching.guessing import sure_unknowns, with_guesses
from fobor.teaching.lesson import as_answered
from fobor.teaching.lesson_check import LessonCheck
from fobor.teaching.refit import Refit, refit
from fobor.teaching.suggesting import GROUPS, choose_groups
from fobor.toolkit.options import DEFAULT
from fobor.toolkit.pretrained_clip import load_clip

# In these tasks an unknown photo's name starts with its kind.
WITH_KINDS = ("cells", "seedlings")
DAYS = 10


@dataclass(frozen=True)
class Draw:
    """A task's fit, its test photos as `rows` with their `truth` and `scores`, and which of them the `site` has."""

    base: Refit
    head: Head
    rows: Support
    truth: np.ndarray
    scores: Scores
    seed: int = 0
    site: np.ndarray = None
    test: np.ndarray = None

    @classmethod
    def of(cls, features: Features, task: Task) -> Draw:
        episode = Episode(features, task)
        fit, head, sources = episode.fitted(Training("zero-shot"))
        fit, known, near = (
            replace(fit, support=with_light(fit.support, features.pixels)),
            *list(episode.tests.values())[:2],
        )
        entries = [Entry(features.key(photo), Path(photo).name) for photo in known + near]
        rows = with_light(sources.measured(head, features.store, None, entries), features.pixels)
        truth = np.array([episode.names.index(class_of(photo)) for photo in known] + [UNKNOWN] * len(near))
        return cls(Refit(fit, tuple(episode.names), fit.support), head, rows, truth, scores_of(fit.head, rows))

    def split(self, seed: int, unknowns: int | None = None, new_kinds: bool = False) -> Draw:
        """The site has at most that many `unknowns`. With `new_kinds`, site and test share no kind of them."""
        random = np.random.default_rng(seed)
        known, near = (random.permutation(np.flatnonzero(side)) for side in (self.truth >= 0, self.truth < 0))
        on_site = np.arange(len(near)) < len(near) // 2
        if new_kinds:
            kinds = np.array([name.rpartition("_")[0] for name in self.rows.names[near]])
            on_site = np.isin(kinds, random.permutation(np.unique(kinds))[::2])
        site = random.permutation(np.r_[known[: len(known) // 2], near[on_site][:unknowns]])
        return replace(self, seed=seed, site=site, test=np.r_[known[len(known) // 2 :], near[~on_site]])

    def figures(self, taught: Support | None = None, odd: float = np.nan) -> list[float]:
        """The two rates, whether the lesson is refused, and the share of `odd` photos in the groups."""
        fit, scores, refused = self.base.fit, self.scores[self.test], False
        if taught and len(taught) > len(self.base.support):
            after = refit(taught, self.head, self.base.classes, Goal())
            if not (refused := bool(LessonCheck.of(self.base, after, Goal(), taught.lessons.max()).harms)):
                fit, scores = after.fit, scores_of(after.fit.head, self.rows[self.test])
        passes, is_known = fit.calibration.passes(scores, self.base.classes), self.truth[self.test] >= 0
        return [100 * passes[is_known].mean(), 100 * passes[~is_known].mean(), refused, 100 * odd]

    def answered(self, wrong: int = 0) -> list[float]:
        """Each group is named after most of its photos, and the odd ones are unticked.

        A `wrong` answer calls a class unknown, or unknown photos the class that they are most like.
        """
        fit, rows = self.base.fit, self.rows[self.site]
        groups = choose_groups(
            fit.head, fit.calibration, self.base.classes, self.scores[self.site], rows.__getitem__, GROUPS
        )
        slips, said = np.random.default_rng(self.seed).permutation(len(groups))[:wrong], {}
        for number, group in enumerate(groups):
            truths = self.truth[self.site[group.members]]
            label = max(truths, key=truths.tolist().count)
            answer = label if number not in slips else group.ranking[0] if label == UNKNOWN else UNKNOWN
            said |= dict.fromkeys(group.members[truths == label], answer)
        taught = as_answered(rows[np.array(list(said))], np.array(list(said.values())), 1)
        return self.figures(self.base.support + taught, 1 - len(said) / sum(len(group.members) for group in groups))

    def unlabelled(self, days: int = 1) -> list[float]:
        """Of several `days`, each sees another half of the site. The judge is the same on all, so one fit will do."""
        support, random = self.base.support, np.random.default_rng(self.seed)
        for day in range(1, days + 1):
            seen = self.site if days == 1 else random.choice(self.site, len(self.site) // 2, replace=False)
            sure = seen[sure_unknowns(self.base, self.scores[seen], self.rows.measured["light"][seen])[0]]
            support = with_guesses(support, self.base, self.rows[sure], day)
        return self.figures(support)


# Each row, with the keywords of its split.
ROWS: dict[str, tuple[Callable[[Draw], list[float]], dict]] = {
    "nothing": (Draw.figures, {}),
    "16 groups": (Draw.answered, {}),
    "no answers": (Draw.unlabelled, {}),
    "16 groups, one named wrongly": (partial(Draw.answered, wrong=1), {}),
    "no answers, no unknowns": (Draw.unlabelled, {"unknowns": 0}),
    "no answers, no unknowns, ten days": (partial(Draw.unlabelled, days=DAYS), {"unknowns": 0}),
    "new kinds: nothing": (Draw.figures, {"new_kinds": True}),
    "new kinds: 16 groups": (Draw.answered, {"new_kinds": True}),
    "new kinds: no answers": (Draw.unlabelled, {"new_kinds": True}),
    "no answers, ten days": (partial(Draw.unlabelled, days=DAYS), {}),
}


def print_table(tasks: dict[str, Draw], seeds: int, names: tuple[str, ...] = ()) -> None:
    print("| |", " | ".join(tasks), "| mean | refused | odd photos |\n" + "|---" * (len(tasks) + 4) + "|")
    for name in names or ROWS:
        measure, keywords = ROWS[name]
        runs = {
            task: [measure(draw.split(seed, **keywords)) for seed in range(seeds)]
            for task, draw in tasks.items()
            if task in WITH_KINDS or "new_kinds" not in keywords
        }
        cells = ["{:.1f} / {:.1f}".format(*np.mean(runs[task], 0)) if task in runs else "" for task in tasks]
        known, unknown, refused, odd = np.mean(every := np.concatenate(list(runs.values())), 0)
        totals = f"{known:.1f} / {unknown:.1f} | {refused * len(every):.0f} of {len(every)} | {odd:.0f}"
        print(f"| {name} | {' | '.join(cells)} | {totals.removesuffix('nan')} |", flush=True)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--seeds", default=3, show_default=True)
@click.option("--row", "names", type=click.Choice(list(ROWS)), multiple=True, help="Default: all.")
def main(folder: Path, seeds: int, names: tuple[str, ...]) -> None:
    logging.basicConfig(format="%(message)s")
    tasks = [Task((folder / name).resolve()) for name in OPEN_SET]
    features = Features(load_clip(DEFAULT), sample_of(tasks), patches=False)
    print_table({task.folder.name: Draw.of(features, task) for task in tasks}, seeds, names)


if __name__ == "__main__":
    main()
