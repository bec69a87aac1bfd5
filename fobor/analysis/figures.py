"""The figures of an evaluation, and their wording."""

from dataclasses import asdict, astuple, dataclass
from typing import Any

import numpy as np

from fobor.calib.metrics import auroc, fpr95
from fobor.calib.threshold import count_interval
from fobor.runtime.results import Result
from fobor.system.wording import counted
from fobor.teaching.summary import passing

EXPLANATION = (
    "FPR95 is the percentage of unknown photos that would pass if the threshold passed exactly 95% of these known "
    "ones. AUROC is the chance in 100 that a known photo outscores an unknown one."
)


@dataclass(frozen=True)
class UnknownSet:
    """The rates are percentages. `passed` and `false_accepts` are at the bundle's own threshold."""

    photos: int
    fpr95: float
    auroc: float
    false_accepts: float
    passed: int


@dataclass(frozen=True)
class Evaluation:
    """A bundle's results on known photos and on sets of unknown ones.

    `truth` is each known photo's class, or None where its folder does not say. Rates are percentages. `min_accept` and
    `max_false_accept` are the shares that a release must meet, if any were given.
    """

    known: list[Result]
    truth: list[str | None]
    unknown: dict[str, list[Result]]
    errors: int
    threshold: float
    classes: int
    min_accept: float | None = None
    max_false_accept: float | None = None

    @property
    def accepted(self) -> float:
        return 100 * _passed(self.known) / len(self.known)

    @property
    def accuracy(self) -> float | None:
        return 100 * float(np.mean(self._named_right)) if self._named_right else None

    @property
    def _named_right(self) -> list[bool]:
        """Empty for a bundle of one class, which can't name a photo wrongly."""
        pairs = zip(self.known, self.truth, strict=True)
        return [result.label == truth for result, truth in pairs if truth is not None and self.classes > 1]

    @property
    def sets(self) -> dict[str, UnknownSet]:
        known = _scores(self.known)
        return {
            name: UnknownSet(
                len(results),
                100 * fpr95(known, _scores(results)),
                100 * auroc(known, _scores(results)),
                100 * _passed(results) / len(results),
                _passed(results),
            )
            for name, results in self.unknown.items()
        }

    @property
    def average(self) -> UnknownSet | None:
        """Over the sets, each counting the same, as in the papers' tables. None with no unknown photos."""
        if not self.unknown:
            return None
        photos, *rates, passed = np.array([astuple(row) for row in self.sets.values()]).T
        fpr, area, false_accepts = np.mean(rates, 1).tolist()
        return UnknownSet(int(photos.sum()), fpr, area, false_accepts, int(passed.sum()))

    @property
    def shortfalls(self) -> list[str]:
        """The limits that the bundle misses. Each set of unknowns must meet its limit by itself."""
        least, most = self.min_accept, self.max_false_accept
        missed = []
        if least is not None and _passed(self.known) / len(self.known) < least:
            missed.append(f"{self.accepted:.1f}% of the known photos pass, and --min-accept asks for {100 * least:g}%.")
        for name, row in self.sets.items():
            if most is not None and row.passed / row.photos > most:
                missed.append(
                    f"{row.false_accepts:.1f}% of {name} pass, and --max-false-accept allows {100 * most:g}%."
                )
        return missed

    @property
    def headlines(self) -> list[str]:
        """What a user of the bundle would get, at its own threshold."""
        lines = [passing(_passed(self.known), len(self.known), "known photos")]
        for name, row in self.sets.items():
            lines.append(passing(row.passed, row.photos, "unknown photos" + f" in {name}" * (len(self.unknown) > 1)))
        if not self.unknown:
            lines.append("No unknown photos were given, so how many would pass is not known")
        if right := self._named_right:
            lines.append(
                f"{sum(right)} of {len(right)} known photos get the right class (accuracy {self.accuracy:.1f}%)"
            )
        elif self.classes > 1:
            lines.append("The known photos lie in no class folders, so their classes were not checked")
        if self.errors:
            lines.append(f"{counted(self.errors, 'photo')} could not be read, and did not count")
        return [f"{line}." for line in lines]

    def as_dict(self) -> dict[str, Any]:
        """The top-level `false_accepts`, `fpr95` and `auroc` are averages over the sets, or None if there is none."""

        def interval(passed: int, photos: int) -> list[float]:
            return [100 * bound for bound in count_interval(passed, photos)]

        average, passed = self.average, _passed(self.known)
        return {
            "accepted": self.accepted,
            **{name: average and getattr(average, name) for name in ("false_accepts", "fpr95", "auroc")},
            "known_photos": len(self.known),
            "known_passed": passed,
            "accepted_interval": interval(passed, len(self.known)),
            "accuracy": self.accuracy,
            "threshold": self.threshold,
            "errors": self.errors,
            "unknown": {
                name: asdict(row) | {"false_accepts_interval": interval(row.passed, row.photos)}
                for name, row in self.sets.items()
            },
            "shortfalls": self.shortfalls,
        }

    def __str__(self) -> str:
        lines = self.headlines
        if average := self.average:
            rows = [*self.sets.items(), *([("average", average)] if len(self.unknown) > 1 else [])]
            width = max(len(name) for name in ("unknown set", *self.unknown))
            lines += [
                "",
                f"{'unknown set':{width}}  photos   FPR95   AUROC  accepted",
                *(
                    f"{name:{width}}  {r.photos:6}  {r.fpr95:6.2f}  {r.auroc:6.2f}  {r.false_accepts:7.1f}%"
                    for name, r in rows
                ),
                EXPLANATION,
            ]
        return "\n".join(lines + [f"Failed: {shortfall}" for shortfall in self.shortfalls])


def _scores(results: list[Result]) -> np.ndarray:
    return np.array([result.score for result in results])


def _passed(results: list[Result]) -> int:
    return sum(result.verdict == "known" for result in results)
