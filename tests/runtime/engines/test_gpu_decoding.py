"""Decoding on a GPU gives the picture that the workers give, and leaves anything unusual to them.

Tests that take `gpu` run on the stand-ins, and again on the real GPU where there is one.
"""

import io
import os
from dataclasses import replace
from itertools import batched, chain

import numpy as np
import pytest
from PIL import ExifTags, Image

from bench.photos import class_photo
from fobor.inputs.photos.plain import END_OF_IMAGE, PlainJpeg, load_unless_plain
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.worker import attempt
from fobor.runtime.loader import Loader
from fobor.runtime.pixels import DevicePhoto
from fobor.system.machine import gpus
from fobor.system.streams import threaded_map
from tests.helpers import shared
from tests.runtime.engines.standins.driver import CARD

pytest.importorskip("cuda.bindings")
from fobor.runtime.gpu import decoder as gpu_decoder
from fobor.runtime.gpu import resize as gpu_resize
from fobor.runtime.gpu.cuda import Gatherer
from fobor.runtime.gpu.decoder_self_test import swapped_profile


def jpeg(size=(500, 375), mode="RGB", form="JPEG", turn=None, **options):
    if turn:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = turn
    file, small = io.BytesIO(), [min(edge, 700) for edge in size]
    class_photo(1, 1, *small).resize(size, Image.Resampling.NEAREST).convert(mode).save(file, form, **options)
    return file.getvalue()


def as_a_phone_writes():
    """No JFIF marker, a thumbnail before the pixels, and a second picture and a video after them."""
    data = jpeg(form="MPO", save_all=True, append_images=[Image.new("RGB", (64, 48))], comment=jpeg((16, 12)))
    assert data[2:4] == b"\xff\xe0"
    return data[:6] + b"NONE" + data[10:] + b"a video"


