"""What the reports of `fobor eval` and `fobor serve-batch` show."""

from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fobor.analysis.figures import EXPLANATION, Evaluation
from fobor.analysis.page import Page, ScoredPhoto, readable
from fobor.bundle.bundle import Bundle
from fobor.serving.drift import DriftMonitor
from fobor.serving.result_file import read_rows
from fobor.serving.rows import box_of, frame_of
from fobor.system.files import PathLike, check_output

MARK = b'<meta name="generator" content="fobor">'
CURVE_POINTS, MOST_IN_MATRIX, MOST_ERRORS = 200, 30, 50
MOST_FOR_DRIFT = 10_000


def check_report_path(path: PathLike | None) -> None:
    check_output(path, (".html", ".htm"), MARK)


def report_evaluation(evaluation: Evaluation, bundle: Bundle, path: PathLike) -> None:
    known, *others = (
        [ScoredPhoto(r.path or "", r.label or "", r.score or 0, r.verdict) for r in results]
        for results in (evaluation.known, *evaluation.unknown.values())
    )
    if evaluation.accuracy is not None:
        known = [photo._replace(truth=truth) for photo, truth in zip(known, evaluation.truth, strict=True)]
    unknown = {f"unknown: {name}": group for name, group in zip(evaluation.unknown, others, strict=True)}
    page = Page(bundle, {"known": known, **unknown})
    passed = [photo for group in others for photo in group if page.passes(photo)]
    mistakes = {
        "Unknown photos that were accepted": sorted(passed, key=lambda p: -p.score),
        "Known photos that were turned away": sorted((p for p in known if not page.passes(p)), key=lambda p: p.score),
        "Known photos given the wrong class": [photo for photo in known if photo.truth not in (None, photo.label)],
    }
    average = evaluation.average
    figures = {"FPR95": f"{average.fpr95:.1f}%", "AUROC": f"{average.auroc:.1f}"} if average else {}
    page.write(
        path,
        "Evaluation",
        known,
        mistakes,
        headlines=evaluation.headlines,
        figures=figures,
        note=EXPLANATION if average else "",
        curves={name: _curve(known, group) for name, group in unknown.items()} or None,
        confusion=_confusion(known),
    )


def report_results(bundle: PathLike, results: PathLike, path: PathLike) -> None:
    """Write the page for a result file that `serve_batch` made with this bundle."""
    check_report_path(path)
    photos, errors, failed = [], [], dict[str, str]()
    is_live = False
    for row in read_rows(Path(results)):
        failed.pop(row["path"], None)
        # A photo's error has passed once it has a later row. A gap in a video, which has `seconds`, stays.
        if row["verdict"] == "error" and row.get("seconds") is None:
            failed[row["path"]] = row["error"]
        elif row["verdict"] == "error":
            errors.append((row["path"], row["error"]))
        elif row["score"] is not None:
            photo = ScoredPhoto(row["path"], row["label"] or "", row["score"], row["verdict"], box=box_of(row))
            if frame_of(row):
                is_live = is_live or bool(row["time"])
                photo = photo._replace(frame=row["frame"], moment=row["time"] or f"at {row['seconds']} s")
            photos.append(photo)
    errors += failed.items()
    verdicts = Counter(photo.verdict for photo in photos) + Counter(error=len(errors))
    page = Page(Bundle.open(bundle), {"photos": photos})
    ranked, note = sorted(photos, key=lambda photo: photo.score), ""
    galleries = {
        "Marked for review": [photo for photo in ranked if photo.verdict == "review"],
        "Called unknown, the least familiar first": [photo for photo in ranked if photo.verdict == "unknown"],
    }
    if any(page.passes(photo) != (page.clearance(photo) >= 0) for photo in photos):
        note = (
            "These verdicts are the result file's. The bundle's threshold has changed since, or they were corrected. "
        )
        page.follow(photos)
    if verdicts["review"]:
        note += "Below, a photo that is marked for review counts as accepted if its score reaches the threshold."
    drift = DriftMonitor(live=is_live)
    drift.observe_rows(islice(read_rows(Path(results)), 0, None, 1 + len(photos) // MOST_FOR_DRIFT), page.bundle)
    figures, headlines = {name: f"{count:,}" for name, count in verdicts.items()}, list(filter(None, [drift.summary()]))
    errors = [(readable(name), cause) for name, cause in errors[:MOST_ERRORS]]
    page.write(path, "Results", photos, galleries, headlines=headlines, figures=figures, note=note, errors=errors)


def _curve(known: list[ScoredPhoto], unknown: list[ScoredPhoto]) -> list[list[float]]:
    """The ROC curve, as shares of unknown and known photos accepted."""
    sides = [np.sort([photo.score for photo in group]) for group in (unknown, known)]
    cuts = np.unique(
        np.concatenate([np.quantile(side, np.linspace(0, 1, CURVE_POINTS), method="lower") for side in sides])
    )
    return np.stack([1 - np.searchsorted(side, [*cuts, np.inf]) / len(side) for side in sides], 1).round(4).tolist()


def _confusion(known: list[ScoredPhoto]) -> dict[str, Any] | None:
    """Of many classes, those with the most mistakes."""
    pairs = Counter((photo.truth, photo.label) for photo in known if photo.truth)
    trouble = Counter[str]()
    for (truth, label), count in pairs.items():
        for name in (truth, label):
            trouble[name] += count * (truth != label)
    names = sorted(name for name, _ in trouble.most_common(MOST_IN_MATRIX))
    rows = [[pairs[truth, label] for label in names] for truth in names]
    return {"names": names, "rows": rows, "of": len(trouble)} if names else None
