"""The few CUDA driver objects that the engines and the GPU decoder need, freed when they are dropped."""

import ctypes
import math
import os
import weakref
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import psutil
from cuda.bindings import driver
from numpy.typing import DTypeLike

from fobor.errors import FoborError
from fobor.runtime.pixels import DevicePhoto, Pixels
from fobor.system.machine import OutOfMemoryError


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Every driver call returns a status, then its results. This gives the first result, if there is one."""
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("CUDA is out of memory.")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise FoborError(f"CUDA failed in {function.__name__}: {status.name}.")
    return results[0] if results else None


class Context:
    """A GPU's primary context, which NVIDIA's libraries share. All else in this file is used inside `with context`.

    Leaving the block gives the thread back the device that it had, so the caller's own GPU work is not moved.
    """

    def __init__(self, index: int) -> None:
        call(driver.cuInit, 0)
        self.index, self._device, self._process = index, call(driver.cuDeviceGet, index), os.getpid()
        self._handle = call(driver.cuDevicePrimaryCtxRetain, self._device)

    def __enter__(self) -> None:
        call(driver.cuCtxPushCurrent, self._handle)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def free_bytes(self) -> int:
        """A Jetson's GPU shares the host's memory, much of which holds cached files that the system would give up."""
        if call(driver.cuDeviceGetAttribute, driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED, self._device):
            return psutil.virtual_memory().available
        return call(driver.cuMemGetInfo)

    def kernels(self, owner: object, code: bytes, *names: str) -> list[Any]:
        """The named kernels of a compiled module, which stays loaded while `owner` lives."""
        module = self.owned(owner, call(driver.cuModuleLoadData, code), driver.cuModuleUnload)
        return [call(driver.cuModuleGetFunction, module, name.encode()) for name in names]

    def owned(self, owner: object, handle: Any, release: Callable[[Any], Any], at_exit: bool = False) -> Any:
        """`handle`, to be released in this context when `owner` goes."""
        weakref.finalize(owner, self._release, release, handle).atexit = at_exit
        return handle

    def _release(self, release: Callable[[Any], Any], handle: Any) -> None:
        # A forked child may not use its parent's CUDA, and a context that has failed can't be entered.
        if os.getpid() == self._process and driver.cuCtxPushCurrent(self._handle)[0] == driver.CUresult.CUDA_SUCCESS:
            try:
                release(handle)
            finally:
                driver.cuCtxPopCurrent()


class Memory:
    """Bytes on the device."""

    def __init__(self, context: Context, size: int) -> None:
        self.size = size
        self.address = int(context.owned(self, call(driver.cuMemAlloc, max(1, size)), driver.cuMemFree))


class Buffer:
    """A pinned array on the host, and its twin on the device."""

    def __init__(self, context: Context, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.device = Memory(context, size)
        self.pinned = int(context.owned(self, call(driver.cuMemAllocHost, size), driver.cuMemFreeHost))
        self.host = np.frombuffer(memoryview((ctypes.c_byte * size).from_address(self.pinned)), dtype).reshape(shape)
        self.row_bytes = size // shape[0]


class Stream:
    """Its methods only queue work, which is done once `wait` returns."""

    def __init__(self, context: Context) -> None:
        self.context = context
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = context.owned(self, call(driver.cuStreamCreate, flags), driver.cuStreamDestroy)

    def upload(self, buffer: Buffer, rows: int, first: int = 0) -> None:
        start, size = first * buffer.row_bytes, rows * buffer.row_bytes
        call(driver.cuMemcpyHtoDAsync, buffer.device.address + start, buffer.pinned + start, size, self.handle)

    def download(self, buffer: Buffer, rows: int) -> None:
        call(driver.cuMemcpyDtoHAsync, buffer.pinned, buffer.device.address, rows * buffer.row_bytes, self.handle)

    def gather(self, photos: Sequence[Pixels], buffer: Buffer) -> None:
        """Put the photos in order on the buffer's device. Neighbours that lie end to end travel in one copy."""
        step, first = buffer.row_bytes, 0

        def origin(item: tuple[int, Pixels]) -> tuple[object, int] | None:
            row, photo = item
            return (photo.owner, photo.address - row * step) if isinstance(photo, DevicePhoto) else None

        for source, items in groupby(enumerate(photos), origin):
            run: list[Any] = [photo for _, photo in items]
            if source is None:
                np.stack(run, out=buffer.host[first : first + len(run)])
                self.upload(buffer, len(run), first)
            else:  # this call tells from an address which GPU it is on
                target = buffer.device.address + first * step
                call(driver.cuMemcpyAsync, target, run[0].address, len(run) * step, self.handle)
            first += len(run)

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, *arguments: int) -> None:
        """Run a kernel whose parameters are all 64 bits wide."""
        parameters = (arguments, (ctypes.c_longlong,) * len(arguments))
        call(driver.cuLaunchKernel, kernel, *grid, 1, threads, 1, 1, 0, self.handle, parameters, 0)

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


class Staging:
    """Collects a batch in one array on a GPU, for an engine that has streams of its own. It serves one thread."""

    def __init__(self, index: int, side: int) -> None:
        self._context, self._side = Context(index), side
        self._buffer: Buffer | None = None
        with self._context:
            self._stream = Stream(self._context)

    def collect(self, photos: Sequence[Pixels]) -> Buffer:
        """The buffer whose device memory starts with these photos, until the next call."""
        with self._context:
            if self._buffer is None or len(self._buffer.host) < len(photos):
                self._buffer = Buffer(self._context, (len(photos), self._side, self._side, 3), np.uint8)
            self._stream.gather(photos, self._buffer)
            self._stream.wait()
        return self._buffer

    def download(self, photos: Sequence[Pixels]) -> np.ndarray:
        """A copy on the host of what an engine would be given."""
        buffer = self.collect(photos)
        with self._context:
            self._stream.download(buffer, len(photos))
            self._stream.wait()
        return buffer.host[: len(photos)].copy()
