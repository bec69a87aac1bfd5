import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import fobor
from fobor.analysis.pictures import CAPTION, GAP, SIDE
from tests.helpers import CLASSES


def panels(path):
    sheet = np.asarray(Image.open(path))[CAPTION:-GAP]
    return [sheet[:, left : left + SIDE] for left in range(GAP, sheet.shape[1], SIDE + GAP)]


def dimmed(photo, panel):
    """Whether each of the tiny model's 4 x 4 patches is darker in the panel."""
    return (panel < photo).reshape(4, SIDE // 4, 4, -1).any((1, 3)).ravel().tolist()


def test_the_figures_follow_from_the_rows(bundle, detector, task, cli):
    sets = ["--unknown", f"all={task / 'other'}", "--unknown", task / "other" / "10"]
    figures = json.loads(cli("eval", bundle, "--known", task / "known", *sets, "--json", "--device", "cpu").stdout)
    known, unknown = (detector.predict(sorted((task / name).rglob("*.png"))) for name in ("known", "other"))
    area = 100 * roc_auc_score([1] * 30 + [0] * 18, [result.score for result in known + unknown])
    assert figures["unknown"]["all"]["auroc"] == pytest.approx(area)
    assert figures["auroc"] == pytest.approx((area + figures["unknown"]["10"]["auroc"]) / 2)
    assert figures["accuracy"] == pytest.approx(100 * np.mean([f"/{result.label}/" in result.path for result in known]))
    assert figures["accepted"] == pytest.approx(100 * np.mean([result.verdict == "known" for result in known]))
    assert [
        line.split()[0] for line in cli("eval", bundle, "--known", task / "known", *sets).stdout.splitlines()[6:9]
    ] == ["all", "10", "average"]


def test_it_leads_with_counts_at_the_threshold_and_can_gate_a_release(detector, task):
    evaluation = fobor.evaluate(detector, task / "known", task / "other", min_accept=0.5, max_false_accept=0.9)
    known, unknown = (
        sum(r.verdict == "known" for r in side) for side in (evaluation.known, evaluation.unknown["other"])
    )
    lines = str(evaluation).splitlines()
    assert lines[0].startswith(f"{known} of 30 known photos would pass ({known / 30:.0%}; 90% interval ")
    assert lines[1].startswith(f"{unknown} of 18 unknown photos would pass")
    assert evaluation.shortfalls == []
    swapped = fobor.evaluate(detector, task / "other", task / "known", min_accept=0.5, max_false_accept=0.1)
    assert ["--min-accept" in swapped.shortfalls[0], "--max-false-accept" in swapped.shortfalls[1]] == [True, True]


def test_known_photos_alone_will_do(bundle, task, cli, tmp_path):
    ran = cli("eval", bundle, "--known", task / "known", "--report", tmp_path / "page.html", "--min-accept", 0.5)
    assert (ran.exit_code, "of 30 known photos would pass" in ran.stdout, "AUROC" in ran.stdout) == (0, True, False)
    ran = cli("eval", bundle, "--known", task / "other", "--min-accept", 0.9, "--json")
    assert (ran.exit_code, json.loads(ran.stdout)["auroc"]) == (3, None)


def test_a_photo_counts_on_one_side_only(detector, task, caplog):
    inside = fobor.evaluate(detector, task / "known", task)
    assert (len(inside.known), len(inside.unknown[task.name])) == (30, 24 + 18)
    assert "30 photos were named as both known and unknown, and count only as known" in caplog.text
    outside = fobor.evaluate(detector, task, task / "other")
    assert (len(outside.known), len(outside.unknown["other"])) == (24 + 30, 18)


@pytest.mark.parametrize("row", ["{} {}", '"{}","{}"', "{};{}.0;\r\n;;"])
def test_image_lists_equal_folders(detector, task, tmp_path, row):
    for name in ("known", "other"):
        paths = sorted((task / name).rglob("*.png"))
        lines = [
            row.format(os.path.relpath(path, task), CLASSES.index(path.parent.name) if name == "known" else -1)
            for path in paths
        ]
        (tmp_path / f"{name}.txt").write_text("\r\n".join(lines))
    listed = fobor.evaluate(detector, tmp_path / "known.txt", tmp_path / "other.txt", root=task)
    assert listed.as_dict() == fobor.evaluate(detector, task / "known", task / "other").as_dict()


def test_explain_a_verdict(bundle, detector, task, cli, tmp_path):
    path = task / "known" / "nuts" / "100.png"
    found = json.loads(cli("explain", bundle, path, "-o", tmp_path / "why.png", "--json").stdout)
    assert sum(found["terms"].values()) == pytest.approx(detector.predict(path)[0].score, abs=1e-3)
    assert (found["result"]["top"][0][0], len(found["patch_map"])) == ("nuts", 16)
    assert "global_match" in cli("explain", bundle, path, "-o", tmp_path / "why.png").stdout
    assert len(panels(tmp_path / "why.png")) == 2
    assert "fobor did not write it" in cli("explain", bundle, path, "-o", path).stderr


def test_explain_a_training_photo(model, task, tmp_path):
    view = fobor.explain(model, task / "train" / "nuts" / "000.png", output=tmp_path / "how.png")
    assert (view.label, len(view.background)) == ("nuts", 16)
    # The paper's weight is sigmoid(5 * confidence * relevance), where relevance is rescaled to run from 0 to 1.
    assert (min(view.abs_weights), max(view.abs_weights)) == pytest.approx((0.5, expit(5 * view.confidence)))
    assert f"probability of {view.confidence:.1%}. {sum(view.background)} of 16 patches" in str(view)
    assert set() < set(view.confusable) <= {"bolts", "washers"}
    photo, foreground, weights, *confusable = panels(tmp_path / "how.png")
    assert dimmed(photo, foreground) == view.background
    for panel, patches in zip(confusable, view.confusable.values(), strict=True):
        assert dimmed(photo, panel) == [patch not in patches for patch in range(16)]
    assert weights.shape == photo.shape


def test_bench_measures_each_usable_engine(bundle, cli):
    timings = json.loads(cli("bench", bundle, "--seconds", 0.2, "--json").stdout)
    assert len(timings) == sum(not row["obstacle"] for row in fobor.info()["engines"])
    for timing in timings:
        assert timing["error"] is None
        assert min(timing[name] for name in ("photos_per_second", "latency_ms", "start_up_seconds", "memory_mb")) > 0


def test_class_folders_are_matched_as_train_and_teach_match_them(detector, task, tmp_path):
    for name in CLASSES:
        shutil.copytree(task / "known" / name, tmp_path / name.upper())
    assert fobor.evaluate(detector, tmp_path).truth == [name for name in CLASSES for _ in range(10)]
