"""Test-time augmentation against torchvision."""

from dataclasses import replace

import pytest
import torch
from torchvision.transforms import functional as TF

from fobor.network.views import Augmentation, Views, draw_views

UNCHANGED = Augmentation(0, 1, 0, 0, False, 0, 0, 0, 0)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, lambda x: x),
        ({"flip": True}, TF.hflip),
        ({"degrees": 90}, lambda x: TF.rotate(x, 90)),
        ({"brightness": -0.2}, lambda x: TF.adjust_brightness(x, 0.8)),
        ({"contrast": 0.2}, lambda x: TF.adjust_contrast(x, 1.2)),
        ({"saturation": 0.1}, lambda x: TF.adjust_saturation(x, 1.1)),
    ],
)
def test_a_view_does_what_torchvision_does(change, expected):
    photos = torch.rand(2, 3, 20, 20)
    views = Views((replace(UNCHANGED, **change),), 16, 2)(255 * photos).unflatten(0, (2, 2)) / 255
    torch.testing.assert_close(views[:, 0], photos[..., 2:18, 2:18])
    torch.testing.assert_close(views[:, 1], expected(photos[..., 2:18, 2:18]), atol=2e-3, rtol=0)


def test_views_repeat_for_a_seed():
    assert draw_views(3) == draw_views(3) != draw_views(4)
