"""What every engine promises. Cases that this machine can't run are skipped."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fobor
from bench.photos import class_photo
from fobor.bundle.bundle import EXPLAINED, SERVED
from fobor.network.precision import to_half
from fobor.network.transformer import Block
from fobor.runtime.engines import ENGINES, open_engines, why_unavailable
from fobor.runtime.engines.base import EngineOptions, Graph
from fobor.runtime.engines.torch_runner import CpuRunner, with_half_norms
from fobor.system.machine import OutOfMemoryError

# A share of the spread of known scores. In int8 a rounding difference can move a value by a whole step.
TOLERANCES = {"fp32": 0.01, "fp16": 0.1, "int8": 0.3}


@pytest.fixture(params=[(name, kind) for name, row in ENGINES.items() for kind in row.devices], ids="-".join)
def choice(request):
    name, kind = request.param
    if reason := why_unavailable(ENGINES[name], kind):
        pytest.skip(reason)
    return {"engine": name, "device": kind}


def pixels_for(bundle, count):
    return [bundle.manifest.preprocessing.load(class_photo(number % 5, 50 + number, 64, 48)) for number in range(count)]


def assert_agree(bundle, got, expected, share=None):
    tolerance = (share or TOLERANCES[bundle.manifest.precision]) * np.std(bundle.manifest.calibration.scores)
    np.testing.assert_allclose(got["score"], expected["score"], atol=tolerance, rtol=0)
    np.testing.assert_allclose(got["probabilities"].sum(1), 1, atol=1e-4)


@pytest.mark.parametrize(
    ("precision", "extra"),
    [("fp32", ""), ("fp32", "tta"), ("fp32", "fast"), ("fp16", "tta"), ("fp16", "fast"), ("int8", "")],
)
def test_it_equals_pytorch_at_any_batch_size(seeded_bundle, choice, precision, extra):
    bundle = seeded_bundle(precision, extra == "tta", fast=extra == "fast")
    graph, photos = Graph.of(bundle), pixels_for(bundle, 32)
    expected = CpuRunner(graph).run(photos, 32)
    engine = open_engines(graph, options=EngineOptions(32), **choice)[0]
    assert (engine.name, engine.device[:3]) == (choice["engine"], choice["device"][:3])
    # In fp16 a rounding difference can change which patches are merged, which moves a score as int8's steps do.
    share = TOLERANCES["int8"] if (precision, extra) == ("fp16", "fast") else None
    for size in (1, 3, 32, 1):
        assert_agree(bundle, got := engine.run(photos[-size:]), {"score": expected["score"][-size:]}, share)
        if size == 32:
            usual = np.median(np.abs(got["score"] - expected["score"]))
            assert usual < TOLERANCES[precision] * np.std(bundle.manifest.calibration.scores) / 3


def test_workers_do_not_mix_their_batches(seeded_bundle, choice):
    bundle = seeded_bundle("fp32")
    graph, photos = Graph.of(bundle), pixels_for(bundle, 24)
    expected = CpuRunner(graph).run(photos, 24)["score"]
    engine = open_engines(graph, options=EngineOptions(8, throughput=True), **choice)[0]
    spans = [slice(start % 16, start % 16 + 1 + start % 8) for start in range(60)]
    with ThreadPoolExecutor(engine.workers) as threads:
        for span, got in zip(spans, threads.map(lambda span: engine.run(photos[span]), spans), strict=True):
            assert_agree(bundle, got, {"score": expected[span]})


def test_it_passes_the_self_test_and_names_photos(seeded_bundle, choice):
    with fobor.Detector.load(seeded_bundle("fp16", True).folder, **choice) as detector:
        results = detector.predict([class_photo(label, 99, 42, 32) for label in (2, 0, 1)])
    assert [result.label for result in results] == ["class 2", "class 0", "class 1"]


@pytest.mark.gpu
def test_it_takes_photos_from_the_gpu_decoder(seeded_bundle, choice, tmp_path):
    pytest.importorskip("nvidia.nvimgcodec")
    bundle, paths = seeded_bundle("fp16", True), [tmp_path / f"{n}.{'jpg' if n % 7 else 'png'}" for n in range(150)]
    for number, path in enumerate(paths):
        class_photo(number % 3, number, 42, 32).save(path, quality=95)
    scores = []
    for throughput in (False, True):
        with fobor.Detector.load(bundle.folder, throughput=throughput, workers=2, **choice) as detector:
            scores.append([result.score for result in detector.predict(paths)])
            assert bool(detector.loader.decoder) == (throughput and choice["device"] == "cuda")
    np.testing.assert_allclose(*scores, atol=bundle.manifest.probe_tolerance)


def test_the_terms_add_up_to_the_score(seeded_bundle, choice):
    bundle = seeded_bundle("fp32")
    got = open_engines(Graph.of(bundle, SERVED + EXPLAINED), options=EngineOptions(), **choice)[0].run(
        pixels_for(bundle, 2)
    )
    np.testing.assert_allclose(got["terms"].sum(1), got["score"], atol=1e-4)
    assert got["patch_map"].shape == (2, 16)


def test_running_out_of_memory_lowers_the_batch_size_and_loses_nothing(seeded_bundle, choice, monkeypatch):
    bundle = seeded_bundle("fp32")
    engine, photos = open_engines(Graph.of(bundle), options=EngineOptions(16), **choice)[0], pixels_for(bundle, 21)
    expected, execute = engine.run(photos), engine.execute

    def starved(batch):
        if len(batch) > 5:
            raise OutOfMemoryError
        return execute(batch)

    monkeypatch.setattr(engine, "execute", starved)
    assert_agree(bundle, engine.run(photos), expected)
    assert engine.batch_size == 4


@pytest.mark.gpu
def test_pytorch_survives_a_real_shortage_of_memory(seeded_bundle):
    bundle = seeded_bundle("fp32", True)
    engine, photos = open_engines(Graph.of(bundle), "cuda:0", "pytorch", EngineOptions(4096))[0], pixels_for(bundle, 8)
    expected = engine.run(photos)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 200 * 2**20) / total)
    try:
        got = engine.run(photos * 512)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert engine.batch_size < 4096
    assert_agree(bundle, got, {"score": np.tile(expected["score"], 512)})


@pytest.mark.parametrize(("precision", "extra"), [("fp16", "tta"), ("fp16", "fast"), ("int8", "")])
def test_the_network_uses_no_host_tensor_since_a_cuda_graph_could_not_record_that(seeded_bundle, precision, extra):
    """The meta device stands in for a GPU. Its tensors have no values, so reading one is an error."""

    class OnTheDevice(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
            assert all(each.is_meta for each in tree_leaves(arguments) if torch.is_tensor(each)), function
            return function(*arguments, **keywords or {})

    graph = Graph.of(seeded_bundle(precision, extra == "tta", fast=extra == "fast"), SERVED + EXPLAINED)
    network = CpuRunner(graph).network.to("meta")
    with OnTheDevice():
        assert network(torch.zeros(2, graph.side, graph.side, 3, dtype=torch.uint8, device="meta"))["score"].is_meta


def test_norms_in_half_precision_survive_values_whose_squares_would_overflow():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block = Block(64, 2, 128, quick_gelu=False).requires_grad_(False)
    torch.nn.init.normal_(block.norm1.weight)
    to_half(block)
    x = (3000 * torch.randn(2, 5, 64)).to(device, torch.half)
    expected = block.to(device).norm1(x)
    assert with_half_norms(block).norm1.weight.dtype == torch.half
    torch.testing.assert_close(block.to(device).norm1(x), expected, atol=1e-3, rtol=2e-3)  # two roundings to fp16
