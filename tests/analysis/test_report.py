"""The report, in a real browser."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import fobor
from fobor.serving.result_file import ResultFile
from fobor.serving.rows import columns, to_row
from tests.helpers import photo

HOSTILE = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def show(browser):
    """Opens a report. It must raise no error, open no dialog and fetch nothing."""
    page, trouble = browser.new_page(), []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    assert not trouble


def test_an_evaluation_and_its_slider(detector, task, show, tmp_path):
    evaluation = fobor.evaluate(detector, task / "known", {HOSTILE: task / "other"}, report=tmp_path / "report.html")
    page = show(tmp_path / "report.html")
    figures = page.locator("#control .figure b")
    assert figures.all_inner_texts() == [f"{evaluation.accepted:.1f}%", f"{evaluation.average.false_accepts:.1f}%"]
    assert page.locator("#headlines p").all_inner_texts() == evaluation.headlines
    assert HOSTILE in page.inner_text("#control")
    assert [page.locator(part).count() for part in ("#classes tr", "#confusion tr", "#roc polyline")] == [4, 4, 1]
    assert page.evaluate(
        "document.images.length > 20 && [...document.images].every((image) => image.naturalWidth == 128)"
    )

    page.locator("#accept").fill("0")
    threshold = float(page.inner_text("#control label").split()[-1])
    assert page.inner_text("#control label").startswith("--accept 0.5:")
    assert (
        figures.first.inner_text()
        == f"{100 * np.mean([result.score >= threshold for result in evaluation.known]):.1f}%"
    )
    assert threshold > detector.threshold


def test_serve_batch_writes_one_with_its_errors(bundle, cli, show, tmp_path):
    photo(0).save(tmp_path / "<b>.png")
    (tmp_path / "<i>.jpg").touch()
    cli("serve-batch", bundle, tmp_path, "-o", tmp_path / "rows.csv", "--report", tmp_path / "report.html")
    page = show(tmp_path / "report.html")
    assert "<i>.jpg" in page.inner_text("#errors")
    assert "<b>.png" in page.inner_text("figcaption")


def test_it_stays_small_for_100_000_rows(bundle, detector, task, show, tmp_path):
    (result,) = detector.predict(task / "known" / "nuts" / "100.png")
    file = ResultFile(tmp_path / "rows.csv", columns(1), "r")
    file.start()
    file.append(
        [
            to_row(replace(result, score=score), "r", "")
            for score in np.random.default_rng(0).normal(size=100_000).tolist()
        ]
    )
    file.close()
    fobor.report_results(bundle, tmp_path / "rows.csv", tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 600_000
    assert "100,000" in show(tmp_path / "report.html").inner_text("#control")


def test_its_header_and_chart_agree_after_the_threshold_has_changed(own_bundle, task, show, tmp_path):
    summary = fobor.serve_batch(own_bundle, task / "known", tmp_path / "rows.csv")
    fobor.calibrate(own_bundle, accept=0.5)
    fobor.report_results(own_bundle, tmp_path / "rows.csv", tmp_path / "report.html")
    page = show(tmp_path / "report.html")
    assert page.inner_text("#control .figure b") == f"{100 * summary.verdicts['known'] / 30:.1f}%"
    assert f"{summary.verdicts['known']}\nknown" in page.inner_text("#figures")
    assert "(these results)" in page.inner_text("#control label")
