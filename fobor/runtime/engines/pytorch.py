"""The PyTorch engine's row in the table. The work is in `torch_runner`, so that listing engines needs no torch."""

from collections.abc import Sequence
from importlib.util import find_spec

from fobor.bundle.precisions import PRECISIONS
from fobor.runtime.engines.base import Engine, EngineOptions, Graph, Outputs
from fobor.runtime.pixels import Pixels, device_of, on_host
from fobor.system.machine import Gpu, limit_torch, why_cuda_fails


class PyTorchEngine(Engine):
    name = "pytorch"
    devices = ("cuda", "cpu")

    @classmethod
    def why_unavailable(cls, device: str) -> str | None:
        if not find_spec("torch"):
            return "torch is not installed. Run: pip install torch timm"
        if device == "cuda":
            import torch

            if not torch.cuda.is_available():
                return "this build of torch can't use the GPU. Install a CUDA build that suits the driver"
            if reason := torch.version.cuda and why_cuda_fails(int(torch.version.cuda.split(".")[0])):
                return f"{reason}. Install a build of torch for CUDA 12"
        return None

    def __init__(self, graph: Graph, gpu: Gpu | None, options: EngineOptions) -> None:
        import torch

        from fobor.runtime.engines.torch_runner import CpuRunner, CudaRunner

        super().__init__(graph, gpu, options)
        limit_torch(options.threads)
        self.version = torch.__version__
        self.runner = CudaRunner(graph, gpu.index) if gpu else CpuRunner(graph)

    def execute(self, photos: Sequence[Pixels]) -> Outputs:
        if self.gpu and device_of(photos) is not None:
            return self.runner.run(self.gatherer.collect(photos), self.batch_size)
        return self.runner.run(on_host(photos), self.batch_size)

    @property
    def precision(self) -> str:
        name = self.graph.precision
        return f"fp32 on {name} values" if PRECISIONS[name].quantised else name
