"""Running the `network` modules themselves: plainly on a CPU, and on a GPU compiled and as CUDA graphs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from fobor.bundle.bundle import ENCODER_WEIGHTS, HEAD_WEIGHTS
from fobor.errors import FoborError
from fobor.network.composed import load_network
from fobor.runtime.borrowing import Lender
from fobor.runtime.engines.base import GPU_WORKERS, Graph, Outputs
from fobor.runtime.self_test import disagreement
from fobor.system.machine import OutOfMemoryError
from fobor.system.progress import log

if TYPE_CHECKING:
    from fobor.runtime.gpu.cuda import DeviceBatch

# Compiling takes about this long, so it waits until the GPU has been as busy. A short run never pays for it.
COMPILE_AFTER_SECONDS = 20.0
# Capture is a process-wide state, and so is torch.compile's.
_CAPTURING = threading.Lock()

Network = Callable[[Tensor], dict[str, Tensor]]


def _load(graph: Graph) -> torch.nn.Module:
    folder = graph.path.parent
    try:
        head_weights = load_file(folder / HEAD_WEIGHTS) if graph.head else {}
        return load_network(graph.encoder, load_file(folder / ENCODER_WEIGHTS), graph.head, head_weights, graph.outputs)
    except FoborError:
        raise
    except Exception as error:  # a manifest that misfits its weights can fail anywhere in a constructor
        raise FoborError(f"PyTorch can't build the network: {' '.join(str(error).split())[:300]}") from None


@contextmanager
def without_tf32() -> Iterator[None]:
    """torch rounds float32 convolutions to TF32 by default, and matrix products too if the program has asked for it.

    The settings are the whole process's, so they are put back. A captured graph keeps the kernels chosen in here.
    """
    matmul = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    # Reading `allow_tf32` is an error once `fp32_precision` has been set, while writing it sets both.
    before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


class CpuRunner:
    def __init__(self, graph: Graph) -> None:
        self.network = _load(graph)

    def compile_soon(self) -> None:
        """The other engines are the fast ones on a CPU."""

    @torch.no_grad()
    def run(self, photos: Any, full: int) -> Outputs:
        pixels = torch.from_numpy(np.stack(photos))
        return {name: value.numpy() for name, value in self.network(pixels).items()}


@dataclass(frozen=True)
class _CapturedGraph:
    """A CUDA graph for one batch size, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    pixels: Tensor
    outputs: dict[str, Tensor]


class CudaRunner:
    """Batches are padded to a power of two, each size a CUDA graph. All replay on one stream and share memory."""

    def __init__(self, graph: Graph, index: int) -> None:
        self.graph, self.device = graph, torch.device("cuda", index)
        try:
            self.network = _load(graph).to(self.device)
        except torch.OutOfMemoryError:
            raise FoborError(f"cuda:{index} has too little free memory for the weights. Free some.") from None
        self.compiled_for: int | None = None
        self._stream = torch.cuda.Stream(self.device)
        self._captures: dict[int, _CapturedGraph] = {}
        self._busy_seconds = 0.0
        self._launching = threading.Lock()
        self._copy_streams = Lender(torch.cuda.Stream(self.device) for _ in range(GPU_WORKERS))

    def compile_soon(self) -> None:
        """At the next full batch."""
        self._busy_seconds = float("inf")

    @torch.no_grad()
    def run(self, photos: list[np.ndarray] | DeviceBatch, full: int) -> Outputs:
        try:
            with self._copy_streams.borrow() as copying, torch.cuda.stream(copying):
                pixels = self._on_device(photos)
                with self._launching:
                    self._stream.wait_stream(copying)
                    with torch.cuda.stream(self._stream):
                        outputs = self._launch(pixels, full)
                    copying.wait_stream(self._stream)
                started = time.perf_counter()
                copying.synchronize()
                self._busy_seconds += (time.perf_counter() - started) / GPU_WORKERS
                return {name: value.cpu().numpy() for name, value in outputs.items()}
        except torch.OutOfMemoryError as error:
            with self._launching:
                self._stream.synchronize()
                self._captures.clear()
            raise OutOfMemoryError(str(error)) from None

    def _on_device(self, photos: list[np.ndarray] | DeviceBatch) -> Tensor:
        if not isinstance(photos, list):
            return torch.as_tensor(photos, device=self.device)
        pinned = torch.empty((len(photos), *photos[0].shape), dtype=torch.uint8, pin_memory=True)
        np.stack(photos, out=pinned.numpy())
        return pinned.to(self.device, non_blocking=True)

    def _launch(self, pixels: Tensor, full: int) -> dict[str, Tensor]:
        rows = len(pixels)
        size = max(rows, min(full, 1 << (rows - 1).bit_length()))
        if rows == full != self.compiled_for and self._busy_seconds > COMPILE_AFTER_SECONDS and self.graph.head:
            self.compiled_for = full
            self._compile(pixels)
        if size not in self._captures:
            self._captures[size] = self._capture(self.network, pixels.new_zeros((size, *pixels.shape[1:])))
        captured = self._captures[size]
        captured.pixels[:rows].copy_(pixels)
        captured.graph.replay()
        return {name: value[:rows].clone() for name, value in captured.outputs.items()}

    def _capture(self, network: Network, pixels: Tensor) -> _CapturedGraph:
        with _CAPTURING, without_tf32():
            network(pixels)  # kernels are chosen, and compiled, outside the capture
            graph = torch.cuda.CUDAGraph()
            pool = next((captured.graph.pool() for captured in self._captures.values()), None)
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                outputs = network(pixels)
        return _CapturedGraph(graph, pixels, outputs)

    def _compile(self, pixels: Tensor) -> None:
        """The compiled network takes over the full batches, once it has agreed with the plain one on this batch."""
        log.info("Compiling for %s.", self.device)
        with _CAPTURING, without_tf32():
            expected = {name: value.cpu().numpy() for name, value in self.network(pixels).items()}
        try:
            captured = self._capture(torch.compile(self.network, dynamic=False, fullgraph=True), pixels.clone())
        except torch._dynamo.exc.TorchDynamoException as error:
            log.warning("Going on uncompiled: %s", str(error).splitlines()[0])
            return
        captured.graph.replay()
        got = {name: value.cpu().numpy() for name, value in captured.outputs.items()}
        if fault := disagreement(got, expected, self.graph.tolerance):
            log.warning("Going on uncompiled, because when compiled %s.", fault)
        else:
            self._captures[len(pixels)] = captured
