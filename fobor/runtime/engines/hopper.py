"""A linear layer and its SiLU as one kernel for Hopper GPUs, since cuBLAS has no such epilogue."""

from copy import deepcopy

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.tools.tensor_descriptor import TensorDescriptor

from fobor.network.transformer import Block

# Two programs with tiles of this size fit on a multiprocessor, so one multiplies while the other does its SiLU.
ROWS, COLUMNS, DEPTH, WARPS, STAGES = 128, 128, 64, 4, 3


@triton.jit
def _kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor_descriptor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
) -> None:
    rows: tl.constexpr = out.block_shape[0]
    columns: tl.constexpr = out.block_shape[1]
    depth: tl.constexpr = x.block_shape[1]
    across: tl.constexpr = outputs // columns
    row, column = tl.program_id(0) // across * rows, tl.program_id(0) % across * columns
    total = tl.zeros((rows, columns), tl.float32)
    for step in range(inputs // depth):
        total = tl.dot(x.load([row, step * depth]), weight.load([column, step * depth]).T, total)
    half = (total + tl.load(bias + column + tl.arange(0, columns)).to(tl.float32)[None, :]) / 2
    # SiLU(2 h) is h + h tanh(h), and tanh is one instruction.
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    out.store([row, column], (half + half * tanh).to(tl.float16))


def _result(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], len(weight)))


@torch.library.custom_op("fobor::linear_silu", mutates_args=())
def linear_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out, (outputs, inputs) = _result(x, weight, bias), weight.shape
    flat = x.contiguous().view(-1, inputs)
    _kernel[(triton.cdiv(len(flat), ROWS) * (outputs // COLUMNS),)](
        TensorDescriptor.from_tensor(flat, [ROWS, DEPTH]),
        TensorDescriptor.from_tensor(weight, [COLUMNS, DEPTH]),
        bias,
        TensorDescriptor.from_tensor(out.view(-1, outputs), [ROWS, COLUMNS]),
        inputs,
        outputs,
        num_warps=WARPS,
        num_stages=STAGES,
    )
    return out


linear_silu.register_fake(_result)


class _LinearSilu(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        return linear_silu(x, self.linear.weight, self.linear.bias)


def fused(network: nn.Module) -> nn.Module:
    """A twin that shares the network's tensors, with the kernel in each block that it fits."""
    twin = deepcopy(network, {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())})
    for block in list(twin.modules()):
        if isinstance(block, Block) and isinstance(block.activation, nn.SiLU) and _fits(block.up):
            block.set_submodule("up", _LinearSilu(block.up))
            block.set_submodule("activation", nn.Identity())
    return twin


def _fits(layer: nn.Module) -> bool:
    return (
        isinstance(layer, nn.Linear)
        and layer.weight.dtype == torch.float16
        and layer.in_features % DEPTH == layer.out_features % COLUMNS == 0
    )
