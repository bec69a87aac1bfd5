"""Decoding on a GPU gives the picture that the workers give, and leaves anything unusual to them."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

import fobor
from bench.seeded import class_photo
from fobor.runtime.photos.loader import Loader
from fobor.runtime.photos.plain import PlainJpeg, load_unless_plain
from fobor.runtime.photos.pool import DecodePool
from fobor.runtime.photos.preprocessing import Preprocessing
from fobor.runtime.photos.worker import attempt


def jpeg(size=(500, 375), mode="RGB", form="JPEG", **options):
    file = io.BytesIO()
    class_photo(1, 1, *size).convert(mode).save(file, form, **options)
    return file.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [str(folder / name) for name in files]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = [(500, 375), (333, 417), (150, 131), (1200, 660)]
    files = {f"{size} {kind}": jpeg(size, subsampling=kind) for size in sizes for kind in range(3)}
    return write(tmp_path_factory.mktemp("plain"), files)


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    files = {
        "turned": jpeg(exif=turned),
        "profiled": jpeg(icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()),
        "progressive": jpeg(progressive=True),
        "grey": jpeg(mode="L"),
        "cmyk": jpeg(mode="CMYK"),
        "rgb": jpeg(keep_rgb=True),
        "large": jpeg((900, 672)),
        "strip": jpeg((900, 200)),
        "png": jpeg(form="PNG"),
        "cut short": jpeg()[:-900],
        "cut and closed": jpeg()[:-900] + b"\xff\xd9",
    }
    return [*write(tmp_path_factory.mktemp("unusual"), files), "no such file"]


@pytest.fixture
def loader():
    with DecodePool(2) as pool:
        yield Loader(Preprocessing(), pool)


def assert_as_the_workers_give(loader, paths, got):
    for path, pixels in zip(paths, got, strict=True):
        np.testing.assert_equal(pixels, attempt(loader.preprocessing.load, path))


def test_only_plain_jpegs_are_left_for_the_gpu(plain, unusual):
    def is_left(path, **preprocessing):
        return isinstance(
            attempt(lambda source: load_unless_plain(Preprocessing(**preprocessing), source), path), PlainJpeg
        )

    assert all(map(is_left, plain))
    assert not list(filter(is_left, unusual))
    assert not is_left(plain[0], region=(0, 0, 0.5, 1))


def test_the_workers_take_over_a_batch_that_the_gpu_refuses(loader, plain, unusual):
    loader.decoder = SimpleNamespace(lanes=2, load=lambda _jpegs: None)
    paths = [path for pair in zip(plain, unusual, strict=True) for path in pair]
    assert_as_the_workers_give(loader, paths, loader.map(paths, 5))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "preprocessing",
    [
        Preprocessing(),
        Preprocessing(margin=16),
        Preprocessing(224, 256, "bilinear"),
        Preprocessing(frame="whole", margin=16),
    ],
)
def test_the_gpu_frames_as_pillow_does(preprocessing):
    from fobor.runtime.photos.nvjpeg import cut

    pictures = [class_photo(2, 2, *size) for size in ((500, 375), (301, 555), (150, 131), (224, 224))]
    pixels = torch.from_numpy(np.concatenate([np.ravel(picture) for picture in pictures])).cuda()
    got = cut(preprocessing, pixels, [picture.size for picture in pictures]).cpu().numpy()
    error = np.abs(got.astype(int) - [preprocessing.cut(picture) for picture in pictures])
    assert error.max() <= 1
    assert error.mean() < 0.01


@pytest.mark.gpu
def test_the_gpu_gives_the_same_picture(loader, plain, unusual):
    loader.use_gpus([0])
    if not loader.decoder:
        pytest.skip("nvJPEG is not installed, or the GPU has no JPEG decoder")
    assert loader.decoder.load([load_unless_plain(loader.preprocessing, path) for path in plain]) is not None
    got = list(loader.map([path for pair in zip(plain, unusual, strict=True) for path in pair], 5))
    assert_as_the_workers_give(loader, unusual, got[1::2])
    error = np.abs(np.array(got[::2], int) - [loader.preprocessing.load(path) for path in plain])
    assert error.max() <= 2
    assert error.mean() < 0.01


@pytest.mark.gpu
def test_a_detector_gives_the_same_labels_with_either_decoder(seeded_bundle, tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in range(70)]
    for number, path in enumerate(paths):
        class_photo(number % 3, number, 42, 32).save(path, quality=95)
    labels = []
    for throughput in (False, True):
        folder = seeded_bundle("fp16", True).folder
        with fobor.Detector.load(folder, device="cuda", engine="pytorch", throughput=throughput, workers=2) as detector:
            labels.append([result.label for result in detector.predict(paths)])
    assert labels[0] == labels[1]
    assert None not in labels[0]
