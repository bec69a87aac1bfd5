"""A photo's pixels decide. Metadata that a viewer ignores is ignored, and colour that it follows is followed."""

import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin, TiffImagePlugin

from fobor.inputs.photos.decode import decode
from fobor.inputs.photos.worker import Failure, attempt
from tests.helpers import run_python
from tests.inputs.photos.files import PICTURE, saved

pillow_heif.register_heif_opener()
TURNED = PICTURE.transpose(Image.Transpose.ROTATE_90)


def shown(data):
    return attempt(lambda source: np.asarray(decode(source, 1000)).astype(int), data)


def exif_with(tag, kind, count, value):
    """Orientation 6, and a tag of the wrong type."""
    entries = struct.pack("<HHI4s", 274, 3, 1, b"\6") + struct.pack("<HHI4s", tag, kind, count, value)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)


def with_segment(jpeg, marker, content):
    return jpeg[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(content) + 2) + content + jpeg[2:]


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "entry", [(282, 2, 3, b"72"), (296, 2, 2, b"2"), (305, 3, 1, b"\1"), (34665, 4, 1, b"\xff" * 4)]
)
def test_a_mistyped_tag_does_not_hide_the_orientation(form, entry):
    expected = np.rot90(shown(saved(TURNED, form)), -1)
    np.testing.assert_array_equal(shown(saved(TURNED, form, exif=exif_with(*entry))), expected)


def test_odd_metadata_leaves_the_picture_as_it_is(tmp_path):
    history, note, tags = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo(), TiffImagePlugin.ImageFileDirectory_v2()
    history.add_itxt("XML:com.adobe.xmp", "edited " * 200_000, zip=True)
    note.add_text("Raw profile type exif", "\n\n\nnot hex")
    tags[700], tags.tagtype[700], tags[34675], tags.tagtype[34675] = "text", 2, 5, 3
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(1_200_000)
    jpeg, progressive = saved(PICTURE, "JPEG"), saved(PICTURE, "JPEG", progressive=True)
    lossless = [
        saved(PICTURE, "WEBP", lossless=True, exif=b"camera 4"),
        saved(PICTURE, "PNG", exif=b"Exif\0\0camera 4"),
        saved(TURNED, "PNG", pnginfo=history, exif=exif_with(305, 2, 2, b"x")),
        saved(PICTURE, "PNG", icc_profile=profile),
        saved(PICTURE, "PNG", pnginfo=note),
        saved(PICTURE, "PNG", pnginfo=note).replace(b"not hex", b"bad CRC"),
        saved(PICTURE, "TIFF", tiffinfo=tags),
    ]
    lossy = [jpeg[:-2], jpeg[:-1], progressive[:-2], jpeg + b"a video follows"]
    lossy += [with_segment(jpeg, *segment) for segment in ((0xE0, b"JFIF"), (0xE2, b"ICC_PROFILE\0"), (0xEE, b"Adobe"))]
    for number, data in enumerate(lossless + lossy):
        (tmp_path / "photo").write_bytes(data)
        expected = np.asarray(PICTURE) if data in lossless else shown(jpeg)
        np.testing.assert_array_equal(shown(tmp_path / "photo"), expected, str(number))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_a_jpeg_that_lacks_more_than_its_end_mark_is_refused(options):
    jpeg = saved(PICTURE, "JPEG", **options)
    scans = [at for at in range(len(jpeg)) if jpeg[at : at + 2] in (b"\xff\xda", b"\xff\xc4", b"\xff\xd0")]
    cuts = [*range(20, len(jpeg) - 12, 7), *scans]
    assert [length for length in cuts if not isinstance(shown(jpeg[:length]), Failure)] == []


@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "expected"),
    [
        (1, 13, (200, 50, 50), (200, 50, 50)),
        (12, 13, (200, 100, 50), (215, 93, 31)),  # Display P3
        (1, 8, (55, 55, 55), (128, 128, 128)),  # linear light
        (9, 16, (148, 148, 148), (255, 255, 255)),  # PQ's reference white
        (9, 18, (97, 97, 97), (101, 101, 101)),  # HLG's grey card
    ],
)
def test_colour_codes_are_followed(primaries, transfer, stored, expected):
    image = Image.new("RGB", (64, 64), stored)
    codes = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 6}
    avif = saved(image, "AVIF").replace(b"nclx\0\1\0\x0d", b"nclx" + struct.pack(">HH", primaries, transfer))
    for data in (saved(image, "HEIF", save_nclx_profile=True, full_range_flag=1, **codes), avif):
        assert np.abs(shown(data) - expected).max() <= 4


def test_without_the_heic_packages_only_heic_is_lost(tmp_path):
    for name in ("a.heic", "a.webp"):
        PICTURE.save(tmp_path / name)
    code = """
import sys; sys.modules["pillow_heif"] = sys.modules["pi_heif"] = None
from fobor.inputs.photos.decode import decode
print(decode("a.webp", 9).size); decode("a.heic", 9)
"""
    ran = run_python(code, cwd=tmp_path)
    assert (ran.stdout, "HEIC needs: pip install pillow-heif" in ran.stderr) == ("(96, 72)\n", True)
