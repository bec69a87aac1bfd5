"""The one definition of preprocessing: how a picture becomes the square of pixels that a graph takes."""

import math
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from fobor.errors import check
from fobor.inputs.photos.decode import Source, decode
from fobor.inputs.photos.depth import SIXTEEN_BITS, Levels

FRAMES = ("crop", "whole")
FILTERS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}
WHOLE_FRAME = (0.0, 0.0, 1.0, 1.0)
MARGIN_SHARE = 1 / 14
# A picture that is this many times as tall as it is wide is shortened first, since widening it could fill the memory.
TALL_STRIP = 100
# How many pixels of the result a filter reaches to each side. Lanczos reaches furthest.
WIDEST_FILTER = 3


def resized(
    image: Image.Image,
    size: tuple[int, int],
    resampling: Image.Resampling,
    box: tuple[float, float, float, float] | None = None,
) -> Image.Image:
    """Resize the part of `image` in `box`: first its width and then its height, as resize.cu and Pillow 12 do.

    Each pass rounds to 8 bits, so the order changes the pixels, and with them the key that a bundle knows a photo by.
    Pillow 13 chooses the order by the picture's shape unless it is given one pass at a time.
    """
    (left, top, right, bottom), (width, height) = box or (0, 0, *image.size), size
    if image.height > TALL_STRIP * image.width and height < image.height:
        image = image.resize((image.width, height), resampling, (0, top, image.width, bottom))
        return image.resize(size, resampling, (left, 0, right, height))
    # The first pass skips the rows that the second will not read. They come back blank, so the box keeps its place.
    reach = WIDEST_FILTER * math.ceil((bottom - top) / height)
    first, end = max(0, int(top) - reach), min(image.height, math.ceil(bottom) + reach)
    rows = image if end - first == image.height else image.crop((0, first, image.width, end))
    narrow = rows.resize((width, rows.height), resampling, (left, 0, right, rows.height))
    narrow = narrow if rows is image else narrow.crop((0, -first, width, image.height - first))
    return narrow.resize(size, resampling, (0, top, width, bottom))


@dataclass(frozen=True)
class Preprocessing:
    """Resize the short edge to `resize` and keep the central `size` pixels; with frame "whole", squeeze it all in.

    `margin` more pixels on every side, mirrored where the photo ends, leave test-time augmentation room to turn it.
    `region` is the part of the photo that counts: left, top, right and bottom, as shares of it.
    `levels` are black and white for photos of more than 8 bits, as training settled them.
    """

    size: int = 224
    resize: int = 224
    interpolation: str = "bicubic"
    frame: str = "crop"
    margin: int = 0
    region: tuple[float, float, float, float] = WHOLE_FRAME
    levels: Levels = SIXTEEN_BITS

    def __post_init__(self) -> None:
        check(self.frame in FRAMES, f'frame is "{self.frame}". Use crop or whole.')
        check(self.interpolation in FILTERS, f'"{self.interpolation}" resizing is not supported.')
        check(0 < self.size <= self.resize <= 4096 and 0 <= self.margin <= self.size, "the input size is impossible.")
        check(not self.levels or -math.inf < self.levels[0] < self.levels[1] < math.inf, "the levels are impossible.")
        left, top, right, bottom = self.region
        check(
            0 <= left < right <= 1 and 0 <= top < bottom <= 1,
            "region needs LEFT,TOP,RIGHT,BOTTOM as shares of the photo, such as 0.25,0,0.75,1.",
        )

    @property
    def side(self) -> int:
        """The side of the square that the graph takes."""
        return self.size + 2 * self.margin

    def with_margin(self) -> Preprocessing:
        """How training photos are kept: with a margin that test-time augmentation can turn into."""
        return replace(self, margin=round(MARGIN_SHARE * self.size))

    def load(self, source: Source) -> np.ndarray:
        """uint8 [side, side, 3]."""
        return self.cut(self.picture(source))

    def picture(self, source: Source, zoom: float = 1) -> Image.Image:
        """The region of the photo, with enough pixels to be cut at `zoom` times the input size."""
        image = decode(source, self.least_side(zoom), self.levels)
        return image if self.region == WHOLE_FRAME else image.crop(self.region_box(image.size))

    def least_side(self, zoom: float = 1) -> float:
        """The pixels that a whole photo needs on its short edge."""
        left, top, right, bottom = self.region
        return zoom * self.resize / min(right - left, bottom - top)

    def region_box(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """The region of a picture of this size, in pixels."""
        (left, top, right, bottom), (width, height) = self.region, size
        x, y = int(left * width), int(top * height)
        return x, y, max(x + 1, round(right * width)), max(y + 1, round(bottom * height))

    def placement(self, size: tuple[int, int]) -> tuple[list[int], list[int]]:
        """The width and height that a picture is resized to, and the square's left and top within those."""
        scaled = [self.size if self.frame == "whole" else self.resize * edge // min(size) for edge in size]
        return scaled, [round((edge - self.size) / 2) - self.margin for edge in scaled]

    def cut(self, image: Image.Image) -> np.ndarray:
        """Only the pixels that are kept get resampled, so a long strip costs no more than a square."""
        scaled, starts = self.placement(image.size)
        (x0, x1), (y0, y1) = [(max(0, at), min(edge, at + self.side)) for at, edge in zip(starts, scaled, strict=True)]
        (width, height), (across, down) = image.size, scaled
        box = (x0 * width / across, y0 * height / down, x1 * width / across, y1 * height / down)
        pixels = np.asarray(resized(image, (x1 - x0, y1 - y0), FILTERS[self.interpolation], box))
        if not self.margin:
            return pixels
        left, top = starts
        return np.pad(
            pixels, ((y0 - top, top + self.side - y1), (x0 - left, left + self.side - x1), (0, 0)), "symmetric"
        )


def inside_margin(size: int, margin: int) -> slice:
    """The rows, or the columns, of a framed photo that are not its margin."""
    return slice(margin, margin + size)
