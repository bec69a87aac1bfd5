"""Keeping one or two bad photos, such as a black frame or a misfiled one, from moving the threshold."""

import numpy as np

FEWEST_TO_JUDGE_BY = 8
# No more photos than this number, or this share of them, are ever suspects: many alike are a part of their class.
MOST_SUSPECTS, MOST_SUSPECT_SHARE = 2, 0.05
EXTREMES = 2
# A suspect lies this many deviations below the other photos, and this many below the median on the average term.
SUSPECT_DEVIATIONS, SUSPECT_TERM_DEVIATIONS = 3.0, 2.0
WINSORISED_DEVIATIONS = 2.5
# Few photos give a rough deviation. This many get one deviation more room, and half as many get four.
ROUGH_BELOW = 22


def centre_and_deviation(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median, and the median absolute deviation scaled to a normal distribution's standard deviation."""
    centre = np.nanmedian(values, 0)
    return centre, 1.4826 * np.nanmedian(np.abs(values - centre), 0)


def find_suspects(own_terms: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A mask of the photos that the terms agree do not belong. `own_terms` [N, T] are held out, and NaN where absent.

    An unusual but honest photo is low on one or two terms. A bad one is low on all, so the evidence is their mean.
    """
    distinct = len(np.unique(groups))
    if distinct < FEWEST_TO_JUDGE_BY:
        return np.zeros(len(groups), bool)
    centres, deviations = centre_and_deviation(own_terms)
    evidence = np.nanmean((own_terms - centres) / (deviations + 1e-12), 1)
    worst_first = np.argsort(evidence)
    others = evidence[~np.isin(groups, list(dict.fromkeys(groups[worst_first]))[:EXTREMES])]
    bound = others.mean() - (SUSPECT_DEVIATIONS + (ROUGH_BELOW / distinct) ** 2) * others.std(ddof=1)
    flagged = dict.fromkeys(groups[worst_first[evidence[worst_first] < min(bound, -SUSPECT_TERM_DEVIATIONS)]])
    return np.isin(groups, list(flagged)[: max(MOST_SUSPECTS, int(MOST_SUSPECT_SHARE * distinct))])


def winsorise(ordered: np.ndarray) -> np.ndarray:
    """Sorted scores, with the two lowest drawn in to the bound if they lie beyond it. A long honest tail stays."""
    if len(ordered) < FEWEST_TO_JUDGE_BY:
        return ordered
    centre, deviation = centre_and_deviation(ordered)
    bound = centre - (WINSORISED_DEVIATIONS + (ROUGH_BELOW / len(ordered)) ** 2) * deviation
    return ordered.clip(min(bound, ordered[EXTREMES]))
