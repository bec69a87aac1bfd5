"""A bundle knows a photo by a hash of its resized pixels, so those must not change with the version of Pillow."""

import hashlib

import numpy as np
import pytest

from fobor.inputs.photos.jobs import keyed_pixels, random_crop
from fobor.inputs.photos.preprocessing import Preprocessing


def noise(width, height):
    return np.frombuffer(hashlib.shake_128(b"photo").digest(height * width * 3), np.uint8).reshape(height, width, 3)


# These are the keys that commit 0ec47de gave under Pillow 12.3.
@pytest.mark.parametrize(
    ("width", "height", "frame", "key"),
    [
        (720, 1280, "crop", "22f7f13e4fb16e74fd045068b83f5aa4"),
        (720, 1280, "whole", "b4ffc71201e945b9fdbd53181848ae48"),
        (1280, 720, "crop", "671f73b041a6238c911868db7bc02725"),
        (1280, 720, "whole", "f26453ae30611fc26b8f1bd3fa60e5e7"),
        (90, 160, "whole", "16cae04034846951a19a7b6f417248c1"),
        (20, 3000, "whole", "364fb62a48b49eb62bb5b20765146d9c"),
    ],
)
def test_a_photo_keeps_its_stored_key(width, height, frame, key):
    assert keyed_pixels(Preprocessing(frame=frame), noise(width, height))[0] == key


def test_a_training_crop_keeps_its_stored_pixels():
    assert hashlib.sha256(random_crop(Preprocessing(), 0.5, "s", noise(720, 1280))).hexdigest()[:8] == "73ce09f2"
