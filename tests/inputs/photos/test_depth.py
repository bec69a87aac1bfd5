"""Frames of more than 8 bits load as their 8-bit twins, or fail with the cause."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fobor import FoborError
from fobor.inputs.photos.decode import decode, extent
from fobor.inputs.photos.depth import SIXTEEN_BITS, extent_of, settle
from tests.inputs.photos.files import PICTURE, saved

COLOUR = np.array(PICTURE).astype(np.int64)
COLOUR[:2], COLOUR[2:4] = 0, 255
GREY = COLOUR[..., 0]
DARK = GREY // 8


def png(values):
    """Pillow writes no 16-bit colour."""
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2 if values.ndim == 3 else 0, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def tiff(values, bits=16, order="<", photometric=None, packed=False, more=None):
    data = values.astype(order + "u2").tobytes()
    if bits == 12:
        data = np.packbits(np.unpackbits(values.astype(">u2").reshape(-1, 1).view(np.uint8), axis=1)[:, 4:]).tobytes()
    data, colour = zlib.compress(data) if packed else data, values.ndim == 3
    tags = {256: values.shape[1], 257: len(values), 258: bits, 259: 8 if packed else 1, 273: 8, 277: 1 + 2 * colour}
    tags |= {262: 1 + colour if photometric is None else photometric, 278: len(values), 279: len(data), **(more or {})}
    entries = b"".join(struct.pack(order + "HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags))
    start = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(data))
    return start + data + struct.pack(order + "H", len(tags)) + entries + bytes(4)


def assert_shows(source, levels, twin, within=0):
    assert np.abs(np.asarray(decode(source, 32, levels)) - np.atleast_3d(twin)).max() <= within


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("form", [png, tiff, lambda values: tiff(values, order=">", packed=True)])
@pytest.mark.parametrize("twin", [GREY, COLOUR], ids=["grey", "colour"])
def test_a_sensors_depth_is_settled_once_so_that_a_dark_frame_stays_dark(bits, form, twin):
    bright, dark = (values * (2**bits - 1) // 255 for values in (twin, twin // 8))
    levels = settle([extent(form(bright)), extent(form(dark))])
    assert levels == (0, 2**bits)
    assert_shows(form(bright), levels, twin)
    assert_shows(form(dark), levels, twin // 8)
    assert_shows(dark.astype(np.uint16), levels, twin // 8)


@pytest.mark.parametrize(
    "frame",
    [
        lambda values: png(29_300 + values),
        lambda values: tiff(7000 + values, more={281: 16_383}),
        lambda values: saved(Image.fromarray((values / 8 - 10.5).astype(np.float32)), "TIFF"),
        lambda values: saved(Image.fromarray((values - 1000).astype(np.int32)), "TIFF"),
    ],
)
def test_thermal_frames_fill_their_band(frame):
    levels = settle([extent(frame(GREY)), extent(frame(DARK))])
    assert_shows(frame(DARK), levels, DARK, within=1)
    assert_shows(frame(GREY + 60), levels, (GREY + 60).clip(max=255), within=1)
    with pytest.raises(FoborError, match="the training photos' run from"):
        decode(frame(GREY + 1000), 32, levels)


def test_dead_pixels_and_stray_frames_do_not_widen_the_band():
    frame = 29_300 + GREY
    frame[9, 9], frame[20, 20] = 0, 65_535
    strays = [extent_of(GREY * 257), extent_of(0 * GREY)]
    assert settle([extent_of(frame)] * 10 + strays) == (29_300, 29_556)


@pytest.mark.parametrize("levels", [None, SIXTEEN_BITS, (0, 1024)])
def test_a_file_that_states_or_shows_its_depth_needs_no_levels(levels):
    twelve = GREY * 4095 // 255
    pgm = b"P5 96 72 4095 " + (DARK * 4095 // 255).astype(">u2").tobytes()
    for source in (tiff(twelve, 12), tiff(twelve, 12, ">"), tiff(twelve, more={281: 4095}), png(twelve << 4)):
        assert_shows(source, levels, GREY)
    assert_shows(pgm, levels, DARK, within=1)
    assert_shows(png(DARK * 257), levels, DARK)
    assert_shows(png(COLOUR * 257), levels, COLOUR)
    for order in "<>":
        assert_shows(tiff(65_535 - GREY * 257, order=order, photometric=0), levels, GREY)


def test_a_frame_that_can_not_be_placed_names_the_cause():
    assert extent(saved(PICTURE, "PNG")) is None
    assert settle([]) is settle([extent_of(GREY * 257)]) is None
    for values in (GREY * 4095 // 255, COLOUR * 16_383 // 255, 29_300 + GREY):
        with pytest.raises(FoborError, match="states no bit depth"):
            decode(png(values), 32, None)
        assert_shows(png(values), SIXTEEN_BITS, values >> 8)  # as bundles without levels have always read them
    with pytest.raises(FoborError, match="run from 0 to 16383 and the training photos' run from 0 to 4096"):
        decode(png(GREY * 16_383 // 255), 32, (0, 4096))
