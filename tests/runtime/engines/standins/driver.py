"""The CUDA driver on host memory, as strict as its reference.

Each rule names the function whose docstring in `cuda.bindings.driver` states it. A call that breaks one is kept in
`violations`, because the code under test would take an exception for a failing GPU, and fall back.
"""

import ctypes
import inspect
import itertools
import threading
from collections import Counter
from dataclasses import dataclass

import numpy as np

from fobor.system.machine import Gpu

CARD = Gpu(0, "a stand-in", "8.9", 24 * 2**30, 13)
ALIGNMENT = 256


@dataclass
class Block:
    data: np.ndarray
    device: int


class HostDriver:
    """Work waits on its stream until that is synchronised, and new memory holds rubbish, as both may on a GPU."""

    def __init__(self, real):
        self.real, self.capacity, self.failed = real, 2**33, False
        self.blocks, self.queues, self.stream_devices = {}, {}, {}
        self.violations, self.copied, self.kernels = [], Counter(), None
        self._running = threading.Lock()
        self._handles, self._thread = itertools.count(1), threading.local()

    def __getattr__(self, name):
        real = getattr(self.real, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            inspect.signature(real).bind(*arguments)
            status = self.real.CUresult
            if not name.startswith(("cuInit", "cuDevice", "cuCtxPush")):
                # All the others list CUDA_ERROR_INVALID_CONTEXT, for a thread with no current context.
                self.require(self.device is not None, f"{name} needs a current context")
            if self.failed and name not in ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuMemFree"):
                # CUresult: after an illegal address, all further CUDA work in the process returns the same error.
                return status.CUDA_ERROR_ILLEGAL_ADDRESS, None
            try:
                return status.CUDA_SUCCESS, getattr(self, f"_{name}")(*arguments)
            except MemoryError:
                return status.CUDA_ERROR_OUT_OF_MEMORY, None

        call.__name__ = name
        return call

    def require(self, holds, rule):
        if not holds:
            self.violations.append(rule)
            raise AssertionError(rule)

    @property
    def device(self):
        """The device of this thread's current context."""
        return (vars(self._thread).get("stack") or [None])[-1]

    def view(self, address, size, device):
        """Memory that is allocated at this moment on that device."""
        block, start = self._block(address, size)
        self.require(block.device == device, f"the memory is on {block.device}, and should be on {device}")
        return block.data[start : start + size]

    def allocate(self, size, device):
        self.require(size > 0, "cuMemAlloc refuses a size of 0")
        if size > self.free_bytes():
            raise MemoryError
        spare = np.full(size + ALIGNMENT, 0xAB, np.uint8)
        data = spare[-spare.ctypes.data % ALIGNMENT :][:size]
        self.blocks[data.ctypes.data] = Block(data, device)
        return data.ctypes.data

    def enqueue(self, stream, work):
        self.require(self.stream_devices.get(stream) == self.device, "the stream belongs to another context")
        self.queues[stream].append(work)

    def _block(self, address, size):
        for base, block in self.blocks.copy().items():
            if base <= address and address + size <= base + len(block.data):
                return block, address - base
        return self.require(False, "the memory was never allocated, has been freed, or is too short")

    def _cuInit(self, flags):
        self.require(flags == 0, "cuInit takes the flags 0")

    def _cuDeviceGet(self, index):
        return index

    def _cuDevicePrimaryCtxRetain(self, device):
        return device

    def _cuCtxPushCurrent(self, context):
        vars(self._thread).setdefault("stack", []).append(context)

    def _cuCtxPopCurrent(self):
        return self._thread.stack.pop()

    def free_bytes(self):
        return self.capacity - sum(len(b.data) for b in self.blocks.copy().values() if b.device == self.device)

    def _cuMemAlloc(self, size):
        return self.allocate(size, self.device)

    def _cuMemFree(self, address):
        del self.blocks[address]

    def _cuStreamCreate(self, flags):
        # cuStreamBeginCapture: the legacy stream may not be used while a stream that blocks on it is captured.
        self.require(flags == self.real.CUstream_flags.CU_STREAM_NON_BLOCKING, "a stream must not block")
        handle = next(self._handles)
        self.queues[handle], self.stream_devices[handle] = [], self.device
        return handle

    def _cuStreamDestroy(self, stream):
        del self.stream_devices[stream]

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        """From pageable memory it returns once it has a copy of the source, and maybe before the target is written."""
        staged, device = np.frombuffer(ctypes.string_at(source, size), np.uint8), self.device
        self.enqueue(stream, lambda: np.copyto(self.view(target, size, device), staged))
        self.copied["up"] += size

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        device = self.device
        self.enqueue(stream, lambda: ctypes.memmove(target, self.view(source, size, device).ctypes.data, size))
        self.copied["down"] += size

    def _cuMemcpyAsync(self, target, source, size, stream):
        """It infers from each address where that lies."""
        to, at = (self._block(address, size)[0].device for address in (target, source))
        self.enqueue(stream, lambda: np.copyto(self.view(target, size, to), self.view(source, size, at)))
        self.copied["within" if to == at else "across"] += size

    def _cuStreamSynchronize(self, stream):
        with self._running:
            while self.queues[stream]:
                self.queues[stream].pop(0)()

    def _cuModuleUnload(self, _module):
        """The kernels are the host's."""

    def _cuModuleLoadData(self, image):
        self.require(bytes(image[:4]) == b"\x7fELF", "cuModuleLoadData needs a compiled module")
        return bytes(image), self.device

    def _cuModuleGetFunction(self, module, name):
        self.require(b".text." + name + b"\0" in module[0], f"cuModuleGetFunction: there is no kernel {name}")
        return getattr(self.kernels, name.decode()), module[1]

    def _cuLaunchKernel(self, kernel, across, down, deep, *rest):
        (function, device), (*block, _shared, stream, (values, types), _extra) = kernel, rest
        self.require(device == self.device, "the kernel was loaded in another context")
        # CUdevice_attribute has the limits, which are these on every GPU that CUDA 12 supports.
        self.require(across > 0 and 0 < down < 2**16 and deep == 1 and np.prod(block) <= 1024, "the grid is invalid")
        arguments = [kind(value) for kind, value in zip(types, values, strict=True)]

        def work():
            self.view(values[0], 1, device)
            self.kernels.launch(function, across, down, block[0], (ctypes.c_longlong * 8)(*arguments))

        self.enqueue(stream, work)
