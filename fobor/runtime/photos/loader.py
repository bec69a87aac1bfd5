"""Photos to framed pixels: in the decode workers, or for plain JPEGs on a GPU's hardware decoder."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from fobor.progress import log
from fobor.runtime.photos.decode import Source
from fobor.runtime.photos.plain import PlainJpeg, load_unless_plain
from fobor.runtime.photos.pool import DecodePool
from fobor.runtime.photos.preprocessing import Preprocessing
from fobor.runtime.photos.worker import Failure
from fobor.runtime.streams import batched, threaded_map

if TYPE_CHECKING:
    from fobor.runtime.photos.nvjpeg import GpuDecoder

# Reading is so quick that with smaller jobs, handing them out is the limit.
READ_AT_ONCE = 32


class Loader:
    def __init__(self, preprocessing: Preprocessing, pool: DecodePool) -> None:
        self.preprocessing, self.pool = preprocessing, pool
        self.decoder: GpuDecoder | None = None

    def use_gpus(self, indices: Sequence[int]) -> None:
        """Decode on these GPUs, if they can."""
        if not indices:
            return
        try:
            from fobor.runtime.photos.nvjpeg import GpuDecoder

            self.decoder = GpuDecoder(self.preprocessing, indices)
        except Exception as error:  # a package, the library, the hardware or Triton's C compiler may be missing
            log.debug("JPEGs are decoded on the CPU: %s", error)

    def map(self, sources: Iterable[Source], batch: int) -> Iterator[np.ndarray | Failure]:
        """Each photo's pixels, in order, for a reader that takes `batch` at a time."""
        if not self.decoder:
            return self.pool.map(self.preprocessing.load, sources, ahead=2 * batch)
        read = self.pool.map(partial(load_unless_plain, self.preprocessing), sources, 2 * batch, READ_AT_ONCE)
        lanes = self.decoder.lanes
        return chain.from_iterable(
            threaded_map(partial(self._finish, self.decoder), batched(read, batch), lanes, lanes)
        )

    def _finish(
        self, decoder: "GpuDecoder", batch: list[np.ndarray | PlainJpeg | Failure]
    ) -> list[np.ndarray | Failure]:
        jpegs = [item for item in batch if isinstance(item, PlainJpeg)]
        pixels = decoder.load(jpegs) if jpegs else None
        loaded = (
            self.pool.map(self.preprocessing.load, [jpeg.data for jpeg in jpegs]) if pixels is None else iter(pixels)
        )
        return [next(loaded) if isinstance(item, PlainJpeg) else item for item in batch]
