"""Choosing an engine, and refusing one."""

import os
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import fobor
from fobor.runtime.engines import onnxruntime, open_engines
from fobor.runtime.engines.base import EngineOptions, Graph
from fobor.runtime.engines.onnxruntime import OnnxRuntimeEngine
from fobor.runtime.engines.pool import EnginePool
from fobor.runtime.engines.tensorrt import TensorRtEngine, build
from fobor.system.machine import gpus
from tests.helpers import photo, run_python
from tests.runtime.engines.standins.driver import CARD


@pytest.mark.skipif(bool(gpus()), reason="this machine has a driver")
@pytest.mark.parametrize(
    "asked", [("--device", "cuda"), ("--engine", "tensorrt"), ("--device", "cuda:1", "--engine", "pytorch")]
)
def test_with_no_driver_a_gpu_is_a_one_line_error(seeded_bundle, asked, cli, tmp_path):
    photo(0).save(tmp_path / "a.png")
    ran = cli("serve-batch", seeded_bundle("fp32").folder, tmp_path / "a.png", "-o", tmp_path / "rows.csv", *asked)
    assert ran.exit_code == 1
    assert ran.stderr.count("\n") == 1
    assert "no NVIDIA driver" in ran.stderr
    assert not (tmp_path / "rows.csv").exists()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtime_is_not_let_fall_back_to_the_cpu(seeded_bundle):
    if not OnnxRuntimeEngine.why_unavailable("cuda"):
        pytest.skip("this onnxruntime has a CUDA provider")
    with pytest.raises(fobor.FoborError, match="CUDA provider"):
        OnnxRuntimeEngine(Graph.of(seeded_bundle("fp32")), CARD, EngineOptions())


def test_several_devices_share_one_run_in_order(seeded_bundle, monkeypatch):
    graph = Graph.of(seeded_bundle("fp32"))
    engines = [open_engines(graph, "cpu", "onnxruntime", EngineOptions(2))[0] for _ in range(2)]
    photos = list(np.random.default_rng(0).integers(0, 256, (400, graph.side, graph.side, 3), np.uint8))
    expected, used = engines[0].run(photos)["score"], set()
    both_busy = threading.Barrier(2, timeout=60)

    def execute(run, batch):
        if run not in used:  # each engine's first batch waits for the other's, so they must run at once
            used.add(run)
            both_busy.wait()
        return run(batch)

    for engine in engines:
        monkeypatch.setattr(engine, "execute", partial(execute, engine.execute))
    np.testing.assert_array_equal(np.concatenate([part["score"] for part in EnginePool(engines).map(photos)]), expected)
    assert len(used) == 2


def test_info_says_why_an_engine_is_not_usable(cli):
    lines = cli("info").stdout.splitlines()
    assert "onnxruntime on cpu: usable" in lines
    assert gpus() or any(line.startswith("tensorrt on cuda: not usable: no NVIDIA driver") for line in lines)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_serving_needs_no_torch_and_reports_to_nobody(seeded_bundle, engine, tmp_path, monkeypatch):
    if reason := fobor.runtime.engines.ENGINES[engine].why_unavailable("cpu"):
        pytest.skip(reason)
    photo(0).save(tmp_path / "a.png")
    folder = seeded_bundle("fp32").folder
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("CI", "ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME"):  # the libraries keep quiet under CI by themselves
        monkeypatch.delenv(name, raising=False)
    ran = run_python(
        "import sys, fobor\n"
        "sys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and print(event))\n"
        "print(fobor.Detector.load(sys.argv[1], engine=sys.argv[2], device='cpu').predict(sys.argv[3])[0].label)\n"
        "print([name for name in sys.modules if 'telemetry' in name or name == 'torch'])",
        *(folder, engine, tmp_path / "a.png"),
    )
    assert ran.stdout == "class 0\n[]\n", ran.stderr
    assert not list((tmp_path / "home").iterdir()), "telemetry leaves a device identifier in the home folder"


@pytest.mark.parametrize(
    "confine",
    # loky folds that variable into its count just as it does a container's quota.
    ["os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", "os.environ['LOKY_MAX_CPU_COUNT'] = '1'"],
    ids=["affinity", "quota"],
)
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_a_process_held_to_one_core_starts_one_of_everything(seeded_bundle, confine):
    ran = run_python(
        f"import os, sys, torch, fobor; torch.set_num_threads(8); {confine}\n"
        "for engine in ('onnxruntime', 'pytorch'):\n"
        "    detector = fobor.Detector.load(sys.argv[1], engine=engine, device='cpu', throughput=True)\n"
        "    print(detector.engines[0].threads, detector.engines[0].workers, detector.pool.size)\n"
        "print(torch.get_num_threads())",
        seeded_bundle("fp32").folder,
    )
    assert ran.stdout == "1 1 1\n1 1 1\n1\n", ran.stderr


@pytest.mark.parametrize(
    ("capability", "cuda", "advice", "never"),
    [
        ("8.7", 12, "JetPack 7", "cuda12"),
        ("7.2", 11, "an Orin or later", "cuda12"),
        ("8.7", 13, '".[cpu,trt]"', "[gpu"),
        ("6.1", 13, '".[gpu-cuda12]"', "[trt"),
        ("8.9", 12, '".[gpu-cuda12]"', "[gpu]"),
        ("8.9", 13, '".[gpu]"', "cuda12"),
    ],
)
def test_the_advice_suits_the_card(cards, capability, cuda, advice, never, monkeypatch):
    cards[0] = replace(CARD, capability=capability, cuda=cuda)
    monkeypatch.setattr(onnxruntime, "find_spec", lambda _: None)
    monkeypatch.setattr(build, "installed", list)
    said = [row.why_unavailable("cuda") for row in (OnnxRuntimeEngine, TensorRtEngine)]
    assert advice in said[0]
    assert never not in " ".join(said)
