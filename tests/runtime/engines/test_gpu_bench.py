"""The steps of `python -m bench.gpu` that differ on a GPU, on the stand-ins."""

import sys
from dataclasses import replace

import pytest

import fobor
from bench.gpu import engines
from bench.gpu.workload import ON_A_GPU, SMALL, write_photos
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
