"""What this machine has, found without loading a GPU framework."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fobor.errors import FoborError

NO_DRIVER = "no NVIDIA driver with a GPU was found. Install the driver, or use --device cpu"
# The oldest driver that runs each major version of CUDA.
DRIVER_FOR_CUDA = {12: 525, 13: 580}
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


def why_driver_lacks(cuda: int) -> str | None:
    """Why this machine's driver can't run a library built for that major version of CUDA. None if it has no GPU."""
    if not gpus() or cuda <= (has := gpus()[0].cuda):
        return None
    needed = f"NVIDIA driver {DRIVER_FOR_CUDA[cuda]} or later" if cuda in DRIVER_FOR_CUDA else "a newer NVIDIA driver"
    return f"it is built for CUDA {cuda}, which needs {needed}, and this one runs CUDA {has}. Upgrade the driver"


def gpu_extra() -> str:
    """The extra whose packages suit this machine's driver and Python."""
    return "gpu-cuda12" if why_driver_lacks(13) else "gpu"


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
