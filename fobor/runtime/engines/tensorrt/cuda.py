"""The few CUDA driver objects that running an engine needs, freed when they are dropped."""

import ctypes
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from fobor.errors import FoborError
from fobor.runtime.engines.base import OutOfMemoryError


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Every driver call returns a status, then its result if it has one."""
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("CUDA is out of memory.")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise FoborError(f"CUDA failed in {function.__name__}: {status.name}.")
    return results[0] if results else None


class Context:
    """A GPU's primary context, which TensorRT shares. Each thread must `enter` it."""

    def __init__(self, index: int) -> None:
        call(driver.cuInit, 0)
        self.handle = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, index))
        self.enter()

    def enter(self) -> None:
        call(driver.cuCtxSetCurrent, self.handle)

    def owned(self, owner: object, handle: Any, free: Callable[[Any], Any]) -> Any:
        """`handle`, to be freed when `owner` goes."""
        weakref.finalize(owner, self._free, free, handle).atexit = False
        return handle

    def _free(self, free: Callable[[Any], Any], handle: Any) -> None:
        driver.cuCtxPushCurrent(self.handle)
        free(handle)
        driver.cuCtxPopCurrent()


class Memory:
    """Bytes on the device."""

    def __init__(self, context: Context, size: int) -> None:
        self.size = size
        self.address = int(context.owned(self, call(driver.cuMemAlloc, max(1, size)), driver.cuMemFree))


class Buffer:
    """A pinned array on the host, and its twin on the device."""

    def __init__(self, context: Context, shape: tuple[int, ...], dtype: type[np.generic]) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.device = Memory(context, size)
        self.pinned = int(context.owned(self, call(driver.cuMemAllocHost, size), driver.cuMemFreeHost))
        self.host = np.frombuffer(memoryview((ctypes.c_byte * size).from_address(self.pinned)), dtype).reshape(shape)


class Stream:
    def __init__(self, context: Context) -> None:
        self.context = context
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = context.owned(self, call(driver.cuStreamCreate, flags), driver.cuStreamDestroy)

    def upload(self, buffer: Buffer, rows: int) -> None:
        call(driver.cuMemcpyHtoDAsync, buffer.device.address, buffer.pinned, buffer.host[:rows].nbytes, self.handle)

    def download(self, buffer: Buffer, rows: int) -> None:
        call(driver.cuMemcpyDtoHAsync, buffer.pinned, buffer.device.address, buffer.host[:rows].nbytes, self.handle)

    def wait(self) -> None:
        call(driver.cuStreamSynchronize, self.handle)

    def record(self, enqueue: Callable[[], bool]) -> Any:
        """What `enqueue` puts on the stream, as a CUDA graph that has not run. None if it can't be captured."""
        call(driver.cuStreamBeginCapture, self.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueued = enqueue()
        finally:
            status, graph = driver.cuStreamEndCapture(self.handle)
        if status != driver.CUresult.CUDA_SUCCESS:
            return None
        try:
            return (
                self.context.owned(self, call(driver.cuGraphInstantiate, graph, 0), driver.cuGraphExecDestroy)
                if enqueued
                else None
            )
        finally:
            driver.cuGraphDestroy(graph)

    def replay(self, graph: Any) -> None:
        call(driver.cuGraphLaunch, graph, self.handle)
