"""The loader's steps after decoding, on a GPU. The kernels are in resize.cu, and NVRTC compiles them."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import nvrtc
from PIL import Image

from fobor.errors import FoborError
from fobor.inputs.photos.plain import Geometry, PlainJpeg
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.runtime.gpu.cuda import Buffer, Context, Memory, Stream

SOURCE = Path(__file__).with_name("resize.cu")
BLOCKS_A_PHOTO, THREADS = 128, 256
# A plan is five addresses, then the geometry.
PLAN_WORDS = 5 + len(Geometry._fields)
# A colour profile becomes a table with a node at every third level, which takes 1.9 MB.
COLOUR_STEP = 3
PROFILES_KEPT = 16


@cache
def compiled(capability: str) -> bytes:
    """Machine code, which unlike PTX loads on a driver that is older than NVRTC."""
    program = _call(nvrtc.nvrtcCreateProgram, SOURCE.read_bytes(), SOURCE.name.encode(), 0, [], [])
    try:
        _call(nvrtc.nvrtcCompileProgram, program, 1, [f"--gpu-architecture=sm_{capability.replace('.', '')}".encode()])
        code = bytearray(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, code)
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise FoborError(f"NVRTC can't compile the resize for this GPU ({status.name}). Upgrade nvidia-cuda-nvrtc.")
    return results[0] if results else None


@lru_cache(PROFILES_KEPT)
def _colour_table(profile: bytes) -> np.ndarray | None:
    """What the CPU's loader makes of a grid of colours in this profile, or None if it leaves them alone."""
    grid = np.stack(np.meshgrid(*[np.arange(0, 256, COLOUR_STEP, dtype=np.uint8)] * 3, indexing="ij"), -1)
    image = Image.fromarray(grid.reshape(len(grid), -1, 3))
    image.info["icc_profile"] = profile
    table = np.asarray(Preprocessing().picture(image))
    return None if np.array_equal(table.ravel(), grid.ravel()) else table


def _upload_colours(stream: Stream, profile: bytes) -> Buffer | None:
    if (table := _colour_table(profile)) is None:
        return None
    buffer = Buffer(stream.context, table.shape, np.uint8)
    buffer.host[:] = table
    stream.upload(buffer, len(table))
    return buffer


class Resizer:
    """It serves one thread at a time, inside the stream's context."""

    def __init__(self, preprocessing: Preprocessing, stream: Stream, capability: str) -> None:
        self._preprocessing, self._stream = preprocessing, stream
        self._upright, self._resample = stream.context.kernels(self, compiled(capability), "upright", "resample")
        self._colours = lru_cache(PROFILES_KEPT)(partial(_upload_colours, stream))
        self._plans: Buffer | None = None
        self._scratch: Memory | None = None

    def cut(self, jpegs: Sequence[PlainJpeg], decoded: Sequence[int], squares: Sequence[int]) -> None:
        """Make each photo's square at its address in `squares`, from its RGB picture at the one in `decoded`."""
        stream, side, count = self._stream, self._preprocessing.side, len(jpegs)
        tables = [self._colours(jpeg.profile) if jpeg.profile else None for jpeg in jpegs]
        geometry = np.array([jpeg.geometry for jpeg in jpegs], np.int64)
        across, down = (geometry[:, Geometry._fields.index(name)] for name in ("across", "down"))
        sizes = 3 * down * (across + side)
        plans, scratch = self._room(stream.context, count, int(sizes.sum()))
        regions = scratch.address + np.cumsum(sizes) - sizes
        colours = [table.device.address if table else 0 for table in tables]
        plans.host[:count] = np.column_stack(
            [decoded, colours, regions, regions + 3 * down * across, squares, geometry]
        )
        stream.upload(plans, count)
        grid, cubic = (BLOCKS_A_PHOTO, count), self._preprocessing.interpolation == "bicubic"
        stream.launch(self._upright, grid, THREADS, plans.device.address, COLOUR_STEP)
        for axis in range(2):
            stream.launch(self._resample, grid, THREADS, plans.device.address, axis, side, int(cubic))
        stream.wait()

    def _room(self, cuda: Context, count: int, size: int) -> tuple[Buffer, Memory]:
        """Freeing memory waits for the whole GPU, so these grow in large steps and are kept."""
        if self._plans is None or len(self._plans.host) < count:
            self._plans = Buffer(cuda, (2 * count, PLAN_WORDS), np.int64)
        if self._scratch is None or self._scratch.size < size:
            self._scratch = Memory(cuda, size + size // 2)
        return self._plans, self._scratch
