"""A report's offline HTML page. Its size does not grow with the number of photos beyond a few thousand."""

import json
import os
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fobor.analysis.pictures import caption
from fobor.analysis.thumbnails import thumbnails
from fobor.bundle.bundle import Bundle
from fobor.calib.threshold import fit_threshold
from fobor.inputs.photos.boxes import Box
from fobor.system.files import PathLike, replacing

# The stops of the slider, as shares of known photos that pass.
ACCEPTS = (*(percent / 100 for percent in range(50, 100)), 0.995, 0.999)
BINS, PHOTOS_A_GALLERY = 48, 24


class ScoredPhoto(NamedTuple):
    """A scored photo or frame. `truth` is its class where that is known, and `moment` a frame's time in words."""

    path: str
    label: str
    score: float
    verdict: str
    truth: str | None = None
    frame: int | None = None
    moment: str = ""
    box: Box | None = None


class Page:
    """Counts are worked out here for each stop of the slider, so the page needs no row of its own."""

    def __init__(self, bundle: Bundle, groups: dict[str, list[ScoredPhoto]]) -> None:
        self.bundle, self.groups, self.calibration = bundle, groups, bundle.manifest.calibration
        self.accepts = sorted({*ACCEPTS, self.calibration.accept})
        self.own = self.accepts.index(self.calibration.accept)
        known = np.array(self.calibration.scores)
        weights = np.full(len(known), self.calibration.photos / len(known))
        self.thresholds = np.array([fit_threshold(known, accept, weights) for accept in self.accepts])
        self.thresholds[self.own], self.own_name = self.calibration.threshold, "this bundle"

    def clearance(self, photo: ScoredPhoto) -> float:
        return photo.score - self.calibration.class_thresholds.get(photo.label, self.calibration.threshold)

    def passes(self, photo: ScoredPhoto) -> bool:
        return self.clearance(photo) >= 0 if photo.verdict == "review" else photo.verdict == "known"

    def follow(self, photos: list[ScoredPhoto]) -> None:
        """Draw the page's own threshold where it accepts as many of these photos as were accepted."""
        scores, rejected = np.sort([photo.score for photo in photos]), sum(not self.passes(photo) for photo in photos)
        self.thresholds[self.own] = scores[max(0, rejected - 1) : rejected + 1].mean()
        self.own_name = "these results"

    def write(
        self,
        path: PathLike,
        title: str,
        by_class: list[ScoredPhoto],
        galleries: dict[str, list[ScoredPhoto]],
        **parts: Any,
    ) -> None:
        manifest = self.bundle.manifest
        everything = [photo for group in self.groups.values() for photo in group]
        scores = [photo.score for photo in everything]
        ends = [np.percentile(side or [0], [0.1, 99.9]) for side in (scores, self.calibration.scores)]
        edges = np.histogram_bin_edges([*np.ravel(ends), self.calibration.threshold], BINS)
        galleries = {**galleries, "Nearest the threshold": sorted(everything, key=lambda p: abs(self.clearance(p)))}
        shown = [photo for photos in galleries.values() for photo in photos[:PHOTOS_A_GALLERY]]
        # A file that was replaced has several rows, and its picture is that of the last.
        latest = {(photo.path, photo.frame, photo.box): photo for photo in everything}
        drawn = thumbnails(self.bundle, list(dict.fromkeys((photo.path, photo.frame, photo.box) for photo in shown)))
        pictures = {latest[place]: picture for place, picture in drawn.items()}
        # The folders that all the shown photos share are left out of their names.
        shared = os.path.commonprefix([photo.path for photo in shown]).rfind(os.sep) + 1  # noqa: RUF071

        def bins(values: Sequence[float]) -> list[int]:
            return np.histogram(np.clip(values, *edges[[0, -1]]), edges)[0].tolist()

        def figure(photo: ScoredPhoto) -> dict[str, Any]:
            return {
                "path": readable(photo.path),
                "name": f"{readable(photo.path[shared:])} {photo.moment}".strip(),
                "verdict": caption(photo.verdict, photo.label, len(manifest.classes)),
                "truth": None if photo.truth == photo.label else photo.truth,
                "score": photo.score,
                **pictures.get(photo, {"jpegs": []}),
            }

        data = {
            "title": f"{title}: {readable(self.bundle.folder.name)}",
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

    def _tally(self, photos: Sequence[ScoredPhoto]) -> dict[str, Any]:
        passing = len(photos) - np.searchsorted(np.sort([photo.score for photo in photos]), self.thresholds)
        passing[self.own] = sum(map(self.passes, photos))
        return {"photos": len(photos), "passing": passing.tolist()}

    def _classes(self, photos: list[ScoredPhoto]) -> list[dict[str, Any]]:
        members: dict[str, list[ScoredPhoto]] = {}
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


def readable(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")
