"""The report, in a real browser."""

import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fobor
from fobor.serving.result_file import ResultFile
from fobor.serving.rows import columns, to_row
from fobor.serving.scoring import Batch, Outcome
from tests.helpers import photo, read_csv

HOSTILE = "</script><img src=x onerror=alert(1)>"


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
    scores = np.random.default_rng(0).normal(size=100_000).tolist()
    with file.appending():
        file(Batch([Outcome(to_row(replace(result, score=score), "r", "")) for score in scores]))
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


def test_each_caption_is_its_rows_verdict(bundle, task, show, tmp_path):
    fobor.serve_batch(bundle, [task / "known" / "nuts", task / "other"], tmp_path / "rows.csv", review=0.6)
    fobor.report_results(bundle, tmp_path / "rows.csv", tmp_path / "report.html")
    page, verdicts = show(tmp_path / "report.html"), {r["path"]: r["verdict"] for r in read_csv(tmp_path / "rows.csv")}
    shown = page.evaluate("[...document.querySelectorAll('figure')].map((figure) => [figure.title, figure.innerText])")
    assert {verdicts[path] for path, _ in shown} == {"known", "review", "unknown"}
    assert [text.split(":")[0].strip() for _, text in shown] == [verdicts[path] for path, _ in shown]
    headings, marked = page.locator("h2").all_inner_texts(), list(verdicts.values())
    assert f"Marked for review ({marked.count('review')})" in headings
    assert f"Called unknown, the least familiar first ({marked.count('unknown')})" in headings
    assert "has changed since" not in page.inner_text("main")


def test_an_inspection_claims_no_accuracy_and_calls_no_defect_good(tiny_siglip, show, tmp_path):
    for folder, numbers in (("train/good", range(12)), ("new/good", range(20, 23)), ("bad", range(2))):
        (tmp_path / folder).mkdir(parents=True)
        for number in numbers:
            part = Image.blend(photo(0), photo(0, number + 50 * (folder == "bad")), 0.2)
            if folder == "bad":
                part.paste((255, 0, 255), (40, 30, 52, 40))
            part.save(tmp_path / folder / f"{number}.png")
    fobor.train(tmp_path / "train", tmp_path / "model", backbone=tiny_siglip[0])
    fobor.export_bundle(tmp_path / "model", tmp_path / "bundle", inspect=True, precision="fp32", target="cpu")
    evaluation = fobor.evaluate(tmp_path / "bundle", tmp_path / "new", tmp_path / "bad", report=tmp_path / "page.html")
    assert evaluation.as_dict()["accuracy"] is None
    page = show(tmp_path / "page.html")
    assert not re.search("accuracy|named right|Confusion|class folders", page.inner_text("main") + str(evaluation))
    for number in range(2):
        figure = page.locator(f"figure[title$='bad/{number}.png']").first
        assert (figure.locator("b").inner_text(), figure.locator("img").count()) == ('unknown: not "good"', 2)
        assert float(re.search(r"peak (\S+)", figure.inner_text())[1]) > 1


def test_a_resumed_run_shows_no_passed_error_and_no_new_picture_for_an_old_row(bundle, show, tmp_path):
    paths, rows = [tmp_path / name for name in ("replaced.png", "late.png", "broken.png")], tmp_path / "rows.csv"
    photo(0).save(paths[0])
    paths[2].write_bytes(b"not a photo")
    (tmp_path / "list.txt").write_text("\n".join(map(str, paths)))
    fobor.serve_batch(bundle, [], rows, path_lists=[tmp_path / "list.txt"])
    photo(1).save(paths[0])
    photo(2).save(paths[1])
    fobor.serve_batch(bundle, [], rows, path_lists=[tmp_path / "list.txt"], resume=True)
    assert len(read_csv(rows)) == 5
    fobor.report_results(bundle, rows, tmp_path / "report.html")
    page = show(tmp_path / "report.html")
    assert page.locator("#errors td:first-child").all_inner_texts() == [str(paths[2])]
    replaced = page.locator("section").filter(has_text="Nearest the threshold").locator("figure[title$='replaced.png']")
    assert {(each.locator("img[src]").count(), "nuts" in each.inner_text()) for each in replaced.all()} == {
        (0, 0),
        (1, 1),
    }
