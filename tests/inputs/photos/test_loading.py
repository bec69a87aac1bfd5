"""A photo loads as the picture that a viewer shows, or as a clear failure."""

import io
import os
import struct
import zlib
from dataclasses import replace

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from torchvision import transforms

from fobor.inputs.photos.decode import decode
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.worker import Failure
from tests.helpers import photo, shared
from tests.inputs.photos.files import saved
from tests.inputs.photos.treacherous import treacherous

pillow_heif.register_heif_opener()
PREPROCESSING = Preprocessing(32, 32)
CLEAN = photo(0)
GREY = CLEAN.convert("L")
UNDO_ORIENTATION = dict(zip(range(2, 9), (0, 3, 1, 5, 2, 6, 4), strict=True))  # EXIF value -> Image.Transpose


@pytest.fixture(scope="module")
def pool():
    with DecodePool(2) as workers:
        yield workers


@pytest.fixture
def load(pool):
    return lambda source, preprocessing=PREPROCESSING: next(pool.map(preprocessing.load, [source]))


def oriented(value, form):
    exif = Image.Exif()
    exif[0x0112] = value
    return saved(
        CLEAN.transpose(UNDO_ORIENTATION[value]),
        form,
        exif=exif.tobytes(),
        **({"lossless": True} if form == "WEBP" else {}),
    )


def same_pixels():
    """Pairs of a variant and the clean picture that it holds."""
    palette, deep = CLEAN.quantize(), Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
    hidden, laid_over = np.array(CLEAN.convert("RGBA")), np.array(CLEAN)
    hidden[:30, :, 3], laid_over[:30] = 0, 255
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    more = {"save_all": True, "append_images": [photo(1)]}
    yield from ((oriented(value, form), CLEAN) for value in UNDO_ORIENTATION for form in ("PNG", "TIFF", "WEBP"))
    yield from ((saved(CLEAN, form), CLEAN) for form in ("PNG", "BMP", "TIFF", "PPM"))
    yield from ((saved(CLEAN, form, **more), CLEAN) for form in ("PNG", "TIFF"))
    yield saved(CLEAN, "WEBP", lossless=True, **more), CLEAN
    yield saved(palette, "GIF", **more), palette.convert("RGB")
    yield saved(CLEAN, "PNG", icc_profile=srgb), CLEAN
    yield saved(CLEAN, "PNG", icc_profile=b"damaged"), CLEAN
    yield saved(CLEAN.convert("CMYK"), "TIFF"), CLEAN
    yield saved(CLEAN, "JPEG", progressive=True), Image.open(io.BytesIO(saved(CLEAN, "JPEG")))
    yield from ((saved(grey, form), GREY.convert("RGB")) for grey in (GREY, deep) for form in ("PNG", "TIFF"))
    yield saved(Image.fromarray(np.asarray(GREY) / np.float32(255)), "TIFF"), GREY
    yield saved(Image.fromarray(hidden), "PNG"), laid_over
    yield from ((form, laid_over) for form in (hidden, Image.fromarray(hidden)))
    yield Image.open(io.BytesIO(oriented(6, "PNG"))), CLEAN
    yield from ((np.asarray(grey), GREY) for grey in (GREY, deep))


def test_each_variant_of_the_same_pixels_gives_the_same_row(detector, tmp_path):
    for number, (variant, clean) in enumerate(same_pixels()):
        if isinstance(variant, bytes):
            (tmp_path / "named.jpg").write_bytes(variant)
            variant = tmp_path / "named.jpg"
        assert replace(detector.predict(variant)[0], path=None) == detector.predict(clean)[0], number


@pytest.mark.parametrize("form", ["AVIF", "HEIF", "JPEG"])
def test_lossy_formats_come_upright(load, form):
    assert np.abs(load(oriented(6, form)).astype(int) - PREPROCESSING.load(CLEAN)).mean() < 4


@pytest.mark.parametrize("size", [(500, 375), (97, 333), (224, 224), (40, 51)])
@pytest.mark.parametrize("resize", [224, 235])
def test_preprocessing_is_torchvisions(size, resize):
    image = CLEAN.resize(size)
    expected = np.asarray(transforms.CenterCrop(224)(transforms.Resize(resize, Image.BICUBIC)(image))).astype(int)
    for got in (
        Preprocessing(224, resize).load(image),
        Preprocessing(224, resize, margin=16).load(image)[16:-16, 16:-16],
    ):
        assert np.abs(got - expected).max() <= 2  # a level of rounding in each of the two passes
        assert np.abs(got - expected).mean() < 0.05


