"""ONNX Runtime: the portable CPU engine, and its CUDA provider."""

import os
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from fobor.errors import FoborError, check
from fobor.runtime.bundle import INPUT
from fobor.runtime.engines.base import Engine, EngineOptions, Graph, OutOfMemoryError, Outputs
from fobor.runtime.machine import Gpu

CUDA = "CUDAExecutionProvider"
MEMORY_MESSAGES = ("failed to allocate", "out of memory", "alloc_failed", "is smaller than requested")


def import_onnxruntime() -> ModuleType:
    """With its telemetry off. The variable stops the uploader from being made; the call covers Windows' own."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


class OnnxRuntimeEngine(Engine):
    name = "onnxruntime"
    devices = ("cpu", "cuda")

    @classmethod
    def why_unavailable(cls, device: str) -> str | None:
        if not find_spec("onnxruntime"):
            return f'it is not installed. Run: pip install ".[{"cpu" if device == "cpu" else "gpu"}]"'
        if device == "cuda" and CUDA not in import_onnxruntime().get_available_providers():
            return 'this build has no CUDA provider. Run: pip uninstall onnxruntime, then pip install ".[gpu]"'
        return None

    def __init__(self, graph: Graph, gpu: Gpu | None, options: EngineOptions) -> None:
        super().__init__(graph, gpu, options)
        self.ort = import_onnxruntime()
        self.version = self.ort.__version__
        self.lanes = 2 if gpu else self.threads if options.throughput else 1
        session_options = self.ort.SessionOptions()
        session_options.log_severity_level = 4  # errors come back as exceptions
        # With a lane a core, each caller's own thread does all its work, and no core waits for another.
        session_options.intra_op_num_threads = 1 if gpu else self.threads // self.lanes
        providers: list[Any] = ["CPUExecutionProvider"]
        if gpu:
            if hasattr(self.ort, "preload_dlls"):  # finds CUDA and cuDNN where pip put them
                self.ort.preload_dlls()
            providers.insert(0, (CUDA, {"device_id": gpu.index, "cudnn_conv_algo_search": "HEURISTIC"}))
        try:
            self.session = self.ort.InferenceSession(str(graph.path), session_options, providers, enable_fallback=False)
        except Exception as error:  # its errors share no base class
            raise FoborError(f"ONNX Runtime can't load the graph on {self.device}: {error}") from None
        check(
            not gpu or self.session.get_providers()[0] == CUDA,
            "ONNX Runtime could not start its CUDA provider. Install the CUDA and cuDNN that this onnxruntime-gpu "
            'needs: pip install "onnxruntime-gpu[cuda,cudnn]"',
        )
        self._local = threading.local()

    def execute(self, photos: Sequence[np.ndarray]) -> Outputs:
        if not hasattr(self._local, "binding"):
            self._local.binding = self.session.io_binding()
        binding = self._local.binding
        pixels = np.stack(photos)
        try:
            binding.bind_cpu_input(INPUT, pixels)  # uploads now, while the other lane computes
            binding.clear_binding_outputs()
            for name in self.graph.outputs:
                binding.bind_output(name)
            self.session.run_with_iobinding(binding)
            return dict(zip(self.graph.outputs, binding.copy_outputs_to_cpu(), strict=True))
        except Exception as error:
            if any(message in str(error).lower() for message in MEMORY_MESSAGES):
                raise OutOfMemoryError(str(error)) from None
            raise FoborError(f"ONNX Runtime failed on {self.device}: {error}") from None
