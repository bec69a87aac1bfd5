"""`fobor check`."""

import json
import os
import re

import numpy as np
import onnx
import pytest

import fobor
from fobor.analysis import checking, seeded
from fobor.analysis.isolation import in_new_process
from fobor.analysis.reference import run_in_float32, widened
from fobor.runtime.engines import usable_engines
from fobor.runtime.engines.base import Graph
from fobor.runtime.engines.onnxruntime import OnnxRuntimeEngine
from fobor.runtime.engines.torch_runner import CpuRunner
from fobor.runtime.self_test import SelfTest
from tests.helpers import photo
from tests.runtime.engines.samples import CPU_INT8, noise


def test_every_usable_engine_passes(cli):
    ran = cli("info", "--check", CPU_INT8, "--json")
    checks = json.loads(ran.stdout)["checks"]
    assert ran.exit_code == 0, checks
    assert [check["engine"] for check in checks] == [name for name, _ in usable_engines()]
    for check in checks:
        assert check["outcome"] == ("skipped" if check["engine"] == "tensorrt" else "passed")
        assert check["outcome"] == "skipped" or (check["photos"] == 16 and check["error"] < check["allowed"])


def test_an_engine_that_is_wrong_beyond_its_self_test_fails_the_command(cli, tmp_path, monkeypatch):
    def execute(engine, photos, real=OnnxRuntimeEngine.execute):
        outputs = real(engine, photos)
        return outputs | {"score": outputs["score"] + 1000}

    monkeypatch.setattr(SelfTest, "verify", lambda *_: None)
    monkeypatch.setattr(OnnxRuntimeEngine, "execute", execute)
    monkeypatch.setattr(checking, "in_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(checking, "usable_engines", lambda: [("tensorrt", "cuda"), ("onnxruntime", "cpu")])
    for label in (7, 8):
        photo(label).save(tmp_path / f"{label}.png")
    (tmp_path / "broken.png").write_text("no photo")
    ran = cli("check", CPU_INT8, tmp_path)
    assert ran.exit_code == 1
    assert "tensorrt on cuda: skipped: this bundle's int8 is unsigned" in ran.stdout
    assert "onnxruntime on cpu: failed: its score output is off by 1e+03" in ran.stdout
    assert "Of 2 photos, 2 change verdict and 0 change label" in ran.stdout


def test_the_reference_of_an_fp16_bundle_is_float32_throughout(seeded_bundle):
    graph = Graph.of(seeded_bundle("fp16", True))
    model = onnx.shape_inference.infer_shapes(widened(onnx.load(graph.path, load_external_data=False)))
    types = [value.type.tensor_type.elem_type for value in model.graph.value_info]
    assert onnx.TensorProto.FLOAT in types
    assert onnx.TensorProto.FLOAT16 not in types
    photos = noise(graph, 3)
    spread = np.std(seeded_bundle("fp16", True).manifest.calibration.scores)
    expected = CpuRunner(graph).run(photos, 3)["score"]
    np.testing.assert_allclose(run_in_float32(graph, photos)["score"], expected, rtol=0.01, atol=0.1 * spread)


@pytest.mark.parametrize(("job", "cause"), [((os._exit, 9), "crashed"), ((int, "x"), "ValueError")])
def test_a_crash_or_an_error_in_the_new_process_is_a_cause(job, cause):
    with pytest.raises(fobor.FoborError, match=cause):
        in_new_process(*job)


def test_with_no_bundle_it_checks_generated_ones(cli, monkeypatch):
    monkeypatch.setattr(checking, "in_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(checking, "usable_engines", lambda: [("onnxruntime", "cpu")])
    monkeypatch.setattr(checking, "gpus", tuple)
    monkeypatch.setattr(seeded, "SMALL_SIGLIP", seeded.SMALL_SIGLIP | {"grid": 4, "patch": 8, "depth": 3})
    ran = cli("check")
    assert ran.exit_code == 0, ran.output
    assert re.search(r"^libraries: .*onnxruntime\S* \d", ran.stdout, re.MULTILINE)
    assert re.findall(r"onnxruntime on cpu, small ViT, (.*): passed", ran.stdout) == ["default", "TTA and GL-MCM"]
    assert len(re.findall(r"It scores [1-9][\d,]* files a second", ran.stdout)) == 2


def test_photos_need_a_check(cli, tmp_path):
    assert "only for --check" in cli("info", CPU_INT8, tmp_path).stderr
