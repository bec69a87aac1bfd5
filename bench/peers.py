"""The default encoder on stock runtimes, each behind a loader that decodes on threads while the model runs.

As a script, `python -m bench.peers bf16|fp32 PHOTO` is what a user of open_clip would run.
"""

import os
import sys
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import numpy as np
import onnx
import open_clip
import torch
from PIL import Image

from bench.timing import Loop
from fobor.system.streams import threaded_map
from fobor.toolkit.options import DEFAULT

BATCH = 8
PRECISIONS = ("bf16", "fp32")
CALIBRATION_PHOTOS = 32


def has_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


class Peers:
    """`scratch` keeps the converted graphs, which take minutes to make."""

    def __init__(self, scratch: Path, samples: list[str]) -> None:
        self.model, _, self.preprocess = open_clip.create_model_and_transforms(DEFAULT, "webli")
        self.model.eval()
        self.graph, self.samples = scratch / "stock.onnx", samples

    def batches(self, paths: list[str]) -> Iterator[torch.Tensor]:
        def load(some: list[str]) -> torch.Tensor:
            return torch.stack([self.preprocess(Image.open(path)) for path in some])

        return threaded_map(load, batched(paths, BATCH, strict=False), 2, 2)

    def open_clip(self, precision: str) -> Loop:
        @torch.inference_mode()
        @torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16")
        def loop(paths: list[str]) -> object:
            return [self.model.encode_image(batch).argmax(1) for batch in self.batches(paths)]

        return loop

    def onnxruntime(self, int8: bool = False) -> Loop:
        """int8 is its dynamic quantisation of the matrix products, which needs no photos."""
        from fobor.runtime.engines.onnxruntime import import_onnxruntime

        runtime, quantised = import_onnxruntime(), self.graph.with_name("stock-int8.onnx")
        if int8 and not quantised.exists():
            from onnxruntime.quantization import quantize_dynamic

            model = onnx.load(self._exported())
            del model.graph.value_info[:]  # the quantiser works out the shapes again
            quantize_dynamic(model, quantised, op_types_to_quantize=["MatMul"])
        session = runtime.InferenceSession(quantised if int8 else self._exported())
        return lambda paths: [session.run(None, {"x": batch.numpy()})[0].argmax(1) for batch in self.batches(paths)]

    def openvino(self, int8: bool) -> Loop:
        """Its default precision is bf16 where the CPU has it, and fp32 elsewhere. int8 is NNCF's, with SmoothQuant."""
        from fobor.runtime.engines.openvino import import_openvino

        openvino, quantised = import_openvino(), self.graph.with_name("stock-int8.xml")
        core = openvino.Core()
        if int8 and not quantised.exists():
            os.environ["NNCF_CI"] = "1"  # turns its telemetry off
            import nncf

            photos: list[np.ndarray] = [batch.numpy() for batch in self.batches(self.samples[:CALIBRATION_PHOTOS])]
            model, kind = core.read_model(self._exported()), nncf.ModelType.TRANSFORMER
            model = nncf.quantize(model, nncf.Dataset(photos), model_type=kind, subset_size=len(photos))
            openvino.save_model(model, quantised, compress_to_fp16=False)
        model = core.read_model(quantised if int8 else self._exported())
        compiled = core.compile_model(model, "CPU")
        return lambda paths: [compiled(batch.numpy())[0].argmax(1) for batch in self.batches(paths)]

    def _exported(self) -> Path:
        if not self.graph.exists():
            example = (torch.zeros(2, 3, 224, 224),)
            torch.onnx.export(
                self.model.visual, example, self.graph, input_names=["x"], dynamic_shapes=({0: "batch"},), verbose=False
            )
        return self.graph


if __name__ == "__main__":
    Peers(Path(), []).open_clip(sys.argv[1])(sys.argv[2:])
