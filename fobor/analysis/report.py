"""The report: one offline HTML page. Its size does not grow with the number of photos beyond a few thousand."""

import base64
import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fobor.analysis.figures import EXPLANATION, Evaluation
from fobor.calib.threshold import fit_threshold
from fobor.errors import check
from fobor.runtime.batch.result_file import read_rows
from fobor.runtime.bundle import Bundle
from fobor.runtime.photos.jobs import preview
from fobor.runtime.photos.pool import DecodePool
from fobor.runtime.photos.worker import Failure
from fobor.runtime.results import Result
from fobor.storage import PathLike, check_own_file, replacing

MARK = b'<meta name="generator" content="fobor">'
ACCEPTS = (*(percent / 100 for percent in range(50, 100)), 0.995, 0.999)
BINS, CURVE_POINTS, PHOTOS_A_GALLERY, MOST_IN_MATRIX, MOST_ERRORS = 48, 200, 24, 30, 50


class _Photo(NamedTuple):
    path: str
    label: str
    score: float
    passes: bool
    truth: str | None = None


def check_report_path(path: PathLike | None) -> None:
    if path:
        check(Path(path).suffix.lower() in (".html", ".htm"), f"{path} must end in .html.")
        check_own_file(Path(path), MARK)


def report_evaluation(evaluation: Evaluation, bundle: Bundle, path: PathLike) -> None:
    def photos(results: list[Result], truths: Iterable[str | None]) -> list[_Photo]:
        pairs = zip(results, truths, strict=False)
        return [_Photo(r.path or "", r.label or "", r.score or 0, r.verdict == "known", t) for r, t in pairs]

    known = photos(evaluation.known, evaluation.truth)
    unknown = {
        f"unknown: {name}": photos(results, [None] * len(results)) for name, results in evaluation.unknown.items()
    }
    page = _Page(bundle, {"known": known, **unknown})
    strangers = [photo for group in unknown.values() for photo in group]
    mistakes = {
        "Unknown photos that were accepted": sorted((p for p in strangers if p.passes), key=lambda p: -p.score),
        "Known photos that were turned away": sorted((p for p in known if not p.passes), key=lambda p: p.score),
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
    photos, verdicts = [], Counter[str]()
    errors: list[list[str]] = []
    for row in read_rows(Path(results)):
        verdicts[row["verdict"]] += 1
        if row["verdict"] != "error" and row["score"] is not None:
            photos.append(_Photo(row["path"], row["label"] or "", row["score"], row["verdict"] == "known"))
        elif row["verdict"] == "error" and len(errors) < MOST_ERRORS:
            errors.append([_readable(row["path"]), row["error"]])
    page = _Page(Bundle.open(bundle), {"photos": photos})
    furthest = {"Least like any class": sorted((p for p in photos if not p.passes), key=lambda p: p.score)}
    figures, note = {name: f"{n:,}" for name, n in verdicts.items()}, ""
    if not verdicts["review"] and any(photo.passes != (page.clearance(photo) >= 0) for photo in photos):
        note = "These verdicts are the result file's. The bundle's threshold has changed since, or they were corrected."
        page.follow(photos)
    page.write(path, "Results", photos, furthest, headlines=[], figures=figures, note=note, errors=errors)


class _Page:
    """Counts are worked out here for each stop of the slider, so the page needs no row of its own."""

    def __init__(self, bundle: Bundle, groups: dict[str, list[_Photo]]) -> None:
        self.bundle, self.groups, self.calibration = bundle, groups, bundle.manifest.calibration
        self.accepts = sorted({*ACCEPTS, self.calibration.accept})
        self.own = self.accepts.index(self.calibration.accept)
        known = np.array(self.calibration.scores)
        self.thresholds = np.array(
            [fit_threshold(known, accept, self.calibration.photos).value for accept in self.accepts]
        )
        self.thresholds[self.own], self.own_name = self.calibration.threshold, "this bundle"

    def clearance(self, photo: _Photo) -> float:
        return photo.score - self.calibration.class_thresholds.get(photo.label, self.calibration.threshold)

    def follow(self, photos: list[_Photo]) -> None:
        """Draw the page's own threshold where it accepts as many of these photos as were accepted."""
        scores, rejected = np.sort([photo.score for photo in photos]), sum(not photo.passes for photo in photos)
        self.thresholds[self.own] = scores[max(0, rejected - 1) : rejected + 1].mean()
        self.own_name = "these results"

    def write(
        self, path: PathLike, title: str, by_class: list[_Photo], galleries: dict[str, list[_Photo]], **parts: Any
    ) -> None:
        manifest = self.bundle.manifest
        everything = [photo for group in self.groups.values() for photo in group]
        scores = [photo.score for photo in everything]
        edges = np.histogram_bin_edges([*np.percentile(scores or [0], [0.1, 99.9]), self.calibration.threshold], BINS)
        galleries = {**galleries, "Nearest the threshold": sorted(everything, key=lambda p: abs(self.clearance(p)))}
        with DecodePool() as pool:
            pictures = [self._gallery(name, photos, pool) for name, photos in galleries.items() if photos]
        data = {
            "title": f"{title}: {_readable(self.bundle.folder.name)}",
            "about": f"{manifest.backbone}, {manifest.method}, {manifest.score} score, {manifest.precision}",
            "accepts": self.accepts,
            "own": self.own,
            "ownName": self.own_name,
            "thresholds": self.thresholds.tolist(),
            "edges": edges.tolist(),
            "groups": [
                {
                    "name": name,
                    **self._tally(group),
                    "bins": np.histogram(np.clip([p.score for p in group], *edges[[0, -1]]), edges)[0].tolist(),
                }
                for name, group in self.groups.items()
            ],
            "classes": self._classes(by_class),
            "galleries": pictures,
            **parts,
        }
        folder = files("fobor.analysis")
        inert = json.dumps(data).replace("<", r"\u003c")  # no name can close the script element
        script = f"const data = {inert};\n{(folder / 'report.js').read_text('utf-8')}"
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as file:
            file.write((folder / "report.html").read_text("utf-8").replace("/* script */", script).encode())

    def _tally(self, photos: Sequence[_Photo]) -> dict[str, Any]:
        passing = len(photos) - np.searchsorted(np.sort([photo.score for photo in photos]), self.thresholds)
        passing[self.own] = sum(photo.passes for photo in photos)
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

    def _gallery(self, title: str, photos: list[_Photo], pool: DecodePool) -> dict[str, Any]:
        shown = photos[:PHOTOS_A_GALLERY]
        previews = pool.map(partial(preview, self.bundle.manifest.preprocessing), [photo.path for photo in shown])
        return {
            "title": title,
            "total": len(photos),
            "photos": [
                photo._asdict()
                | {
                    "path": _readable(photo.path),
                    "jpeg": "" if isinstance(jpeg, Failure) else base64.b64encode(jpeg).decode(),
                }
                for photo, jpeg in zip(shown, previews, strict=True)
            ],
        }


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