def write(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [str(folder / name) for name in files]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    files = {f"{size} {kind}": jpeg(size, subsampling=kind) for size in ((333, 417), (250, 231)) for kind in range(3)}
    files |= {f"turned {turn}": jpeg((901, 683), turn=turn) for turn in range(1, 9)}
    files |= {
        "1080p": jpeg((1920, 1080), subsampling="4:2:2"),
        "progressive": jpeg(progressive=True),
        "profiled": jpeg(icc_profile=swapped_profile()),
        "damaged profile": jpeg(icc_profile=b"no profile"),
        "grey": jpeg(mode="L"),
        "strip": jpeg((2000, 230)),
        "phone": as_a_phone_writes(),
    }
    return write(tmp_path_factory.mktemp("plain"), files)


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    files = {
        "cmyk": jpeg(mode="CMYK"),
        "rgb": jpeg(keep_rgb=True),
        "tiny": jpeg((60, 40)),
        "png": jpeg(form="PNG"),
        "empty": b"",
        "cut short": jpeg()[:-900],
        "cut and closed": jpeg()[:-900] + END_OF_IMAGE,
    }
    return [*write(tmp_path_factory.mktemp("unusual"), files), "no such file"]


@pytest.fixture(scope="module")
def pool():
    with DecodePool(1) as workers:
        yield workers


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "real":
        pytest.importorskip("nvidia.nvimgcodec")
        return gpus()[0]
    request.getfixturevalue("codec")
    return CARD


def started(pool, gpu=CARD, preprocessing=None):
    loader = Loader(preprocessing or Preprocessing(), pool)
    loader.use_gpus([gpu], lambda *_: None)
    return loader


def errors_on_the_gpu(loader, sources, batch=5):
    """The mean and the largest difference from the workers' pixels, of whichever photo is worst."""
    assert loader.decoder, loader.why_on_cpu
    photos = list(loaded(loader, sources, batch))
    assert [source for source, photo in zip(sources, photos, strict=True) if not isinstance(photo, DevicePhoto)] == []
    got = Gatherer(0, loader.preprocessing.side).download(photos).astype(int)
    error = np.abs(got - [loader.preprocessing.load(source) for source in sources])
    return error.mean((1, 2, 3)).max(), error.max()


def loaded(loader, sources, batch):
    """On several threads at once, as the batcher has it."""
    return chain.from_iterable(threaded_map(loader.load, map(list, batched(sources, batch, strict=False)), 2, 2))


def assert_as_the_workers_give(loader, paths, got):
    for path, pixels in zip(paths, got, strict=True):
        np.testing.assert_equal(pixels, attempt(loader.preprocessing.load, path))


@pytest.mark.parametrize("capability", ["7.5", "8.7", "9.0", "12.0"])
def test_the_kernels_compile_for_real_gpus(capability):
    assert b".text.resample" in gpu_resize.compiled(capability)


def test_only_plain_jpegs_are_left_for_the_gpu(plain, unusual):
    def is_left(path):
        return isinstance(attempt(lambda source: load_unless_plain(Preprocessing(), True, source), path), PlainJpeg)

    assert list(filter(is_left, plain + unusual)) == plain


@pytest.mark.parametrize(
    "preprocessing",
    [
        Preprocessing(),
        Preprocessing(224, 256, "bilinear", margin=16),
        Preprocessing(frame="whole", margin=16),
        Preprocessing(96, 96, region=(0.1, 0.3, 0.7, 0.95)),
    ],
    ids=["default", "bilinear", "whole", "region"],
)
def test_the_gpu_gives_the_workers_picture(pool, gpu, plain, preprocessing):
    mean, largest = errors_on_the_gpu(started(pool, gpu, preprocessing), [*plain, jpeg()])
    assert mean < 0.6
    assert largest <= 8


def test_it_takes_48_megapixels(pool, gpu):
    mean, largest = errors_on_the_gpu(started(pool, gpu), [jpeg((8064, 6048), turn=6)])
    assert mean < 0.6
    assert largest <= 8


def test_it_turns_real_photos_as_the_workers_do(pool, gpu):
    mean, largest = errors_on_the_gpu(started(pool, gpu), sorted(map(str, shared("data/formats/exif").glob("*.jpg"))))
    assert mean < 0.6
    assert largest <= 8


def test_unusual_photos_keep_their_places_and_the_workers_results(pool, gpu, plain, unusual):
    loader = started(pool, gpu)
    got = list(loaded(loader, [path for pair in zip(plain, unusual, strict=False) for path in pair], 5))
    assert all(isinstance(photo, DevicePhoto) for photo in got[::2])
    for path, photo in zip(unusual, got[1::2], strict=True):
        if isinstance(photo, DevicePhoto):  # a decoder that fills a gap as libjpeg does may keep that photo
            assert path.endswith("cut and closed")
            assert errors_on_the_gpu(loader, [path])[1] <= 8
        else:
            assert_as_the_workers_give(loader, [path], [photo])


def test_only_so_many_full_size_pictures_are_held_at_once(pool, codec, plain, monkeypatch):
    monkeypatch.setattr(gpu_decoder, "GROUP_BYTES", 7 * 10**6)
    assert errors_on_the_gpu(started(pool), plain, batch=64)[1] <= 8
    assert 6 * 10**6 < codec.most_bytes <= 7 * 10**6


def test_a_long_run_reuses_its_device_memory(pool, codec, driver, plain):
    loader = started(pool)
    blocks = [len(driver.blocks) for _ in loaded(loader, plain[:2] * 60, 4)]
    assert max(blocks) - blocks[0] < 20, "the run has 30 batches"


def test_the_workers_take_a_photo_that_is_refused_misshapen_or_replaced(pool, codec, plain, tmp_path):
    loader = started(pool)
    for spoil in (lambda *_: None, lambda _, pixels: pixels[1:]):
        codec.spoil = spoil
        assert_as_the_workers_give(loader, plain[:3], loaded(loader, plain[:3], 2))
    codec.spoil = lambda _, pixels: pixels
    padding = bytes(2**20)  # a large file is read again when its turn comes
    (path,) = write(tmp_path, {"a.jpg": jpeg(turn=3) + padding})
    described = load_unless_plain(loader.preprocessing, True, path)
    assert loader.decoder.load([described]) != [None]
    write(tmp_path, {"a.jpg": jpeg(turn=1) + padding})
    os.utime(path, (0, 0))
    assert loader.decoder.load([described]) == [None]


def crash(*_):
    raise RuntimeError("CUDA Runtime failure")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda _, pixels: pixels[..., ::-1].copy(), "fails its self-test"),
        (lambda _, pixels: pixels // 2 if len(pixels) > 1000 else pixels, "that is large"),
        (lambda *_: None, "decodes no JPEG"),
        (crash, "RuntimeError: CUDA Runtime failure"),
    ],
)
def test_a_decoder_that_fails_its_self_test_is_not_used_and_that_is_said_once(pool, codec, plain, spoil, cause, caplog):
    codec.spoil = spoil
    loader = started(pool)
    loader.use_gpus([CARD], lambda *_: None)
    assert_as_the_workers_give(loader, plain[:2], loaded(loader, plain[:2], 2))
    assert caplog.text.count("decoded on the CPU") == caplog.text.count(cause) == 1


def test_the_self_test_notices_colour_that_is_upsampled_in_blocks(pool, codec, monkeypatch):
    monkeypatch.setattr(gpu_decoder, "OPTIONS", ":fancy_upsampling=0")
    assert "that is 4:2:0" in started(pool).why_on_cpu


def test_a_decoder_that_can_not_start_names_what_to_install(pool, codec, cards, monkeypatch, caplog):
    monkeypatch.setattr(gpu_decoder, "import_nvimgcodec", lambda: __import__("nvidia_absent"))
    cards[0] = replace(CARD, cuda=12)
    assert not started(pool).decoder
    assert 'pip install ".[gpu-cuda12]"' in caplog.text


def test_a_decoder_that_fails_in_a_run_loses_no_photo(pool, codec, plain, caplog):
    loader = started(pool)
    codec.spoil = crash
    assert_as_the_workers_give(loader, plain[:6], loaded(loader, plain[:6], 2))
    assert caplog.text.count("decoded on the CPU") == 1


def test_a_decoder_that_leaves_old_pixels_in_a_gap_is_given_no_such_file(pool, codec, unusual):
    assert not started(pool).find_gaps

    def stale(data, _pixels):
        pixels = np.array(Image.open(io.BytesIO(data)).convert("RGB"))
        pixels[(pixels == 128).all((1, 2))] = 7
        return pixels

    codec.spoil = stale
    loader, cut = started(pool), [path for path in unusual if path.endswith("cut and closed")]
    assert loader.decoder
    sources = [*cut, jpeg((4000, 3000))]  # searching the second for a gap would cost as much as decoding it
    assert_as_the_workers_give(loader, sources, loaded(loader, sources, 1))
