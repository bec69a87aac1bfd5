"""The steps of `python -m bench.gpu` that differ on a GPU, on the stand-ins."""

import sys
from dataclasses import replace

import pytest

import fobor
from bench.gpu import __main__ as command
from bench.gpu import engines
from bench.gpu.workload import ON_A_GPU, SMALL, write_photos
from fobor.analysis.seeded import SMALL_SIGLIP
from fobor.runtime.engines.tensorrt import build
from tests.helpers import write_classes


def test_it_times_each_gpu_engine(trt, ort, codec, seeded_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "MODULES", build.MODULES)  # a contender narrows it
    work, bundle = replace(ON_A_GPU, batches=1, repeats=1), seeded_bundle("fp32").folder
    known = write_classes(tmp_path / "test" / "known", ["class 0", "class 1"], range(50, 53))
    near = write_photos(tmp_path / "test" / "near", SMALL, 6)
    first, second = engines.contenders("cuda")
    assert (first.name, second.name) == ("tensorrt", "onnxruntime")
    figures = engines.time_graph(first, bundle, tmp_path, work)
    assert figures.auroc == fobor.evaluate(bundle, known, near, device="cpu").average.auroc


def test_the_race_gives_the_median_of_its_rounds_ratios(tmp_path, monkeypatch, capsys):
    rates = iter([1.0, 90.0, 10.0, 40.0, 20.0, 15.0, 5.0])  # fobor's first run, and then fobor and timm in turn
    monkeypatch.setattr(command, "time_command", lambda *_: engines.CommandFigures(1.0, 1.0, next(rates)))
    command.race(tmp_path, SMALL_SIGLIP, replace(ON_A_GPU, photos={SMALL: 1}), tmp_path)
    assert capsys.readouterr().out.endswith("median | 1.00 | 1.00 | 3.00 |\n")


def test_a_commands_rate_leaves_out_its_start_up(tmp_path):
    code = (
        "import sys, time\n"
        "time.sleep(1)\n"
        "with open(sys.argv[1], 'w') as file:\n"
        "    for _ in range(11): time.sleep(0.05); print('a row', file=file, flush=True)"
    )
    rows = tmp_path / "rows.csv"
    figures = engines.time_command([sys.executable, "-c", code, rows], rows, 10, tmp_path)
    assert 1 < figures.first < figures.whole
    assert figures.rate > 1.5 * 10 / figures.whole
    with pytest.raises(fobor.FoborError, match="wrote 0 of 10 rows"):
        engines.time_command([sys.executable, "-c", ""], rows, 10, tmp_path)
