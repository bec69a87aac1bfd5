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
from fobor.runtime.gpu.cuda import Memory, Scratch, Stream

SOURCE = Path(__file__).with_name("resize.cu")
BLOCKS_A_PHOTO, THREADS = 128, 256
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


def _colour_table(stream: Stream, profile: bytes) -> Memory | None:
    """What the CPU's loader makes of a grid of colours in this profile, or None if it leaves them alone."""
    grid = np.stack(np.meshgrid(*[np.arange(0, 256, COLOUR_STEP, dtype=np.uint8)] * 3, indexing="ij"), -1)
    image = Image.fromarray(grid.reshape(len(grid), -1, 3))
    image.info["icc_profile"] = profile
    table = np.asarray(Preprocessing().picture(image))
    if np.array_equal(table.ravel(), grid.ravel()):
        return None
    memory = Memory(stream.context, table.nbytes)
    stream.upload(table, memory.address)
    return memory


class Resizer:
    """It serves one thread at a time, inside the stream's context."""

    def __init__(self, preprocessing: Preprocessing, stream: Stream, capability: str) -> None:
        self._preprocessing, self._stream = preprocessing, stream
        self._upright, self._resample = stream.context.kernels(self, compiled(capability), "upright", "resample")
        self._colours = lru_cache(PROFILES_KEPT)(partial(_colour_table, stream))
        self._scratch = Scratch(stream.context)

    def cut(self, jpegs: Sequence[PlainJpeg], decoded: Sequence[int], squares: Sequence[int]) -> None:
        """Make each photo's square at its address in `squares`, from its RGB picture at the one in `decoded`."""
        stream, side, count = self._stream, self._preprocessing.side, len(jpegs)
        tables = [self._colours(jpeg.profile) if jpeg.profile else None for jpeg in jpegs]
        geometry = np.array([jpeg.geometry for jpeg in jpegs], np.int64)
        across, down = (geometry[:, Geometry._fields.index(name)] for name in ("across", "down"))
        sizes = 3 * down * (across + side)
        scratch = self._scratch.take(int(sizes.sum()))
        regions = scratch.address + np.cumsum(sizes) - sizes
        colours = [table.address if table else 0 for table in tables]
        # Each row is a `Plan` of resize.cu: five addresses, then the geometry.
        rows = np.column_stack([decoded, colours, regions, regions + 3 * down * across, squares, geometry])
        plans = self._scratch.take(rows.nbytes)
        stream.upload(rows, plans.address)
        grid, cubic = (BLOCKS_A_PHOTO, count), self._preprocessing.interpolation == "bicubic"
        stream.launch(self._upright, grid, THREADS, plans.address, COLOUR_STEP)
        for axis in range(2):
            stream.launch(self._resample, grid, THREADS, plans.address, axis, side, int(cubic))
        stream.wait()
