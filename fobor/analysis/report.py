"""The report: one offline HTML page. Its size does not grow with the number of photos beyond a few thousand."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fobor.analysis.figures import EXPLANATION, Evaluation
from fobor.analysis.pictures import caption
from fobor.analysis.thumbnails import thumbnails
from fobor.bundle.bundle import Bundle
from fobor.calib.threshold import fit_threshold
from fobor.serving.drift import DriftMonitor
from fobor.serving.result_file import read_rows
from fobor.serving.rows import frame_of
from fobor.system.files import PathLike, check_output, replacing

MARK = b'<meta name="generator" content="fobor">'
ACCEPTS = (*(percent / 100 for percent in range(50, 100)), 0.995, 0.999)
BINS, CURVE_POINTS, PHOTOS_A_GALLERY, MOST_IN_MATRIX, MOST_ERRORS = 48, 200, 24, 30, 50
MOST_FOR_DRIFT = 10_000


class _Photo(NamedTuple):
    path: str
    label: str
    score: float
    verdict: str
    truth: str | None = None
    frame: int | None = None
    moment: str = ""


def check_report_path(path: PathLike | None) -> None:
    check_output(path, (".html", ".htm"), MARK)


def report_evaluation(evaluation: Evaluation, bundle: Bundle, path: PathLike) -> None:
    known, *others = (
        [_Photo(r.path or "", r.label or "", r.score or 0, r.verdict) for r in results]
        for results in (evaluation.known, *evaluation.unknown.values())
    )
    if evaluation.accuracy is not None:
        known = [photo._replace(truth=truth) for photo, truth in zip(known, evaluation.truth, strict=True)]
    unknown = {f"unknown: {name}": group for name, group in zip(evaluation.unknown, others, strict=True)}
    page = _Page(bundle, {"known": known, **unknown})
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
            photo = _Photo(row["path"], row["label"] or "", row["score"], row["verdict"])
            if frame_of(row):
                is_live = is_live or bool(row["time"])
                photo = photo._replace(frame=row["frame"], moment=row["time"] or f"at {row['seconds']} s")
            photos.append(photo)
    errors += failed.items()
    verdicts = Counter(photo.verdict for photo in photos) + Counter(error=len(errors))
    page = _Page(Bundle.open(bundle), {"photos": photos})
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
    errors = [(_readable(name), cause) for name, cause in errors[:MOST_ERRORS]]
    page.write(path, "Results", photos, galleries, headlines=headlines, figures=figures, note=note, errors=errors)


class _Page:
    """Counts are worked out here for each stop of the slider, so the page needs no row of its own."""

    def __init__(self, bundle: Bundle, groups: dict[str, list[_Photo]]) -> None:
        self.bundle, self.groups, self.calibration = bundle, groups, bundle.manifest.calibration
        self.accepts = sorted({*ACCEPTS, self.calibration.accept})
        self.own = self.accepts.index(self.calibration.accept)
        known = np.array(self.calibration.scores)
        weights = np.full(len(known), self.calibration.photos / len(known))
        self.thresholds = np.array([fit_threshold(known, accept, weights) for accept in self.accepts])
        self.thresholds[self.own], self.own_name = self.calibration.threshold, "this bundle"

    def clearance(self, photo: _Photo) -> float:
        return photo.score - self.calibration.class_thresholds.get(photo.label, self.calibration.threshold)

    def passes(self, photo: _Photo) -> bool:
        return self.clearance(photo) >= 0 if photo.verdict == "review" else photo.verdict == "known"

    def follow(self, photos: list[_Photo]) -> None:
        """Draw the page's own threshold where it accepts as many of these photos as were accepted."""
        scores, rejected = np.sort([photo.score for photo in photos]), sum(not self.passes(photo) for photo in photos)
        self.thresholds[self.own] = scores[max(0, rejected - 1) : rejected + 1].mean()
        self.own_name = "these results"

    def write(
        self, path: PathLike, title: str, by_class: list[_Photo], galleries: dict[str, list[_Photo]], **parts: Any
    ) -> None:
        manifest = self.bundle.manifest
        everything = [photo for group in self.groups.values() for photo in group]
        scores = [photo.score for photo in everything]
        ends = [np.percentile(side or [0], [0.1, 99.9]) for side in (scores, self.calibration.scores)]
        edges = np.histogram_bin_edges([*np.ravel(ends), self.calibration.threshold], BINS)
        galleries = {**galleries, "Nearest the threshold": sorted(everything, key=lambda p: abs(self.clearance(p)))}
        shown = [photo for photos in galleries.values() for photo in photos[:PHOTOS_A_GALLERY]]
        # A file that was replaced has several rows, and its picture is that of the last.
        latest = {(photo.path, photo.frame): photo for photo in everything}
        drawn = thumbnails(self.bundle, list(dict.fromkeys((photo.path, photo.frame) for photo in shown)))
        pictures = {latest[place]: picture for place, picture in drawn.items()}
        # The folders that all the shown photos share are left out of their names.
        shared = os.path.commonprefix([photo.path for photo in shown]).rfind(os.sep) + 1  # noqa: RUF071

        def bins(values: Sequence[float]) -> list[int]:
            return np.histogram(np.clip(values, *edges[[0, -1]]), edges)[0].tolist()

        def figure(photo: _Photo) -> dict[str, Any]:
            return {
                "path": _readable(photo.path),
                "name": f"{_readable(photo.path[shared:])} {photo.moment}".strip(),
                "verdict": caption(photo.verdict, photo.label, len(manifest.classes)),
                "truth": None if photo.truth == photo.label else photo.truth,
                "score": photo.score,
                **pictures.get(photo, {"jpegs": []}),
            }

        data = {
            "title": f"{title}: {_readable(self.bundle.folder.name)}",
            "date": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
            "about": f"{manifest.backbone}, {manifest.method}, {manifest.score} score, {manifest.precision}",
            "accepts": self.accepts,
            "own": self.own,
            "ownName": self.own_name,
            "thresholds": self.thresholds.tolist(),
            "edges": edges.tolist(),
            "groups": [
                {"name": name, **self._tally(group), "bins": bins([photo.score for photo in group])}
                for name, group in self.groups.items()
            ],
            "classes": self._classes(by_class),
            "calibration": {"photos": len(self.calibration.scores), "bins": bins(self.calibration.scores)},
            "severalClasses": len(manifest.classes) > 1,
            "inspects": self.bundle.inspects,
            "galleries": [
                {"title": name, "total": len(photos), "photos": list(map(figure, photos[:PHOTOS_A_GALLERY]))}
                for name, photos in galleries.items()
                if photos
            ],
            **parts,
        }
        folder = files("fobor.analysis")
        inert = json.dumps(data).replace("<", r"\u003c")  # no name can close the script element
        script = f"const data = {inert};\n{(folder / 'report.js').read_text('utf-8')}"
        with replacing(Path(path)) as file:
            file.write((folder / "report.html").read_text("utf-8").replace("/* script */", script).encode())

    def _tally(self, photos: Sequence[_Photo]) -> dict[str, Any]:
        passing = len(photos) - np.searchsorted(np.sort([photo.score for photo in photos]), self.thresholds)
        passing[self.own] = sum(map(self.passes, photos))
        return {"photos": len(photos), "passing": passing.tolist()}

    def _classes(self, photos: list[_Photo]) -> list[dict[str, Any]]:
        members: dict[str, list[_Photo]] = {}
        for photo in photos:
            members.setdefault(photo.truth or photo.label, []).append(photo)
        return [
            {
                "name": name,
                **self._tally(group),
                "right": sum(photo.label == name for photo in group) if all(photo.truth for photo in group) else None,
                "threshold": self.calibration.class_thresholds.get(name),
            }
            for name, group in sorted(members.items())
        ]


def _readable(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def _curve(known: list[_Photo], unknown: list[_Photo]) -> list[list[float]]:
    """The ROC curve, as shares of unknown and known photos accepted."""
    sides = [np.sort([photo.score for photo in group]) for group in (unknown, known)]
    cuts = np.unique(
        np.concatenate([np.quantile(side, np.linspace(0, 1, CURVE_POINTS), method="lower") for side in sides])
    )
    return np.stack([1 - np.searchsorted(side, [*cuts, np.inf]) / len(side) for side in sides], 1).round(4).tolist()


def _confusion(known: list[_Photo]) -> dict[str, Any] | None:
    """Of many classes, those with the most mistakes."""
    pairs = Counter((photo.truth, photo.label) for photo in known if photo.truth)
    trouble = Counter[str]()
    for (truth, label), count in pairs.items():
        for name in (truth, label):
            trouble[name] += count * (truth != label)
    names = sorted(name for name, _ in trouble.most_common(MOST_IN_MATRIX))
    rows = [[pairs[truth, label] for label in names] for truth in names]
    return {"names": names, "rows": rows, "of": len(trouble)} if names else None
