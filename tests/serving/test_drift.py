from dataclasses import replace

import numpy as np
import pytest

import fobor
from fobor.bundle.bundle import Bundle
from fobor.runtime.detector import ScoredBatch
from fobor.serving.drift import DriftMonitor
from tests.helpers import CLASSES, photo
from tests.serving.http.test_server import ask, metric
from tests.stored import serving


def write_lit(folder, gains, numbers=range(300, 324)):
    for label, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for number in numbers:
            photo(label, number).point([round(gain * level) for gain in gains for level in range(256)]).save(
                folder / name / f"{number}.png"
            )
    return folder


def test_dim_light_is_reported_everywhere_until_it_is_taught(own_bundle, tmp_path):
    fobor.calibrate(own_bundle, accept=0.9999)  # the tiny encoder would turn dim photos away
    usual, dim = write_lit(tmp_path / "usual", (1, 1, 1)), write_lit(tmp_path / "dim", (0.8, 0.8, 0.7))
    assert fobor.serve_batch(own_bundle, usual, tmp_path / "usual.csv").drift == ""
    assert "fobor teach" in str(fobor.serve_batch(own_bundle, dim, tmp_path / "dim.csv"))
    for name in ("usual", "dim"):
        fobor.report_results(own_bundle, tmp_path / f"{name}.csv", tmp_path / "page.html")
        assert ("other light" in (tmp_path / "page.html").read_text()) == (name == "dim")
    pytest.importorskip("uvicorn")
    with serving(own_bundle) as (process, port):
        for folder, expected in ((usual, 0), (dim, 1)):
            for path in [*folder.rglob("*.png")] * 2:
                ask(port, body=path.read_bytes())
            assert metric(port, "drift") == expected
        assert process.stderr.readline().startswith("Drift: ")
    fobor.teach(own_bundle, write_lit(tmp_path / "lesson", (0.8, 0.8, 0.7), range(400, 404)))
    assert fobor.serve_batch(own_bundle, dim, tmp_path / "after.csv").drift == ""


def run(bundle, *parts, seed=0, live=True):
    """Each part is a number of photos, the share of them that are unknown, and how far the known ones' scores fall."""
    random, monitor, calibration = np.random.default_rng(seed), DriftMonitor(live), bundle.manifest.calibration
    for count, unknown, fall in parts:
        scores = np.where(random.random(count) < unknown, random.normal(-4, 1.5, count), random.normal(-fall, 1, count))
        for batch in np.split(scores, count // 4):
            monitor.observe(ScoredBatch([], [], {"score": batch, "probabilities": np.ones((4, 1))}, [], bundle, None))
    assert calibration.threshold == -1.64
    return monitor.summary()


def test_it_is_quiet_when_undisturbed_and_sees_a_jump_or_a_fall(bundle):
    opened, known = Bundle.open(bundle), tuple(np.random.default_rng(0).normal(size=100))
    calibration = replace(opened.manifest.calibration, scores=known, margins=known, threshold=-1.64)
    opened = replace(opened, manifest=replace(opened.manifest, calibration=calibration))
    alarms = [bool(run(opened, (2000, unknown, 0), seed=seed)) for unknown in (0, 0.2, 0.5) for seed in range(20)]
    assert np.mean(alarms) <= 0.05
    assert "has jumped from" in run(opened, (400, 0.05, 0), (200, 0.5, 0))
    assert run(opened, (400, 0.05, 0), (200, 0.9, 0), live=False) == "", "a folder's order is not that of time"
    assert "score far lower" in run(opened, (400, 0, 2), live=False)
