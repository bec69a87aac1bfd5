"""torch modules as ONNX. The graph points into the modules' safetensors files, so each weight is stored once."""

import gc
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset18, optimizer
from torch import Tensor, nn

from fobor.errors import FoborError
from fobor.head.tracing import BATCH
from fobor.network.weights import save_weights
from fobor.teaching.compose import tensor_places

OPSET = 18
IR_VERSION = 9  # the newest that TensorRT 10.3 was made for


def convert(
    module: nn.Module, example: dict[str, Tensor], outputs: tuple[str, ...], stored: nn.Module, path: Path
) -> onnx.ModelProto:
    """A graph with a free batch size. The weights of `stored`, `module` or a part of it, are saved at `path`."""
    state = stored.state_dict(keep_vars=True)
    save_weights(state, path)
    try:
        with _quiet(), _uncollected(), _plain_attention(module):
            program = torch.onnx.export(
                _Positional(module, tuple(example), outputs).eval(),
                tuple(example.values()),
                input_names=list(example),
                output_names=list(outputs),
                dynamic_shapes={"inputs": tuple({0: BATCH} for _ in example)},
                opset_version=OPSET,
                custom_translation_table={
                    torch.ops.aten.col2im.default: _col2im,
                    torch.ops.fobor.int8_linear.default: _int8_linear,
                },
                optimize=False,  # it would rewrite the weights
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise FoborError(f"this backbone does not export to ONNX ({cause}). Choose another.") from None
    assert program
    model = program.model
    prefix = next(name for name, part in module.named_modules(prefix="module") if part is stored)
    places = {f"{prefix}.{name}": place for name, place in tensor_places(path).items()}
    held = {value for name, value in model.graph.initializers.items() if name in places}
    with _quiet():
        optimizer.inline(model)
        optimizer.fold_constants(model, should_fold=lambda node: False if held.intersection(node.inputs) else None)
    for tidy in (
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),  # an engine's time to load grows with the nodes and the constants
        passes.CommonSubexpressionEliminationPass(),
        passes.ClearMetadataAndDocStringPass(),  # stack traces name this machine's paths
        passes.RemoveUnusedOpsetsPass(),
    ):
        tidy(model)
    for name, value in model.graph.initializers.items():
        value.metadata_props.clear()
        if name in places and (tensor := value.const_value) is not None and tensor.size > 1:
            value.const_value = ir.ExternalTensor(
                path.name, *places[name], tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
            )
    proto = ir.to_proto(model)
    proto.ir_version = IR_VERSION
    for value in (*proto.graph.input, *proto.graph.output):
        if value.type.tensor_type.shape.dim[0].HasField("dim_value"):
            raise FoborError("this backbone fixes its batch size when exported to ONNX. Choose another.")
        del value.metadata_props[:]
    return proto


class _Positional(nn.Module):
    """ONNX takes and gives tensors in order, where the modules use names."""

    def __init__(self, module: nn.Module, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.module, self.inputs, self.outputs = module, inputs, outputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = self.module(**dict(zip(self.inputs, inputs, strict=True)))
        return tuple(results[name] for name in self.outputs)


def _int8_linear(x: Any, codes: Any, scale: Any, bias: Any, signed: bool) -> Any:
    one, zero, zeros = (
        opset18.Constant(value=ir.tensor(value))
        for value in (np.ones((), "f4"), np.zeros((), "i1" if signed else "u1"), np.zeros(codes.shape[1], "i1"))
    )
    rounded = opset18.DequantizeLinear(opset18.QuantizeLinear(x, one, zero), one, zero)
    return opset18.Add(opset18.MatMul(rounded, opset18.DequantizeLinear(codes, scale, zeros, axis=1)), bias)


def _col2im(
    columns: Any,
    size: Sequence[int],
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Any:
    """VOLO's `fold` as a transposed convolution with one-hot kernels, since TensorRT has no Col2Im."""
    taps = math.prod(kernel)
    channels = columns.shape[1] // taps
    steps, spare = np.divmod(np.add(size, 2 * np.array(padding)) - dilation * (np.array(kernel) - 1) - 1, stride)
    kernels = np.tile(np.eye(taps, dtype=columns.dtype.numpy()).reshape(taps, 1, *kernel), (channels, 1, 1, 1))
    return opset18.ConvTranspose(
        opset18.Reshape(columns, [0, 0, *(steps + 1).tolist()]),
        opset18.Constant(value=ir.tensor(kernels)),
        dilations=dilation,
        group=channels,
        output_padding=spare.tolist(),
        pads=[*padding, *padding],
        strides=stride,
    )


@contextmanager
def _plain_attention(module: nn.Module) -> Iterator[None]:
    """timm's attention, spelled out. The exporter takes the fused form only in four dimensions, and Hiera has five."""
    fused: list[Any] = [part for part in module.modules() if getattr(part, "fused_attn", False)]
    for part in fused:
        part.fused_attn = False
    try:
        yield
    finally:
        for part in fused:
            part.fused_attn = True


@contextmanager
def _uncollected() -> Iterator[None]:
    """Tracing makes millions of small objects, and looking through them for garbage takes a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's notes are about torch's own internals."""
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(silenced)
