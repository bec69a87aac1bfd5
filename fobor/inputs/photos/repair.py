"""A second try for a JPEG or PNG whose pixels are whole, but whose metadata or ending Pillow refuses."""

import io
import random
import re
import struct
import zlib
from contextlib import suppress
from typing import Any

from PIL import Image

from fobor.errors import check

PNG_START, JPEG_START, JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
MAX_PROFILE_BYTES = 32 * 2**20
START_OF_SCAN, ADOBE, COMMENT = 0xDA, 0xEE, 0xFE
MID_GREY = (128, 128, 128)


def without_metadata(data: bytes) -> tuple[bytes, dict[str, Any]]:
    """A JPEG or PNG file with only what its pixels need, and separately its EXIF and colour profile."""
    return _bare_png(data) if data.startswith(PNG_START) else _bare_jpeg(data)


def _bare_png(data: bytes) -> tuple[bytes, dict[str, Any]]:
    kept, info, at = [PNG_START], {}, len(PNG_START)
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        chunk = data[at : (at := at + length + 12)]
        if kind in PIXEL_CHUNKS:
            kept.append(chunk)
        elif kind == b"eXIf":
            info["exif"] = chunk[8:-4]
        elif kind == b"iCCP":
            with suppress(zlib.error):
                packed = chunk[8:-4].partition(b"\0")[2][1:]
                info["icc_profile"] = zlib.decompressobj().decompress(packed, MAX_PROFILE_BYTES)
    return b"".join(kept), info


def _bare_jpeg(data: bytes) -> tuple[bytes, dict[str, Any]]:
    kept, info, at = [JPEG_START], {"exif": b"", "icc_profile": b""}, len(JPEG_START)
    while at + 4 <= len(data) and data[at] == 0xFF and (marker := data[at + 1]) != START_OF_SCAN:
        segment = data[at : (at := at + 2 + int.from_bytes(data[at + 2 : at + 4], "big"))]
        if segment.startswith(b"Exif\0\0", 4):
            info["exif"] = info["exif"] or segment[4:]
        elif segment.startswith(b"ICC_PROFILE\0", 4):
            info["icc_profile"] += segment[18:]
        elif not (0xE0 <= marker <= 0xEF or marker == COMMENT) or (marker == ADOBE and len(segment) >= 16):
            kept.append(segment)  # Adobe's segment says how the colours are coded
    return b"".join([*kept, data[at:]]), info


def with_end_mark(jpeg: bytes) -> bytes:
    """A JPEG that lacks only its last two bytes, made whole. One that lacks picture data is refused.

    libjpeg pads missing data without a word. But it ignores what follows a whole picture, so junk put there changes
    the pixels only of one that was cut short.
    """
    whole = jpeg.removesuffix(b"\xff")
    junk = [b"", *(bytes(random.Random(seed).choices(range(255), k=256)) for seed in range(2))]
    seen = set()
    for extra in junk:
        with Image.open(io.BytesIO(whole + extra + JPEG_END), formats=["JPEG"]) as image:
            seen.add(zlib.crc32(image.tobytes()))
            channels = len(image.getbands())
            corner = image.crop((image.width - 1, image.height - 1, *image.size)).convert("RGB").getpixel((0, 0))
    # A cut at a restart marker swallows the junk, and leaves the rest grey.
    check(len(seen) == 1 and corner != MID_GREY and _coefficients(whole) >= 64 * channels, "it is cut short")
    return whole + JPEG_END


def _coefficients(jpeg: bytes) -> int:
    """How many of a block's coefficients, over all channels, some scan gives to the last bit."""
    count = 0
    for scan in re.finditer(rb"\xff\xda\0[\x08-\x0e]([\x01-\x04])", jpeg):
        channels = scan[1][0]
        first, last, bits = struct.unpack_from("3B", jpeg, scan.end() + 2 * channels)
        count += 0 if bits & 15 else channels * (last - first + 1)
    return count
