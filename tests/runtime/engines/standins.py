"""Stand-ins for what can't run without a GPU or without TensorRT, each held to the real module's signatures."""

import ctypes
import inspect
import re
from enum import Enum
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import torch

from fobor.runtime.bundle import INPUT
from fobor.runtime.engines.torch_runner import CpuRunner


class Checked:
    """Passes on only what the real TensorRT class has, called with a number of arguments that it takes."""

    def __init__(self, standin, real_name):
        real = getattr(__import__("tensorrt_rtx"), real_name) if find_spec("tensorrt_rtx") else None
        vars(self).update(standin=standin, real=real)

    def __setattr__(self, name, value):
        assert self.real is None or isinstance(getattr(self.real, name), property)
        setattr(self.standin, name, value)

    def __getattr__(self, name):
        def call(*arguments):
            if self.real is not None:
                signatures = re.findall(rf"{name}\(self: (.*)\) ->", getattr(self.real, name).__doc__)
                counts = [(len(re.findall(r", \w+: ", text)), text.count(" = ")) for text in signatures]
                assert any(most - optional <= len(arguments) <= most for most, optional in counts), name
            return getattr(self.standin, name)(*arguments)

        return call


def tensor_at(address, shape, dtype, device):
    if device == "cpu":
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return torch.from_numpy(np.frombuffer((ctypes.c_byte * size).from_address(address), dtype).reshape(shape))
    interface = {"shape": tuple(shape), "typestr": np.dtype(dtype).str, "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


class Engine:
    """Runs the bundle's torch modules on the addresses that it is given, as a TensorRT engine runs its kernels."""

    def __init__(self, graph, classes, device, driver=None):
        self.network, self.device, self.driver = CpuRunner(graph).network.to(device), device, driver
        self.shapes = {INPUT: (-1, graph.side, graph.side, 3), "score": (-1,), "probabilities": (-1, classes)}
        self.enqueued = 0

    def get_tensor_shape(self, name):
        return self.shapes[name]

    def get_tensor_profile_shape(self, name, profile):
        return [(batch, *self.shapes[name][1:]) for batch in (1, 256, 256)]

    def create_runtime_config(self):
        return Checked(SimpleNamespace(set_execution_context_allocation_strategy=lambda _: None), "IRuntimeConfig")

    def create_execution_context(self, _choice):
        return Checked(Context(self), "IExecutionContext")


class Context:
    def __init__(self, engine):
        self.engine, self.addresses, self.scratch = engine, {}, 0

    def set_input_shape(self, name, shape):
        self.rows = shape[0]
        return (-1, *shape[1:]) == self.engine.shapes[name]

    def update_device_memory_size_for_shapes(self):
        return 1024 * self.rows

    def set_device_memory(self, address, size):
        self.scratch = size

    def set_tensor_address(self, name, address):
        self.addresses[name] = address

    def execute_async_v3(self, stream):
        engine = self.engine
        assert self.scratch >= self.update_device_memory_size_for_shapes()
        engine.enqueued += 1
        tensors = {
            name: tensor_at(
                self.addresses[name], (self.rows, *shape[1:]), np.uint8 if name == INPUT else np.float32, engine.device
            )
            for name, shape in engine.shapes.items()
        }

        @torch.no_grad()
        def work():
            for name, value in engine.network(tensors[INPUT]).items():
                tensors[name].copy_(value)

        if engine.driver:
            engine.driver.enqueue(stream, work)
        else:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                work()
        return True


def plain_tensorrt():
    """The little of the non-RTX module that execution uses."""
    return SimpleNamespace(ExecutionContextAllocationStrategy=Enum("Strategy", "USER_MANAGED"))


class HostDriver:
    """The CUDA driver, on host memory. Work waits on its stream until that is synchronised, as it may on a GPU."""

    def __init__(self, real):
        self.real, self.blocks, self.queues, self.capturing, self.graphs = real, {}, {}, {}, []

    def __getattr__(self, name):
        real = getattr(self.real, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            inspect.signature(real).bind(*arguments)
            return self.real.CUresult.CUDA_SUCCESS, self._do(name, *arguments)

        return call

    def enqueue(self, stream, work):
        self.capturing.get(stream, self.queues[stream]).append(work)

    def _do(self, name, *arguments):
        match name, arguments:
            case (("cuMemAlloc" | "cuMemAllocHost"), (size,)):
                block = ctypes.create_string_buffer(size)
                self.blocks[ctypes.addressof(block)] = block
                return ctypes.addressof(block)
            case (("cuMemFree" | "cuMemFreeHost"), (address,)):
                del self.blocks[address]
            case "cuStreamCreate", _:
                self.queues[handle := len(self.queues) + 1] = []
                return handle
            case (("cuMemcpyHtoDAsync" | "cuMemcpyDtoHAsync"), (target, source, size, stream)):
                self.enqueue(stream, lambda: ctypes.memmove(target, source, size))
            case "cuStreamSynchronize", (stream,):
                while self.queues[stream]:
                    self.queues[stream].pop(0)()
            case "cuStreamBeginCapture", (stream, _):
                self.capturing[stream] = []
            case "cuStreamEndCapture", (stream,):
                return self.capturing.pop(stream)
            case "cuGraphInstantiate", (graph, _):
                return graph
            case "cuGraphLaunch", (graph, stream):
                self.queues[stream] += graph
        return None
