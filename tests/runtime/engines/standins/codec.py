"""The GPU decoder's two halves on a CPU: the real nvImageCodec on its CPU back end, and the real kernels' source."""

import ctypes
import shutil
import subprocess
import weakref

import numpy as np
import pytest

from fobor.runtime.gpu.decoder import import_nvimgcodec
from fobor.runtime.gpu.resize import SOURCE

CPU_ONLY_DEVICE = -99999  # NVIMGCODEC_DEVICE_CPU_ONLY, in nvimgcodec.h
CUDA_ON_A_CPU = """
#define __global__
#define __device__
static thread_local struct { int x, y; } blockIdx, blockDim, gridDim, threadIdx;
#include "%s"
extern "C" void launch(void (*kernel)(word, word, word, word), int across, int down, int threads, word* values) {
    gridDim.x = across, blockDim.x = threads;
    for (blockIdx.y = 0; blockIdx.y < down; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < across; blockIdx.x++)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
                kernel(values[0], values[1], values[2], values[3]);
}
"""


def compile_for_host(folder):
    """The kernels as a library whose `launch` runs each thread of a grid in turn."""
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler to run the GPU's kernels on the CPU")
    (folder / "host.cpp").write_text(CUDA_ON_A_CPU % SOURCE)
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", "host.cpp", "-o", "host.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "host.so"))


class Codec:
    """The module. A test sets `spoil` to change what a file decodes to, and reads `most_bytes` and `count`."""

    def __init__(self, driver):
        try:
            self.real, self.driver = import_nvimgcodec(), driver
        except ImportError:
            pytest.skip("nvImageCodec is not installed")
        self.spoil, self.most_bytes, self.count = lambda _data, pixels: pixels, 0, 0

    def __getattr__(self, name):
        return getattr(self.real, name)

    def Decoder(self, device_id, max_num_cpu_threads, backends, options):
        on_cpu = self.real.Backend(self.real.BackendKind.CPU_ONLY)
        self.driver.require(all(isinstance(each, self.real.Backend) for each in backends), "these are not backends")
        return Decoder(self, device_id, self.real.Decoder(CPU_ONLY_DEVICE, max_num_cpu_threads, [on_cpu], options))


class Decoder:
    def __init__(self, codec, device, real):
        self.codec, self.device, self.real = codec, device, real

    def decode(self, files, *, params, cuda_stream):
        """Its docstring: None stands where a file can't be decoded, and the rest are ready on `cuda_stream` only."""
        codec = self.codec
        codec.driver.require(codec.driver.device == self.device, "the stream is not on the decoder's device")
        images = self.real.decode(files, params=params)
        pictures = [codec.spoil(data, image and np.array(image)) for data, image in zip(files, images, strict=True)]
        codec.most_bytes = max(codec.most_bytes, sum(each.nbytes for each in pictures if each is not None))
        codec.count += len(files)
        return [None if each is None else Image(codec.driver, each, cuda_stream) for each in pictures]


class Image:
    """As in nvImageCodec's python/image.cpp, its memory is freed when it is dropped."""

    def __init__(self, driver, pixels, stream):
        device = driver.device
        address = driver.allocate(pixels.nbytes, device)
        weakref.finalize(self, lambda: driver.blocks.pop(address).data.fill(0))
        driver.enqueue(stream, lambda: np.copyto(driver.view(address, pixels.nbytes, device), pixels.ravel()))
        self.__cuda_array_interface__ = pixels.__array_interface__ | {"data": (address, False), "stream": stream}
