"""ONNX Runtime: the portable CPU engine, and its CUDA provider."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fobor.bundle.bundle import INPUT
from fobor.bundle.precisions import PRECISIONS
from fobor.errors import FoborError, check
from fobor.runtime.engines.base import Engine, EngineOptions, Graph, Outputs
from fobor.runtime.pixels import Pixels, device_of, on_host
from fobor.system.machine import Gpu, OutOfMemoryError, gpu_advice, why_cuda_fails

CUDA = "CUDAExecutionProvider"
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
MEMORY_MESSAGES = ("failed to allocate", "out of memory", "alloc_failed", "is smaller than requested")


def import_onnxruntime() -> ModuleType:
    """With its telemetry off. The variable stops the uploader from being made; the call covers Windows' own."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def with_half_products(path: Path) -> bytes:
    """An int8 graph with its rounded values multiplied in fp16, which holds them almost exactly.

    The CUDA provider has no kernels for int8 layers of this form, and would multiply in float32, many times slower.
    """
    import onnx

    from fobor.bundle.graphs import set_nodes

    def cast(source: str, target: str, to: int) -> onnx.NodeProto:
        return onnx.helper.make_node("Cast", [source], [target], to=to)

    def convert(graph: onnx.GraphProto) -> None:
        rounded, nodes = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}, []
        for node in graph.node:
            for branch in node.attribute if node.op_type == "If" else ():
                convert(branch.g)
            if node.op_type in ("MatMul", "Gemm") and rounded.issuperset(node.input[:2]):
                result, sources = node.output[0], list(node.input)
                node.input[:], node.output[0] = [f"{result}.{name}.half" for name in sources], f"{result}.half"
                nodes += [cast(*names, onnx.TensorProto.FLOAT16) for names in zip(sources, node.input, strict=True)]
                nodes += [node, cast(node.output[0], result, onnx.TensorProto.FLOAT)]
            else:
                nodes.append(node)
        set_nodes(graph, nodes)

    model = onnx.load(path, load_external_data=False)
    convert(model.graph)
    return model.SerializeToString()


class OnnxRuntimeEngine(Engine):
    name = "onnxruntime"
    devices = ("cpu", "cuda")

    @classmethod
    def why_unavailable(cls, device: str) -> str | None:
        if device == "cpu":
            return None if find_spec("onnxruntime") else 'it is not installed. Run: pip install ".[cpu]"'
        if not find_spec("onnxruntime") or CUDA not in (ort := import_onnxruntime()).get_available_providers():
            return f"its CUDA provider is not installed. {gpu_advice()}"
        reason = ort.cuda_version and why_cuda_fails(int(ort.cuda_version.split(".")[0]))
        return f"{reason}. {gpu_advice()}" if reason else None

    def __init__(self, graph: Graph, gpu: Gpu | None, options: EngineOptions) -> None:
        super().__init__(graph, gpu, options)
        self.ort = import_onnxruntime()
        self.version = self.ort.__version__
        if options.throughput and not gpu:
            self.workers = self.threads
        session_options = self.ort.SessionOptions()
        session_options.log_severity_level = 4  # errors come back as exceptions
        # With a worker a core, each caller's own thread does all its work, and no core waits for another.
        session_options.intra_op_num_threads = 1 if gpu else self.threads // self.workers
        model: str | bytes = str(graph.path)
        if self._converts_int8:
            model = with_half_products(graph.path)
            session_options.add_session_config_entry(WEIGHTS_FOLDER, str(graph.path.parent))
            session_options.add_session_config_entry("session.disable_quant_qdq", "1")  # converts the weights once
        providers: list[Any] = ["CPUExecutionProvider"]
        if gpu:
            with redirect_stdout(sys.stderr):  # it prints its complaints, and rows may be going to standard output
                self.ort.preload_dlls()  # finds CUDA and cuDNN where pip put them
            # TF32 is on by default, and its 10 bits are too few for the head.
            settings = {"device_id": gpu.index, "cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0}
            providers.insert(0, (CUDA, settings))
        try:
            self.session = self.ort.InferenceSession(model, session_options, providers, enable_fallback=False)
        except Exception as error:  # its errors share no base class
            raise FoborError(f"ONNX Runtime can't load the graph on {self.device}: {error}") from None
        check(
            not gpu or self.session.get_providers()[0] == CUDA,
            "ONNX Runtime could not start its CUDA provider. Install the CUDA and cuDNN that this onnxruntime-gpu "
            'needs: pip install "onnxruntime-gpu[cuda,cudnn]"',
        )

    @property
    def _converts_int8(self) -> bool:
        return bool(self.gpu) and PRECISIONS[self.graph.precision].quantised

    @property
    def precision(self) -> str:
        return "fp16 products of int8 values" if self._converts_int8 else super().precision

    def execute(self, photos: Sequence[Pixels]) -> Outputs:
        try:
            if self.gpu and device_of(photos) is not None:
                values = self._run_on_device(self.gpu, photos)
            else:
                values = self.session.run(list(self.graph.outputs), {INPUT: np.stack(on_host(photos))})
        except FoborError:
            raise
        except Exception as error:
            if any(message in str(error).lower() for message in MEMORY_MESSAGES):
                raise OutOfMemoryError(str(error)) from None
            raise FoborError(f"ONNX Runtime failed on {self.device}: {error}") from None
        return dict(zip(self.graph.outputs, values, strict=True))

    def _run_on_device(self, gpu: Gpu, photos: Sequence[Pixels]) -> list[np.ndarray]:
        batch, binding = self.gatherer.collect(photos), self.session.io_binding()
        binding.bind_input(INPUT, "cuda", gpu.index, np.uint8, batch.shape, batch.memory.address)
        for name in self.graph.outputs:
            binding.bind_output(name)
        self.session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()
