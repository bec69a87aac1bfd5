import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fobor.export import graph as graphs
from fobor.network.precision import Int8Linear
from fobor.runtime.engines import ENGINES, open_engines, why_unavailable
from fobor.runtime.engines.base import EngineOptions, Graph


class OneLayer(torch.nn.Module):
    def __init__(self, code):
        super().__init__()
        self.layer = Int8Linear(192, 32, torch.uint8, rescales=False)
        codes = torch.tensor([code, -code], dtype=torch.int8).repeat(192, 16)
        self.layer.load_state_dict({"codes": codes, "scale": torch.ones(32), "bias": torch.zeros(32)})

    def forward(self, pixels):
        return {"sums": self.layer(pixels.float().flatten(2))}


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_the_largest_weights_on_the_largest_activations_do_not_saturate(seeded_bundle, engine, tmp_path):
    """On x86 without VNNI they would, if a weight took more than 7 bits."""
    if reason := why_unavailable(ENGINES[engine], "cpu"):
        pytest.skip(reason)
    shipped = load_file(seeded_bundle("int8").folder / "encoder.safetensors")
    code = max(int(tensor.abs().max()) for name, tensor in shipped.items() if name.endswith(".codes"))
    module, pixels = OneLayer(code), torch.full((2, 64, 64, 3), 255, dtype=torch.uint8)
    proto = graphs.convert(module, {"pixels": pixels}, ("sums",), module, tmp_path / "layer.safetensors")
    (tmp_path / "graph.onnx").write_bytes(proto.SerializeToString())
    graph = Graph(tmp_path / "graph.onnx", "", ("sums",), 64, 1, "int8", {})
    sums = open_engines(graph, "cpu", engine, EngineOptions())[0].run(list(pixels.numpy()))["sums"]
    np.testing.assert_array_equal(np.abs(sums), 192 * 255 * code)
