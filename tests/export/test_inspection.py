"""The term that looks at each patch."""

import json

import numpy as np
import pytest
from PIL import Image

import fobor
from fobor import Detector, FoborError
from fobor.bundle.bundle import Bundle
from fobor.head.ops import NUMPY
from fobor.head.spec import Examples, HeadSpec, TermInputs
from fobor.head.tensors import ModelTensors
from fobor.head.terms import local
from fobor.runtime.regions import worst_box
from tests.helpers import photo, read_csv

WIDTH, HEIGHT = 160, 64


def part(number, mark=None):
    """A wide part under a fixed camera. `mark` is the left and top of a spot on it."""
    picture = Image.blend(photo(0).resize((WIDTH, HEIGHT)), photo(0, number).resize((WIDTH, HEIGHT)), 0.2)
    if mark:
        picture.paste((255, 0, 255), (*mark, mark[0] + 14, mark[1] + 7))
    return picture


@pytest.fixture(scope="module")
def parts(tiny_siglip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    (folder / "data" / "good").mkdir(parents=True)
    for number in range(12):
        part(number).save(folder / "data" / "good" / f"{number}.png")
    fobor.train(folder / "data", folder / "model", backbone=tiny_siglip[0])
    return fobor.export_bundle(folder / "model", folder / "bundle", target="cpu").folder


@pytest.mark.parametrize("engine", ["auto", "onnxruntime", "pytorch"])
def test_a_mark_is_unknown_and_boxed_even_at_the_end_of_a_wide_part(parts, engine):
    marks = [(1, 7), (145, 52), (81, 26)]
    with Detector.load(parts, where=True, engine=engine, device="cpu") as detector:
        marked, good = detector.predict([part(50, mark) for mark in marks]), detector.predict(map(part, range(50, 60)))
    for (x, y), result in zip(marks, marked, strict=True):
        left, top, right, bottom = result.box
        assert (result.verdict, left < (x + 7) / WIDTH < right, top < (y + 3) / HEIGHT < bottom) == ("unknown", 1, 1)
        assert (right - left) * (bottom - top) < 0.2
    assert sum(result.verdict == "known" for result in good) >= 8
    assert np.median([np.max(result.map) for result in good]) < 1 < min(np.max(result.map) for result in marked)


def test_rows_explain_and_the_report_show_where(parts, cli, tmp_path):
    part(50, (81, 26)).save(path := tmp_path / "marked.png")
    cli("serve-batch", parts, path, "-o", tmp_path / "rows.csv", "--where", "--report", tmp_path / "page.html")
    (row,) = read_csv(tmp_path / "rows.csv")
    assert (float(row["box_left"]) < 0.55 < float(row["box_right"]), len(row["map"].split())) == (True, 100)
    assert (
        "1 were done before"
        in cli("serve-batch", parts, path, "-o", tmp_path / "rows.csv", "--where", "--resume").stderr
    )
    assert '"inspects": true' in (tmp_path / "page.html").read_text()
    found = json.loads(cli("explain", parts, path, "-o", tmp_path / "why.png", "--json").stdout)
    assert (found["result"]["box"][0], min(found["terms"], key=found["terms"].get)) == (float(row["box_left"]), "local")
    assert Image.open(tmp_path / "why.png").width == 696


def test_teach_refits_the_bank(parts, tmp_path):
    fobor.teach(parts, {"good": [part(number, (81, 26)) for number in range(20, 26)]}, output=tmp_path / "taught")
    stamped, marked = Detector.load(tmp_path / "taught").predict([part(50, (81, 26)), part(50, (1, 7))])
    assert stamped.score > marked.score + 1
    assert (stamped.verdict, marked.verdict) == ("known", "unknown")


def test_only_one_class_of_alike_photos_pays_for_it(parts, bundle, model, tmp_path):
    assert (Bundle.open(parts).inspects, Bundle.open(bundle).inspects) == (True, False)
    assert "tokens" not in Bundle.open(bundle).manifest.encoder["outputs"]
    with pytest.raises(FoborError, match="Export it with --inspect"):
        Detector.load(bundle, where=True)
    options = {"precision": "fp32", "target": "cpu"}
    assert not fobor.export_bundle(parts.with_name("model"), tmp_path / "plain", inspect=False, **options).inspects
    several = fobor.export_bundle(model, tmp_path / "several", inspect=True, **options).folder
    assert [result.label for result in Detector.load(several, where=True).predict([photo(2, 50)])] == ["washers"]


def test_it_builds_for_tensorrt(parts, tmp_path):
    from fobor.runtime.engines.base import Graph
    from fobor.runtime.engines.tensorrt import build

    head = Graph.of(Bundle.open(parts), ("score", "unfamiliar")).parts[1]
    shapes = {"pooled": (1, 32), "patches": (1, 100, 32), "tokens": (1, 100, 32), "layout": (1, 2, 32)}
    shapes |= dict.fromkeys(("texture", "middle", "middle_texture"), (1, 32))
    build.build(pytest.importorskip("tensorrt_rtx"), head, tmp_path / "engine", None, "8.9", 8, shapes)
    assert (tmp_path / "engine").stat().st_size > 10_000


def test_the_formula_and_a_bank_that_stays_bounded_and_keeps_rare_patches(monkeypatch):
    random = np.random.default_rng(0)
    patches = NUMPY.unit(np.ones(16) + 0.1 * random.normal(size=(20, 200, 16))).astype(np.float32)
    patches[17, 5] = rare = np.eye(16)[0]
    monkeypatch.setattr(local, "MAX_PATCHES", 100)
    spec = HeadSpec("fused", 1, ("local",), constants=dict(local.TERM.constants))
    bank = local.TERM.fit(Examples(patches, np.zeros(20, int), np.ones(20)), spec)["bank"]
    assert (bank.shape, (bank @ rare).max()) == ((100, 16), 1)
    placed = {"local": local.distances(NUMPY, patches[:3], bank, 1)}
    worst = [sorted(min(1 - patch @ kept for kept in bank) for patch in one)[-2:] for one in patches[:3]]
    np.testing.assert_allclose(
        local.TERM.measure(TermInputs(NUMPY, spec, ModelTensors(), {}, placed))[:, 0],
        -np.log(np.mean(worst, 1)),
        atol=1e-3,
    )


def test_the_box_holds_the_peaks_own_region_in_the_whole_photos_shares():
    grid = np.zeros((4, 4))
    grid[0, 0], grid[2, 2], grid[3, 3] = 0.9, 1, 0.8
    assert worst_box(grid, (0.5, 0, 1, 1)) == (0.75, 0.5, 1, 1)
