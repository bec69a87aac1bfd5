"""Plain JPEGs on a GPU, by nvImageCodec. Their pixels stay there for the engine."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from fobor.inputs.photos.plain import PlainJpeg
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.runtime.borrowing import Lender
from fobor.runtime.gpu.cuda import Context, Scratch, Stream
from fobor.runtime.gpu.resize import Resizer
from fobor.runtime.pixels import DevicePhoto
from fobor.system.machine import Gpu, usable_cores

WORKERS = 3
# A worker holds full-size pictures of up to this many bytes at once, or this share of the GPU's memory.
GROUP_BYTES, GROUP_SHARE = 2**30, 0.02
# Without it colour is upsampled in blocks, where libjpeg interpolates it.
OPTIONS = ":fancy_upsampling=1"


def import_nvimgcodec() -> Any:
    """Quietly: it would print a line for each file that it refuses, and the workers then word the cause."""
    os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")
    from nvidia import nvimgcodec

    return nvimgcodec


class _Worker:
    def __init__(self, preprocessing: Preprocessing, gpu: Gpu, threads: int) -> None:
        self.preprocessing, self.cuda, codec = preprocessing, Context(gpu.index), import_nvimgcodec()
        self.scratch, self.group_bytes = Scratch(self.cuda), min(GROUP_BYTES, GROUP_SHARE * gpu.memory)
        kinds = codec.BackendKind  # its CPU decoders are left out, since the workers are safer and reduce as they go
        backends = [codec.Backend(kind) for kind in (kinds.HW_GPU_ONLY, kinds.GPU_ONLY, kinds.HYBRID_CPU_GPU)]
        self.params = codec.DecodeParams(apply_exif_orientation=False)  # the resize turns it, as the workers would
        with self.cuda:
            self.stream = Stream(self.cuda)
            self.resizer = Resizer(preprocessing, self.stream, gpu.capability)
            self.decoder = codec.Decoder(gpu.index, threads, backends, OPTIONS)

    def load(self, jpegs: Sequence[PlainJpeg]) -> list[DevicePhoto | None]:
        step = 3 * self.preprocessing.side**2
        photos: list[DevicePhoto | None] = [None] * len(jpegs)
        with self.cuda:
            squares = self.scratch.take(step * len(jpegs))
            for group in self._groups(jpegs):
                for row in self._decode({row: jpegs[row] for row in group}, squares.address, step):
                    reload = partial(self.preprocessing.load, jpegs[row].source)
                    photos[row] = DevicePhoto(self.cuda.index, squares.address + row * step, squares, reload)
        return photos

    def _groups(self, jpegs: Sequence[PlainJpeg]) -> Iterator[range]:
        """A batch of 256 photos of 48 megapixels would take 37 GB at once."""
        first = held = 0
        for row, jpeg in enumerate(jpegs):
            size = 3 * jpeg.geometry.width * jpeg.geometry.height
            if held and held + size > self.group_bytes:
                yield range(first, row)
                first, held = row, 0
            held += size
        yield range(first, len(jpegs))

    def _decode(self, jpegs: dict[int, PlainJpeg], squares: int, step: int) -> list[int]:
        """Write each photo's square at its row of `squares`. Gives the rows that were written."""
        files = {row: data for row, jpeg in jpegs.items() if (data := jpeg.read())}
        if not files:
            return []
        images = self.decoder.decode(list(files.values()), params=self.params, cuda_stream=int(self.stream.handle))
        decoded = {}
        for row, image in zip(files, images, strict=True):
            if image is not None and (address := _address(image.__cuda_array_interface__, jpegs[row])):
                decoded[row] = address
        if decoded:
            self.resizer.cut(
                [jpegs[row] for row in decoded], [*decoded.values()], [squares + row * step for row in decoded]
            )
        self.stream.wait()  # the pictures are freed on return
        return list(decoded)


def _address(array: dict[str, Any], jpeg: PlainJpeg) -> int | None:
    """Where the picture is, if it has the layout that the kernels will read."""
    width, height = jpeg.geometry.width, jpeg.geometry.height
    is_packed = array.get("strides") in (None, (3 * width, 3, 1))
    return array["data"][0] if (array["shape"], array["typestr"]) == ((height, width, 3), "|u1") and is_packed else None


class GpuDecoder:
    """`load` may be called from `workers` threads at once. The GPUs take batches in turn."""

    def __init__(self, preprocessing: Preprocessing, gpus: Sequence[Gpu]) -> None:
        self.preprocessing, self.workers = preprocessing, WORKERS * len(gpus)
        threads = max(1, usable_cores() // self.workers)
        self._workers = Lender(_Worker(preprocessing, gpu, threads) for gpu in [*gpus] * WORKERS)

    def load(self, jpegs: Sequence[PlainJpeg]) -> list[DevicePhoto | None]:
        """None for each photo that the decoder refuses, or whose file has changed."""
        with self._workers.borrow() as worker:
            return worker.load(jpegs)
