"""The steps of `python -m bench.gpu` that differ on a GPU, on the stand-ins."""

from dataclasses import replace

import fobor
from bench.gpu import engines
from bench.gpu.workload import ON_A_GPU, SMALL, write_photos
from fobor.runtime.engines.tensorrt import build
from tests.helpers import write_classes


def test_it_times_each_gpu_engine_with_both_decoders(trt, ort, codec, seeded_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "MODULES", build.MODULES)  # a contender narrows it
    work, bundle = replace(ON_A_GPU, batches=1, repeats=1), seeded_bundle("fp32").folder
    known = write_classes(tmp_path / "test" / "known", ["class 0", "class 1"], range(50, 53))
    near = write_photos(tmp_path / "test" / "near", SMALL, 6)
    first, second = engines.contenders("cuda")
    assert (first.name, second.name) == ("tensorrt", "onnxruntime")
    figures = engines.time_graph(first, bundle, tmp_path, work)
    assert figures.auroc == fobor.evaluate(bundle, known, near, device="cpu").average.auroc
    rates = engines.time_files(second, bundle, {SMALL: near}, work)
    assert list(rates) == [f"fobor onnxruntime, decoding on the {decoder}" for decoder in ("GPU", "CPU")]
    assert codec.count >= 6
