"""A pool with a memory limit refuses what would not fit, and goes on with the rest."""

import sys

import numpy as np
import pytest
from PIL import Image

from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing
from tests.inputs.photos.files import PICTURE, saved
from tests.inputs.photos.treacherous import greedy, load_with_allowance

LOAD = Preprocessing(32, 32).load


@pytest.fixture(scope="module")
def pool():
    with DecodePool(4) as workers:
        workers.memory_limit = 40 * 10**6
        yield workers


def test_too_many_pixels_are_refused_but_a_jpeg_counts_at_its_reduced_scale(pool):
    large = Image.new("L", (2000, 1500), 77)
    png, jpeg = pool.map(LOAD, [saved(large, "PNG"), saved(large, "JPEG")])
    assert png.cause.startswith("its 2000x1500 pixels need 45 MB to decode, and the limit is 40 MB.")
    assert (jpeg == 77).all()


def test_deep_and_progressive_photos_count_for_more(pool):
    deep = saved(Image.fromarray(np.zeros((1000, 1200), np.uint16)), "PNG")
    progressive = saved(Image.new("CMYK", (2500, 2000)), "JPEG", progressive=True)
    assert [failure.cause.split(" need ")[1][:5] for failure in pool.map(LOAD, [deep, progressive])] == [
        "48 MB",
        "41 MB",
    ]


def test_a_large_photo_takes_the_shares_of_several_workers(pool):
    photos = [saved(Image.new("LA", (1000, height)), "PNG") for height in (500, 600, 2000)]
    assert list(pool.map(load_with_allowance, photos * 3, at_once=1)) == [10**7, 2 * 10**7, 4 * 10**7] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_decoder_that_needs_more_than_the_header_shows_is_stopped(pool):
    assert next(pool.map(greedy, [b"any"])).cause == "not enough memory to decode it"
    assert (next(pool.map(LOAD, [saved(PICTURE, "PNG")])) == LOAD(PICTURE)).all()
