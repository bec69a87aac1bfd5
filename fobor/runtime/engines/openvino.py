"""OpenVINO: the faster CPU engine on x86 with VNNI."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from fobor.bundle.bundle import SPELLED_NORM, SPELLED_SOFTMAX
from fobor.errors import FoborError
from fobor.runtime.borrowing import Lender
from fobor.runtime.engines.base import Engine, EngineOptions, Graph, Outputs
from fobor.runtime.pixels import Pixels, on_host
from fobor.system.machine import Gpu, has_vnni

CONVERTER = "openvino.tools.ovc"


def import_openvino() -> ModuleType:
    """Without its model converter, which is the only part with telemetry, and sends an event when imported."""
    if "openvino" not in sys.modules:
        sys.modules[CONVERTER] = None  # type: ignore[assignment]
        try:
            __import__("openvino")
        finally:
            del sys.modules[CONVERTER]
    return sys.modules["openvino"]


def restore_operators(model: Any) -> None:
    """Put back the norms and softmaxes that export spells out for ONNX Runtime's sake, so that OpenVINO fuses them."""
    operators, nodes = import_openvino().opset13, model.get_ordered_ops()
    values = {name: value for node in nodes for value in node.outputs() for name in value.get_names()}
    for node in reversed(nodes):
        if node.get_type_name() == "If":  # the large encoder, where a scout comes before it
            restore_operators(node.get_then_body())
        kind, *words = node.get_friendly_name().split(" ")
        if kind == SPELLED_NORM:
            usual = operators.mvn(values[words[1]], np.array([-1]), True, float(words[0]), "inside_sqrt")
        elif kind == SPELLED_SOFTMAX:
            usual = operators.softmax(values[words[0]], -1)
        else:
            continue
        node.output(0).replace(usual.output(0))


class OpenVinoEngine(Engine):
    name = "openvino"
    devices = ("cpu",)

    @classmethod
    def why_unavailable(cls, device: str) -> str | None:
        return None if find_spec("openvino") else 'it is not installed. On x86, run: pip install ".[cpu]"'

    @classmethod
    def suits(cls, graph: Graph) -> bool:
        """Without VNNI its int8 is no faster than float, and ONNX Runtime's is."""
        return has_vnni()

    def __init__(self, graph: Graph, gpu: Gpu | None, options: EngineOptions) -> None:
        super().__init__(graph, gpu, options)
        self.ov = import_openvino()
        self.version = self.ov.__version__
        # The first tensor starts OpenVINO's numpy binding, which deadlocks if two workers reach it at once.
        self.ov.Tensor(np.zeros(1, np.uint8), shared_memory=True)
        config = {
            # Left to itself it would run the head in bf16, which scores near 1 / C do not survive.
            "INFERENCE_PRECISION_HINT": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "PERFORMANCE_HINT": "THROUGHPUT" if options.throughput else "LATENCY",
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_CPU_PINNING": False,  # the decode workers, and other programs, share the cores
        }
        try:
            compiled = self._compile(config)
        except RuntimeError as error:
            raise FoborError(f"OpenVINO can't load the graph: {' '.join(str(error).split())}") from None
        self.workers = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._requests = Lender(compiled.create_infer_request() for _ in range(self.workers))

    def _compile(self, config: dict[str, Any]) -> Any:
        core = self.ov.Core()
        model = core.read_model(self.graph.path)
        restore_operators(model)
        served = self.ov.Model([model.output(name) for name in self.graph.outputs], model.get_parameters())
        return core.compile_model(served, "CPU", config)

    def execute(self, photos: Sequence[Pixels]) -> Outputs:
        with self._requests.borrow() as request:
            request.start_async([np.stack(on_host(photos))], share_inputs=True)
            request.wait()
            return {name: request.get_tensor(name).data.copy() for name in self.graph.outputs}
