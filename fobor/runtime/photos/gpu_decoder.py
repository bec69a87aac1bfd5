"""Plain JPEGs on a GPU's hardware decoder, then framed there with Pillow's arithmetic."""

import ctypes
import weakref
from collections.abc import Sequence
from queue import LifoQueue
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from cuda.pathfinder import load_nvidia_dynamic_lib
from torch import Tensor

from fobor.errors import FoborError, check
from fobor.runtime.photos.plain import PlainJpeg
from fobor.runtime.photos.preprocessing import Preprocessing

LANES = 3
# From nvjpeg.h. Without the flag, colour is upsampled in blocks, where libjpeg interpolates it.
BACKEND_HARDWARE, UPSAMPLING_WITH_INTERPOLATION, OUTPUT_RGBI = 3, 1 << 5, 5
VALUES, PLACES = 64, 32


@triton.jit
def _resample(
    source: tl.tensor,
    target: tl.tensor,
    plans: tl.tensor,
    side: tl.constexpr,
    cubic: tl.constexpr,
    values: tl.constexpr,
    places: tl.constexpr,
) -> None:
    """For each photo [lines, length, 3] -> [side, lines, 3], so that two passes leave it upright."""
    plan = plans + 6 * tl.program_id(2)
    source, target = source + tl.load(plan), target + tl.load(plan + 1)
    lines, length = tl.load(plan + 2).to(tl.int32), tl.load(plan + 3).to(tl.int32)
    scaled, start = tl.load(plan + 4).to(tl.int32), tl.load(plan + 5).to(tl.int32)
    if tl.program_id(1) * values < 3 * lines:
        value = tl.program_id(1) * values + tl.arange(0, values)[:, None]
        place = tl.program_id(0) * places + tl.arange(0, places)[None, :]
        at = start + place
        mirrored = tl.where(at < 0, -1 - at, tl.where(at < scaled, at, 2 * scaled - 1 - at))
        scale = length.to(tl.float32) / scaled
        centre, stretch = (mirrored + 0.5) * scale, tl.maximum(scale, 1.0)
        reach = stretch * (2 if cubic else 1)
        first = tl.maximum((centre - reach + 0.5).to(tl.int32), 0)
        line = source + (tl.minimum(value // 3, lines - 1) * length * 3 + value % 3)
        total, weights = tl.zeros((values, places), tl.float32), tl.zeros((1, places), tl.float32)
        for tap in range((2 * reach).to(tl.int32) + 1):
            pixel = first + tap
            x = tl.abs(pixel + 0.5 - centre) / stretch
            weight = 1 - x
            if cubic:
                weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
            weight = tl.where((x * stretch < reach) & (pixel < length), weight, 0.0)
            total += weight * tl.load(line + 3 * tl.minimum(pixel, length - 1)).to(tl.float32)
            weights += weight
        levels = tl.clamp(total * (1 / weights) + 0.5, 0.0, 255.0).to(tl.uint8)
        tl.store(target + (place * lines * 3 + value), levels, (value < 3 * lines) & (place < side))


def _offsets(sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(sizes) - sizes


def cut(preprocessing: Preprocessing, pixels: Tensor, sizes: Sequence[tuple[int, int]]) -> Tensor:
    """`Preprocessing.cut` of RGB pictures that lie end to end in `pixels`. uint8 [B, side, side, 3]."""
    side, count = preprocessing.side, len(sizes)
    placements = {size: preprocessing.placement(size) for size in set(sizes)}
    scaled, starts = np.array([placements[size] for size in sizes]).transpose(1, 2, 0)
    lengths = np.array(sizes).T
    for axis, lines in enumerate((lengths[1], np.full(count, side))):
        offsets = _offsets(3 * lines * lengths[axis]), _offsets(3 * lines * side)
        plans = torch.from_numpy(np.stack([*offsets, lines, lengths[axis], scaled[axis], starts[axis]], 1))
        source, pixels = pixels, pixels.new_empty(3 * side * int(lines.sum()))
        grid = (triton.cdiv(side, PLACES), triton.cdiv(3 * int(lines.max()), VALUES), count)
        cubic = preprocessing.interpolation == "bicubic"
        _resample[grid](source, pixels, plans.to(pixels.device, non_blocking=True), side, cubic, VALUES, PLACES)
    return pixels.view(count, side, side, 3)


class _Lane:
    """A decoder, and a stream whose short kernels go ahead of the network's."""

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self.library, self.stream = library, torch.cuda.Stream(index, priority=-1)
        self.handle, self.state, self.count = ctypes.c_void_p(), ctypes.c_void_p(), 0
        with torch.cuda.device(index):
            self._call(
                "CreateEx", BACKEND_HARDWARE, None, None, UPSAMPLING_WITH_INTERPOLATION, ctypes.byref(self.handle)
            )
            weakref.finalize(self, _destroy, library, self.handle, self.state).atexit = False
            self._call("JpegStateCreate", self.handle, ctypes.byref(self.state))

    def decode(self, jpegs: Sequence[PlainJpeg]) -> Tensor:
        """The RGB pictures, end to end."""
        files, widths, heights = zip(*jpegs, strict=True)
        count, pitches = len(jpegs), 3 * np.array(widths)
        pixels = torch.empty(int(pitches @ heights), dtype=torch.uint8, device=self.stream.device)
        images = np.zeros((count, 2, 4), np.uint64)  # nvjpegImage_t: four addresses, then four pitches
        images[:, 0, 0], images[:, 1, 0] = pixels.data_ptr() + _offsets(pitches * heights), pitches
        primed, self.count = self.count, 0  # a failure leaves the state to be initialised again
        if count != primed:
            self._call("DecodeBatchedInitialize", self.handle, self.state, count, 1, OUTPUT_RGBI)
        self._call(
            "DecodeBatched",
            self.handle,
            self.state,
            (ctypes.c_char_p * count)(*files),
            (ctypes.c_size_t * count)(*map(len, files)),
            ctypes.c_void_p(images.ctypes.data),
            ctypes.c_void_p(self.stream.cuda_stream),
        )
        self.count = count
        return pixels

    def _call(self, name: str, *arguments: Any) -> None:
        status = getattr(self.library, f"nvjpeg{name}")(*arguments)
        check(status == 0, f"nvjpeg{name} failed with status {status}")


def _destroy(library: ctypes.CDLL, handle: ctypes.c_void_p, state: ctypes.c_void_p) -> None:
    if state:
        library.nvjpegJpegStateDestroy(state)
    library.nvjpegDestroy(handle)


class GpuDecoder:
    """`load` may be called from `lanes` threads at once."""

    def __init__(self, preprocessing: Preprocessing, indices: Sequence[int]) -> None:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
        self.preprocessing, self.lanes = preprocessing, LANES * len(indices)
        self._free: LifoQueue[_Lane] = LifoQueue()
        for index in [*indices] * LANES:
            self._free.put(_Lane(library, index))
        for index in indices:
            with torch.cuda.device(index):  # Triton compiles here, or shows that it can't
                cut(preprocessing, torch.zeros(3, dtype=torch.uint8, device="cuda"), [(1, 1)])

    def load(self, jpegs: Sequence[PlainJpeg]) -> np.ndarray | None:
        """uint8 [B, side, side, 3], or None if the decoder refuses one of them or memory is short."""
        lane = self._free.get()
        try:
            with torch.cuda.device(lane.stream.device), torch.cuda.stream(lane.stream):
                framed = cut(self.preprocessing, lane.decode(jpegs), [(jpeg.width, jpeg.height) for jpeg in jpegs])
                return torch.empty(framed.shape, dtype=torch.uint8, pin_memory=True).copy_(framed).numpy()
        except (FoborError, torch.OutOfMemoryError):
            return None
        finally:
            self._free.put(lane)
