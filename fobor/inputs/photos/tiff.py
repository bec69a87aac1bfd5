"""The kinds of TIFF file that Pillow alone would misread."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, TiffTags
from PIL.TiffImagePlugin import MM, OPEN_INFO, ImageFileDirectory_v2, TiffImageFile

from fobor.errors import FoborError

Tag = ExifTags.Base
# The tags that a colour plane shares with the whole picture, and those that say where its data lies.
SIZE_TAGS = (Tag.ImageWidth, Tag.ImageLength, Tag.RowsPerStrip, Tag.TileWidth, Tag.TileLength)
SHARED_TAGS = (*SIZE_TAGS, Tag.Compression, Tag.Predictor)
DATA_TAGS = (Tag.StripOffsets, Tag.StripByteCounts, Tag.TileOffsets, Tag.TileByteCounts)

# Pillow lists these deep greys only in little-endian order.
OPEN_INFO.setdefault((MM, 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))
OPEN_INFO.setdefault((MM, 1, (1,), 1, (12,), ()), ("I;16", "I;12"))


class Tiff(TiffImageFile):
    """A TIFF file, open at its first picture that is not a thumbnail. It loads as stored, not turned upright."""

    def __init__(self, file: Any) -> None:
        if isinstance(file, io.BytesIO):
            file.seek(0)
        super().__init__(file)
        assert self.fp
        self.fp.seek(8)  # Canon marks its raw files here, and other makers keep the sensor's data in a sub-picture
        is_raw = self.fp.read(3) == b"CR\2" or (self._is_thumbnail() and Tag.SubIFDs in self.tag_v2)
        if is_raw or Tag.DNGVersion in self.tag_v2:
            self.close()
            raise FoborError("a camera's raw file, of which only a preview can be read. Export it as JPEG or TIFF.")
        with suppress(EOFError):
            while self._is_thumbnail():
                self.seek(self.tell() + 1)
        self.orientation: Any = None
        with suppress(Exception):  # Pillow raises every kind of error on damaged EXIF and XMP
            self.orientation = self.tag_v2.get(Tag.Orientation) or super().getexif().get(Tag.Orientation)

    def getexif(self) -> Image.Exif:
        """Pillow would give up on a file whose EXIF or XMP is damaged, so it is shown none."""
        return Image.Exif()

    def deep_planes(self) -> np.ndarray | None:
        """The pixels of 16-bit colour that is stored one channel after another, or None for any other picture.

        Pillow keeps only their high bytes. It does read 16-bit grey, so each plane is given to it as a grey file.
        """
        tags = self.tag_v2
        if tags.get(Tag.PlanarConfiguration) != 2 or self.mode[:3] != "RGB" or tags[Tag.BitsPerSample][0] != 16:
            return None
        assert self.fp
        self.fp.seek(0)
        data = self.fp.read()
        return np.dstack([self._plane(data, channel) for channel in range(len(self.mode))])

    def _plane(self, data: bytes, channel: int) -> np.ndarray:
        start = self.tag_v2.prefix + (b"\0*\0\0\0\x08" if self.tag_v2.prefix == MM else b"*\0\x08\0\0\0")
        grey = ImageFileDirectory_v2(start)
        grey.update({Tag.BitsPerSample: 16, Tag.PhotometricInterpretation: 1})
        grey.update({tag: self.tag_v2[tag] for tag in SHARED_TAGS if tag in self.tag_v2})
        for tag in filter(self.tag_v2.__contains__, DATA_TAGS):
            count = len(self.tag_v2[tag]) // self.tag_v2[Tag.SamplesPerPixel]
            grey.tagtype[tag], grey[tag] = TiffTags.LONG, self.tag_v2[tag][channel * count : (channel + 1) * count]
        # The old file follows the new tags. Pillow moves the offsets of strips to match, but not those of tiles.
        if Tag.TileOffsets in grey:
            shift = len(start + grey.tobytes(len(start)))
            grey[Tag.TileOffsets] = tuple(offset + shift for offset in grey[Tag.TileOffsets])
        return np.asarray(TiffImageFile(io.BytesIO(start + grey.tobytes(len(start)) + data)), np.uint16)

    def _is_thumbnail(self) -> bool:
        return self.tag_v2.get(Tag.NewSubfileType) == 1 or self.tag_v2.get(Tag.SubfileType) == 2
