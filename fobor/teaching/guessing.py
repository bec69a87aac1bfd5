"""Learning with no answers: which unlabelled photos are surely unknown, and which such guesses a bundle keeps.

Each photo's conformal p-value is the share of held-out known photos that score as low (Bates et al., 2023). Benjamini
and Hochberg's rule (1995) then takes the lowest photos for as long as few of them can be known ones. So a stream with
no unknowns gives none, although 5% of it is turned away.
"""

from dataclasses import replace

import numpy as np

from fobor.calib.calibration import Scores
from fobor.calib.fit import scores_of
from fobor.calib.support import GUESSED, Role, Support
from fobor.head.spec import UNKNOWN
from fobor.system.wording import counted
from fobor.teaching.refit import Refit

# At most this share of the guesses should be known photos.
FALSE_DISCOVERIES = 0.2
# A site's known photos vary more than the training ones. This share of them, or one, may have any score at all.
ODD_SHARE = 0.01
# If less of a stream than this scores as known photos do, the camera may have changed.
LEAST_KNOWN = 0.2
MOST_A_LESSON, MOST_KEPT = 128, 256


def sure_unknowns(judge: Refit, scores: Scores, lights: np.ndarray) -> tuple[np.ndarray, str]:
    """Which of those photos to learn as unknowns, and a sentence on why."""
    fit, none = judge.fit, np.zeros(0, int)
    known = fit.scores[fit.known]
    order = np.argsort(known.values)
    below = np.append(0, known.weights[order].cumsum())[np.searchsorted(known.values[order], scores.values)]
    chances = (below + 1) / (known.weights.sum() + 1)
    ranges = np.reshape(judge.manifest_fields["light"], (-1, 2, 3))[scores.labels]
    in_usual_light = ((ranges[:, 0] <= lights) & (lights <= ranges[:, 1])).all(1)
    rejected = ~fit.calibration.passes(scores, judge.classes)
    turned_away = f"Of {counted(len(scores), 'unlabelled photo')}, {rejected.sum():,} are turned away"
    # Half of the known photos score above their median, and hardly any unknown one does (Storey, 2002).
    if rejected.any() and 2 * np.mean(chances > 0.5) < LEAST_KNOWN:
        return none, (
            f"{turned_away}, and so few look like the bundle's own that the light or the camera may have changed. "
            "None is taken for an unknown. `fobor review` asks about them."
        )
    ranked = np.flatnonzero(rejected & in_usual_light)
    ranked = ranked[np.argsort(scores.values[ranked])]
    known_as_low = chances[ranked] * in_usual_light.sum() + max(1, ODD_SHARE * in_usual_light.sum())
    holds = known_as_low <= FALSE_DISCOVERIES * np.arange(1, len(ranked) + 1)
    sure = ranked[: np.flatnonzero(holds).max(initial=-1) + 1]
    spread = np.linspace(0, len(sure) - 1, min(len(sure), MOST_A_LESSON)).astype(int)
    return sure[spread], (
        f"{turned_away}. Of those, {(rejected & ~in_usual_light).sum():,} are in other light than the bundle's own "
        f"photos, and {len(sure):,} of the rest score too low to be known."
    )


def with_guesses(support: Support, judge: Refit, sure: Support | None, lesson: int) -> Support:
    """With the `sure` photos as guessed unknowns, and the newest of its earlier guesses that the judge turns away."""
    guesses = support[support.guessed]
    if guesses:
        guesses = guesses[~judge.fit.calibration.passes(scores_of(judge.fit.head, guesses), judge.classes)]
    if sure and (new := sure[~np.isin(sure.keys, guesses.keys)]):
        ones = np.ones(len(new), int)
        guesses += replace(
            new, labels=UNKNOWN * ones, roles=Role.UNKNOWN * ones, lessons=lesson * ones, corrections=GUESSED * ones
        )
    return support[~support.guessed] + guesses[np.argsort(-guesses.lessons, kind="stable")[:MOST_KEPT]]
