from dataclasses import replace

import numpy as np
import pytest

import fobor
from fobor.bundle.bundle import Bundle
from fobor.serving.drift import DriftMonitor
from tests.helpers import CLASSES, photo
from tests.serving.http.test_server import ask, metric
from tests.stored import BUNDLE, serving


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


@pytest.fixture(scope="module")
def normal_bundle():
    """Its known photos' scores are standard normal, and 95% of them pass."""
    opened, known = Bundle.open(BUNDLE), tuple(np.random.default_rng(0).normal(size=100))
    calibration = replace(opened.manifest.calibration, scores=known, margins=known, threshold=-1.64)
    return replace(opened, manifest=replace(opened.manifest, calibration=calibration))


def run(bundle, *parts, seed=0, live=True):
    """Whether the alarm is on after each photo, and the summary.

    Each part is a number of photos, the share of them that are unknown, and how far the known ones' scores fall.
    """
    random, monitor, alarms = np.random.default_rng(seed), DriftMonitor(live), []
    for count, unknown, fall in parts:
        scores = np.where(random.random(count) < unknown, random.normal(-4, 1.5, count), random.normal(-fall, 1, count))
        for batch in np.split(scores, count // 4):
            monitor.observe_scores(bundle, batch, np.zeros(4, int), {})
            alarms += [bool(monitor.alarm)] * 4
    return np.array(alarms), monitor.summary()


@pytest.mark.parametrize("unknown", [0, 0.2, 0.5])
def test_it_is_quiet_when_nothing_changes(normal_bundle, unknown):
    assert [run(normal_bundle, (2000, unknown, 0), seed=seed)[1] for seed in range(20)] == [""] * 20


@pytest.mark.parametrize(("unknown", "fall"), [(0.6, 0), (0, 2), (0, 10)])
def test_an_alarm_lasts_as_long_as_the_change_and_is_said_once(normal_bundle, unknown, fall, caplog):
    alarms, summary = run(normal_bundle, (400, 0.05, 0), (5000, unknown, fall), (400, 0.05, 0))
    assert (alarms[:400].any(), alarms[600:5400].all(), alarms[5600:].any()) == (False, True, False)
    assert [record.getMessage() for record in caplog.records] == [summary, "The drift has ended."]


def test_a_slow_change_is_seen(normal_bundle):
    alarms, summary = run(normal_bundle, *((200, unknown, 0) for unknown in np.linspace(0, 0.6, 50)))
    assert (alarms[:2000].any(), alarms[-1000:].all(), "called unknown" in summary) == (False, True, True)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(("fall", "words"), [(2, "score far lower"), (10, "called unknown")])
def test_a_change_from_before_the_start_is_seen(normal_bundle, live, fall, words):
    assert words in run(normal_bundle, (400, 0, fall), live=live)[1]


def test_a_folders_order_is_not_that_of_time(normal_bundle):
    assert run(normal_bundle, (400, 0.05, 0), (200, 0.9, 0), live=False)[1] == ""
