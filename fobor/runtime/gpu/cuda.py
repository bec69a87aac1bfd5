"""The few CUDA driver objects that the engines and the GPU decoder need, freed when they are dropped.

They are built on the driver's bindings and not on cuda.core, which changes the calling thread's device for good, and
whose compiled calls the tests' stand-in driver could not check on a machine with no GPU.
"""

import ctypes
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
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
        self.index, self._process = index, os.getpid()
        self._handle = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, index))

    def __enter__(self) -> None:
        call(driver.cuCtxPushCurrent, self._handle)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def kernels(self, owner: object, code: bytes, *names: str) -> list[Any]:
        """The named kernels of a compiled module, which stays loaded while `owner` lives."""
        module = self.owned(owner, call(driver.cuModuleLoadData, code), driver.cuModuleUnload)
        return [call(driver.cuModuleGetFunction, module, name.encode()) for name in names]

    def owned(self, owner: object, handle: Any, release: Callable[[Any], Any]) -> Any:
        """`handle`, to be released in this context when `owner` goes."""
        weakref.finalize(owner, self._release, release, handle).atexit = False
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
        self.address = int(context.owned(self, call(driver.cuMemAlloc, max(1, size)), driver.cuMemFree))


class Scratch:
    """Lends memory for sizes that differ from batch to batch, and keeps it, since freeing stalls the whole GPU."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._spare: dict[int, list[Memory]] = defaultdict(list)

    def take(self, size: int) -> Memory:
        """At least `size` bytes, which are lent again once the result has been dropped."""
        spare = self._spare[size := 1 << (size - 1).bit_length()]
        try:
            block = spare.pop()
        except IndexError:
            block = Memory(self._context, size)
        weakref.finalize(loan := copy(block), spare.append, block)
        return loan


class Stream:
    """Its methods queue work, which is done once `wait` or `download` returns."""

    def __init__(self, context: Context) -> None:
        self.context = context
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = context.owned(self, call(driver.cuStreamCreate, flags), driver.cuStreamDestroy)

    def upload(self, array: np.ndarray, address: int) -> None:
        """The driver has taken its own copy of the array by the time that this returns."""
        array = np.ascontiguousarray(array)
        call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self.handle)

    def download(self, address: int, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        array = np.empty(shape, dtype)
        self.wait()  # the copy would wait too, but would hold up other threads' copies meanwhile
        call(driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, self.handle)
        self.wait()
        return array

    def gather(self, photos: Sequence[Pixels], side: int, address: int) -> None:
        """Put the photos in order at `address`. Neighbours that lie end to end travel in one copy."""
        step = 3 * side**2

        def origin(item: tuple[int, Pixels]) -> tuple[object, int] | None:
            row, photo = item
            return (photo.owner, photo.address - row * step) if isinstance(photo, DevicePhoto) else None

        for source, items in groupby(enumerate(photos), origin):
            run: list[Any] = [photo for _, photo in items]
            if source is None:
                self.upload(np.stack(run), address)
            else:  # this call tells from an address which GPU it is on
                call(driver.cuMemcpyAsync, address, run[0].address, len(run) * step, self.handle)
            address += len(run) * step

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, *arguments: int) -> None:
        """Run a kernel whose parameters are all 64 bits wide."""
        parameters = (arguments, (ctypes.c_longlong,) * len(arguments))
        call(driver.cuLaunchKernel, kernel, *grid, 1, threads, 1, 1, 0, self.handle, parameters, 0)

    def wait(self) -> None:
        call(driver.cuStreamSynchronize, self.handle)


@dataclass(frozen=True)
class DeviceBatch:
    """uint8 [photos, side, side, 3] on a GPU."""

    memory: Memory
    shape: tuple[int, ...]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": self.shape, "typestr": "|u1", "data": (self.memory.address, False), "version": 2}


class Gatherer:
    """Collects a batch in one array on a GPU, for an engine that has streams of its own. Threads may share it."""

    def __init__(self, index: int, side: int) -> None:
        self._context, self._side = Context(index), side
        with self._context:
            self._stream, self._scratch = Stream(self._context), Scratch(self._context)

    def collect(self, photos: Sequence[Pixels]) -> DeviceBatch:
        with self._context:
            memory = self._scratch.take(len(photos) * 3 * self._side**2)
            self._stream.gather(photos, self._side, memory.address)
            self._stream.wait()
        return DeviceBatch(memory, (len(photos), self._side, self._side, 3))

    def download(self, photos: Sequence[Pixels]) -> np.ndarray:
        """A copy on the host of what an engine would be given."""
        batch = self.collect(photos)
        with self._context:
            return self._stream.download(batch.memory.address, batch.shape, np.uint8)
