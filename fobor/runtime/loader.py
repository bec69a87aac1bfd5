"""Photos to preprocessed pixels: in the decode workers, or for plain JPEGs on the GPUs that will score them."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fobor.inputs.photos.decode import Source
from fobor.inputs.photos.plain import PlainJpeg, load_unless_plain
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.worker import Failure
from fobor.runtime.pixels import DevicePhoto, Pixels
from fobor.system.machine import Gpu, cause_of, gpu_advice
from fobor.system.progress import log

if TYPE_CHECKING:
    from fobor.runtime.gpu.decoder import GpuDecoder

# Reading headers is so quick that with smaller jobs, handing them out is the limit.
READ_AT_ONCE = 32


class Loader:
    """`why_on_cpu` says why the GPU decoder did not start, or has stopped."""

    def __init__(self, preprocessing: Preprocessing, pool: DecodePool) -> None:
        self.preprocessing, self.pool = preprocessing, pool
        self.decoder: GpuDecoder | None = None
        self.why_on_cpu: str | None = None
        self.find_gaps = True
        self._stopping = threading.Lock()

    def use_gpus(self, gpus: Sequence[Gpu], verify: Callable[[list[DevicePhoto], np.ndarray], None]) -> None:
        """Decode on these GPUs, if the decoder starts and passes its self-test. With none, decode in the workers.

        `verify` gets photos on each GPU with a copy of their pixels, and raises if an engine can't take them.
        """
        self.decoder = None
        if not gpus or self.why_on_cpu:
            return
        try:
            from fobor.runtime.gpu.decoder import GpuDecoder
            from fobor.runtime.gpu.decoder_self_test import DecoderSelfTest

            decoder, self_test = GpuDecoder(self.preprocessing, gpus), DecoderSelfTest(self.preprocessing)
            for photos in {batch[0].device: batch for batch in self_test.verify(decoder)}.values():
                verify(photos, self_test.download(photos))
            self.find_gaps, self.decoder = not self_test.is_safe_with_gaps(decoder), decoder
        except ImportError as error:
            self._stop(f"{error}. {gpu_advice()}")
        except Exception as error:  # native libraries raise every kind of error
            self._stop(cause_of(error))

    def load(self, sources: list[Source]) -> list[Pixels | Failure]:
        """Each photo's pixels, in order. Several threads may call this at once."""
        if not self.decoder:
            return list(self.pool.map(self.preprocessing.load, sources))
        batch = list(
            self.pool.map(partial(load_unless_plain, self.preprocessing, self.find_gaps), sources, READ_AT_ONCE)
        )
        jpegs = [item for item in batch if isinstance(item, PlainJpeg)]
        photos = self._decode(jpegs)
        refused = [jpeg.source for jpeg, photo in zip(jpegs, photos, strict=True) if not photo]
        by_workers = self.pool.map(self.preprocessing.load, refused)
        loaded = (photo or next(by_workers) for photo in photos)
        return [next(loaded) if isinstance(item, PlainJpeg) else item for item in batch]

    def _decode(self, jpegs: list[PlainJpeg]) -> Sequence[DevicePhoto | None]:
        try:
            if jpegs and (decoder := self.decoder):
                return decoder.load(jpegs)
        except Exception as error:
            self._stop(cause_of(error))
        return [None] * len(jpegs)

    def _stop(self, cause: str) -> None:
        with self._stopping:
            if not self.why_on_cpu:
                log.warning("JPEGs are decoded on the CPU, since the GPU decoder can't be used: %s", cause)
            self.decoder, self.why_on_cpu = None, self.why_on_cpu or cause
