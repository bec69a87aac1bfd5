"""TIFF files in their less usual forms load as the picture, or are refused."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from fobor import FoborError
from fobor.inputs.photos.decode import decode, extent
from fobor.inputs.photos.depth import settle
from tests.inputs.photos.files import PICTURE, saved

PIXELS = np.asarray(PICTURE)
TWELVE_BITS = (PIXELS.astype(np.uint32) * 4095 // 255).astype(np.uint16)


def written(*pages, **options):
    with tifffile.TiffWriter(data := io.BytesIO(), **options) as file:
        for pixels, settings in pages:
            file.write(pixels, **({"photometric": "rgb"} | settings))
    return data.getvalue()


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"bigtiff": True}])
@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"rowsperstrip": 10},
        {"tile": (32, 64)},
        {"compression": "zlib", "predictor": True, "rowsperstrip": 10},
        {"compression": "zlib", "tile": (32, 64)},
    ],
)
def test_deep_colour_in_separate_planes(options, storage):
    planes, settings = TWELVE_BITS.transpose(2, 0, 1), {"planarconfig": "separate", **storage}
    stated = written((planes, {**settings, "extratags": [(281, "H", 3, (4095,) * 3)]}), **options)
    np.testing.assert_array_equal(decode(stated, 32, None), PIXELS)
    np.testing.assert_array_equal(decode(stated, 32), PIXELS)
    unstated = written((planes, settings), **options)
    np.testing.assert_array_equal(decode(unstated, 32, settle([extent(unstated)])), PIXELS)


def test_deep_planes_with_alpha_are_turned_upright():
    turned = np.rot90(np.dstack([TWELVE_BITS, np.full(PIXELS.shape[:2], 65_535, np.uint16)]))
    settings = {"planarconfig": "separate", "extrasamples": ["unassalpha"], "extratags": [(274, "H", 1, 6)]}
    np.testing.assert_array_equal(decode(written((turned.transpose(2, 0, 1), settings)), 32, (0, 4096)), PIXELS)


def test_twelve_bits_in_a_16_bit_colour_ppm():
    ppm = b"P6 96 72 65535 " + TWELVE_BITS.astype(">u2").tobytes()
    np.testing.assert_array_equal(decode(ppm, 32, settle([extent(ppm)])), PIXELS)


def test_an_orientation_in_xmp_is_followed():
    turned = PICTURE.transpose(Image.Transpose.ROTATE_90)
    np.testing.assert_array_equal(decode(saved(turned, "TIFF", tiffinfo={700: b'tiff:Orientation="6"'}), 32), PIXELS)


def test_a_thumbnail_in_front_of_the_picture_is_passed_over():
    np.testing.assert_array_equal(decode(written((PIXELS[::8, ::8], {"subfiletype": 1}), (PIXELS, {})), 32), PIXELS)
    np.testing.assert_array_equal(decode(written((PIXELS, {"subfiletype": 1})), 32), PIXELS)


def test_a_cameras_raw_file_is_refused():
    sensor, thumbnail = (TWELVE_BITS[..., 1], {"photometric": "cfa"}), {"subfiletype": 1, "subifds": 1}
    version = {"extratags": [(50706, "B", 4, (1, 4, 0, 0))]}
    canon = bytearray(written((PIXELS, {})))
    canon[4:16] = len(canon).to_bytes(4, "little") + b"CR\2\0\0\0\0\0"
    canon += written((PIXELS, {}))[8:400]
    for data in (
        written((PIXELS[::8, ::8], thumbnail | version), sensor),
        written((PIXELS[::8, ::8], thumbnail), sensor),
        written((PIXELS, version)),
        bytes(canon),
    ):
        with pytest.raises(FoborError, match="raw file"):
            decode(data, 32)
