"""What this machine has, found without loading a GPU framework."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

NO_DRIVER = "no NVIDIA driver with a GPU was found. Install the driver, or use --device cpu"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: str


@cache
def gpus() -> tuple[Gpu, ...]:
    """Asked of the driver itself, because TensorRT ends the process when there is none."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return ()
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    found = []
    for index in range(count.value):
        device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        found.append(Gpu(index, name.value.decode(), f"{major.value}.{minor.value}"))
    return tuple(found)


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