def test_whole_frame_and_region():
    np.testing.assert_array_equal(
        Preprocessing(32, 32, frame="whole").load(CLEAN), CLEAN.resize((32, 32), Image.BICUBIC)
    )
    np.testing.assert_array_equal(
        Preprocessing(32, 32, region=(0.5, 0, 1, 0.5)).load(CLEAN), PREPROCESSING.load(CLEAN.crop((48, 0, 96, 36)))
    )


@pytest.mark.parametrize("size", [(1, 1), (20_000, 50), (1, 30_000)])
def test_extreme_shapes_load(load, size):
    assert (load(saved(Image.new("RGB", size, "red"), "PNG"), Preprocessing(margin=16)) == (255, 0, 0)).all()


def test_a_large_jpeg_is_decoded_at_reduced_scale():
    data = saved(CLEAN.resize((8000, 6000), Image.BILINEAR), "JPEG")
    assert decode(data, 224).size == (1000, 750)
    assert (
        np.abs(Preprocessing().load(data).astype(int) - Preprocessing().load(Image.open(io.BytesIO(data)))).mean() < 1
    )


def test_what_can_not_be_read_fails_with_its_cause(load, tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    huge = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "dead.jpg").symlink_to(tmp_path / "gone.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")
    causes = {
        tmp_path / "empty.jpg": "empty",
        tmp_path / "dead.jpg": "a link to nothing",
        tmp_path / "gone.jpg": "no such file",
        tmp_path / "pipe.jpg": "not a regular file",
        b"%!PS-Adobe-3.0 EPSF-3.0": "not a JPEG",
        huge: "over the limit of 250 megapixels",
    }
    for source, cause in causes.items():
        assert cause in load(source).cause
    assert "Pass uint8" in load(np.zeros((8, 8, 3))).cause
    assert "is not a photo" in load(None).cause


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "HEIF", "AVIF"])
def test_a_cut_file_is_never_a_picture(load, form):
    data = saved(CLEAN, form)
    assert all(isinstance(load(data[: int(share * len(data))]), Failure) for share in (0.1, 0.5, 0.9))


@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"]),
    st.lists(st.tuples(st.integers(0, 600), st.integers(0, 255)), max_size=8),
)
def test_any_damage_gives_pixels_or_a_cause(pool, form, edits):
    data = bytearray(saved(CLEAN, form))
    for place, value in edits:
        data[place % len(data)] = value
    result = next(pool.map(PREPROCESSING.load, [bytes(data)]))
    assert result.cause if isinstance(result, Failure) else (result.shape, result.dtype) == ((32, 32, 3), np.uint8)


def test_a_crash_or_a_hang_costs_only_that_photo():
    sources = [b"a", b"crash", b"b", *[b"c"] * 9, b"hang", b"d"]
    with DecodePool(2, timeout=1) as workers:
        results = list(workers.map(treacherous, sources))
    assert [None if isinstance(r, Failure) else r for r in results] == [None if len(s) > 1 else s for s in sources]


def test_public_samples(load):
    def picture(*parts):
        return load(shared("data", "formats", *parts), Preprocessing(64, 64)).astype(int)

    for folder in ("mixed", "heic", "tiff"):
        assert all(
            picture(folder, path.name).shape == (64, 64, 3) for path in shared("data", "formats", folder).iterdir()
        )
    assert all(
        np.abs(picture("exif", f"Landscape_{n}.jpg") - picture("exif", "Landscape_1.jpg")).mean() < 3
        for n in range(2, 9)
    )
    for kind in ("minisblack-1c", "rgb-3c"):
        assert np.abs(picture("tiff", f"{kind}-16b.tiff") - picture("tiff", f"{kind}-8b.tiff")).mean() < 2


def test_a_colour_profile_is_applied():
    path = shared("data", "formats", "mixed", "Channel_digital_image_CMYK_color.jpg")
    with Image.open(path) as image:
        expected = ImageCms.profileToProfile(
            image, io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
        assert np.abs(np.asarray(ImageOps.exif_transpose(image).convert("RGB")).astype(int) - expected).mean() > 3
    np.testing.assert_array_equal(decode(path, 10_000), expected)
