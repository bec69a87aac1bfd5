"""What examples of unknown photos add to an export: a choice among scores, and a false-accept rate."""

import numpy as np

from fobor.calib.metrics import auroc
from fobor.calib.threshold import share_interval
from fobor.export.fitting import Fit, HeadFitter
from fobor.export.recording import Recording
from fobor.network.scores import fused
from fobor.progress import log
from fobor.runtime.results import DecisionRule

FEWEST_TO_CHOOSE_BY = 10
PHOTO_TERMS = tuple(term for term in fused.TERMS if term.startswith(tuple(fused.SPACES)))


def choose_fit(fitter: HeadFitter, scores: tuple[str, ...], unknown: np.ndarray) -> Fit:
    """The first score, unless another beats it on the `unknown` rows by more than their sampling error."""
    default = fitter.fit(scores[0])
    if len(scores) == 1 or len(unknown) < FEWEST_TO_CHOOSE_BY:
        return default
    fits = {scores[0]: default, **{name: fitter.fit(name) for name in scores[1:]}}
    if "fused" in fits:
        fits["fused without text"] = fitter.fit("fused", PHOTO_TERMS)
    # A score whose known photos were flattered would win unfairly.
    areas = {
        name: auroc(fit.scores, _outputs(fit, fitter.recording, unknown)["score"])
        for name, fit in fits.items()
        if fit.source == default.source
    }
    usual, best = areas[scores[0]], max(areas, key=areas.__getitem__)
    error = np.sqrt(usual * (1 - usual) / min(len(unknown), len(default.scores)))
    chosen = best if areas[best] > usual + error else scores[0]
    log.info(
        "AUROC on the unknown examples: %s. Using %s.",
        ", ".join(f"{name} {100 * area:.1f}" for name, area in areas.items()),
        chosen,
    )
    return fits[chosen]


def report_unknown(fit: Fit, recording: Recording, unknown: np.ndarray, rule: DecisionRule) -> str:
    results = rule([None] * len(unknown), _outputs(fit, recording, unknown))
    passed = sum(result.verdict == "known" for result in results)
    low, high = share_interval(passed + 1, len(unknown) - passed + 1)
    return (
        f"False accepts: {passed} of {len(unknown)} unknown examples, {passed / len(unknown):.1%} "
        f"(90% interval {low if passed else 0:.1%} to {high:.1%})."
    )


def _outputs(fit: Fit, recording: Recording, rows: np.ndarray) -> dict[str, np.ndarray]:
    return recording.apply(lambda features: fit.head(**features), rows)
