"""Running the `network` modules themselves: plainly on a CPU, and on a GPU as CUDA graphs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from fobor.bundle.bundle import ENCODER_WEIGHTS, HEAD_WEIGHTS
from fobor.errors import FoborError
from fobor.network.composed import Network
from fobor.network.transformer import Block
from fobor.runtime.borrowing import Lender
from fobor.runtime.engines.base import GPU_WORKERS, Graph, Outputs
from fobor.system.machine import OutOfMemoryError

if TYPE_CHECKING:
    from fobor.runtime.gpu.cuda import DeviceBatch

# A CUDA graph is a recording of a batch's kernels, which one call replays. One is recorded at a time in a process.
_CAPTURING = threading.Lock()


def _load(graph: Graph) -> torch.nn.Module:
    folder = graph.path.parent
    try:
        head_weights = load_file(folder / HEAD_WEIGHTS) if graph.head else {}
        return Network(graph.encoder, load_file(folder / ENCODER_WEIGHTS), graph.head, head_weights, graph.outputs)
    except FoborError:
        raise
    except Exception as error:  # a manifest that misfits its weights can fail anywhere in a constructor
        raise FoborError(f"PyTorch can't build the network: {' '.join(str(error).split())[:300]}") from None


def with_half_norms(network: torch.nn.Module) -> torch.nn.Module:
    """An fp16 encoder converts to float32 and back around each layer norm, so that its sums can't overflow.

    torch's own kernel makes those sums in float32 anyway, so the transformer's blocks are spared the conversions.
    """
    for block in list(network.modules()):
        if isinstance(block, Block):
            for name, old in (("norm1", block.norm1), ("norm2", block.norm2)):
                setattr(block, name, new := torch.nn.LayerNorm(list(old.normalized_shape), old.eps, dtype=torch.half))
                new.load_state_dict(old.state_dict())
    return network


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
        self.device, network = torch.device("cuda", index), _load(graph)
        try:
            self.network = (with_half_norms(network) if graph.encoder.get("half") else network).to(self.device)
        except torch.OutOfMemoryError:
            raise FoborError(f"cuda:{index} has too little free memory for the weights. Free some.") from None
        self._stream = torch.cuda.Stream(self.device)
        self._captures: dict[int, _CapturedGraph] = {}
        self._launching = threading.Lock()
        self._copy_streams = Lender(torch.cuda.Stream(self.device) for _ in range(GPU_WORKERS))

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
                copying.synchronize()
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
        if size not in self._captures:
            self._captures[size] = self._capture(pixels.new_zeros((size, *pixels.shape[1:])))
        captured = self._captures[size]
        captured.pixels[:rows].copy_(pixels)
        captured.graph.replay()
        return {name: value[:rows].clone() for name, value in captured.outputs.items()}

    def _capture(self, pixels: Tensor) -> _CapturedGraph:
        with _CAPTURING, without_tf32():
            self.network(pixels)  # kernels are chosen outside the capture
            graph = torch.cuda.CUDAGraph()
            pool = next((captured.graph.pool() for captured in self._captures.values()), None)
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                outputs = self.network(pixels)
        return _CapturedGraph(graph, pixels, outputs)
