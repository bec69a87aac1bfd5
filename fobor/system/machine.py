"""What this machine has, found without loading a GPU framework."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fobor.errors import FoborError

NO_DRIVER = "no NVIDIA driver with a GPU was found. Install the driver, or use --device cpu"
# The compute capabilities that only Jetsons have: Nano, TX2, Xavier, Orin and Thor.
JETSONS = ("5.3", "6.2", "7.2", "8.7", "11.0")
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


class OutOfMemoryError(FoborError):
    """The device can't hold this batch."""


def cause_of(error: Exception) -> str:
    """Any library's error as a clause on one line."""
    text = " ".join(str(error).split()).rstrip(".")
    return text if isinstance(error, FoborError) else f"{type(error).__name__}: {text[:400]}"


@dataclass(frozen=True)
class Gpu:
    """`memory` is in bytes, and `cuda` is the newest major version of CUDA that its driver runs."""

    index: int
    name: str
    capability: str
    memory: int
    cuda: int

    def __str__(self) -> str:
        return f"{self.name}, compute capability {self.capability}, {self.memory / 1e9:.0f} GB, CUDA {self.cuda} driver"

    @property
    def is_before_turing(self) -> bool:
        """CUDA 13 and TensorRT 11 have dropped the GPUs below compute capability 7.5."""
        return float(self.capability) < 7.5


@cache
def gpus() -> tuple[Gpu, ...]:
    """Asked of the driver itself, because TensorRT ends the process when there is none."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return ()
    count, version = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    driver.cuDriverGetVersion(ctypes.byref(version))  # 1000 * major + 10 * minor
    found = []
    for index in range(count.value):
        device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
        memory = ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        capability = f"{major.value}.{minor.value}"
        found.append(Gpu(index, name.value.decode(), capability, memory.value, version.value // 1000))
    return tuple(found)


def why_cuda_fails(major: int) -> str | None:
    """Why a library that was built for this major version of CUDA can't use this machine's GPUs."""
    for gpu in gpus():
        if major >= 13 and gpu.is_before_turing:
            return f"it is built for CUDA {major}, which has dropped GPUs of compute capability {gpu.capability}"
        if major > gpu.cuda:
            return f"it is built for CUDA {major}, and this NVIDIA driver runs only CUDA {gpu.cuda}"
    return None


def needs_newer_jetpack() -> bool:
    """A Jetson before JetPack 7, for which no GPU engine has a build for this Python."""
    return any(gpu.cuda < 13 and gpu.capability in JETSONS for gpu in gpus())


def gpu_advice() -> str:
    """What to install so that fobor can use this machine's GPUs."""
    if needs_newer_jetpack():
        return 'A Jetson needs JetPack 7, and so an Orin or later. Upgrade it, then run: pip install ".[cpu,trt]"'
    if any(gpu.capability in JETSONS for gpu in gpus()):
        return 'On a Jetson, TensorRT runs the GPU. Run: pip install ".[cpu,trt]"'
    extra = "gpu-cuda12" if why_cuda_fails(13) else "gpu"
    return f'Run: pip uninstall onnxruntime onnxruntime-gpu, then pip install ".[{extra}]"'


@cache
def usable_cores() -> int:
    """The CPUs that affinity and a container's quota leave to this process."""
    from loky import cpu_count

    return cpu_count()


def limit_torch(threads: int | None = None) -> None:
    """torch counts the host's cores, and under a container's quota that many threads stall one another."""
    import torch

    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cores()))


@cache
def has_vnni() -> bool:
    """Whether the CPU has x86's int8 dot-product instructions, as far as Linux tells."""
    details = Path("/proc/cpuinfo")
    return details.exists() and "vnni" in details.read_text()
