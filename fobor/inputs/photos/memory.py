"""How much memory decoding may take, and how much a photo needs, judged from its header."""

import math
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

from PIL import Image

from fobor.errors import FoborError

# The bytes that decoding and the steps after it take for each pixel. `python -m bench.decoding memory` measures them.
OPAQUE, TRANSPARENT, DEEP = 15, 20, 40
# These formats' decoders keep further copies of the picture.
BY_FORMAT = {"WEBP": TRANSPARENT, "AVIF": TRANSPARENT, "JPEG2000": DEEP}
# The bytes that the photo being decoded may use. A pool sets it.
allowance: ContextVar[float] = ContextVar("allowance", default=math.inf)


class NeedsMemoryError(FoborError):
    """A photo needs more than its allowance."""

    def __init__(self, size: tuple[int, int], needed: int) -> None:
        super().__init__(f"its {size[0]}x{size[1]} pixels need {needed / 10**6:.0f} MB to decode")
        self.needed = needed


def check_memory(image: Image.Image, full_size: tuple[int, int], is_deep: bool) -> None:
    """`image` is open and not yet loaded. A JPEG may already be set to decode at less than its `full_size`."""
    by_pixels = DEEP if is_deep else TRANSPARENT if image.has_transparency_data else OPAQUE
    needed = image.width * image.height * max(by_pixels, BY_FORMAT.get(image.format or "", 0))
    if image.info.get("progressive"):  # such a JPEG keeps two bytes for each sample, at any scale
        needed += 2 * len(image.getbands()) * math.prod(full_size)
    if needed > allowance.get():
        raise NeedsMemoryError(full_size, needed)


def default_limit() -> int:
    """Half the memory of the machine, or of the container."""
    import psutil

    totals = [psutil.virtual_memory().total]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):  # control groups of versions 2 and 1
        with suppress(OSError, ValueError):
            totals.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(totals) // 2
