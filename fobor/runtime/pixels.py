"""A preprocessed photo, which lies in host memory or on a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class DevicePhoto:
    """uint8 [side, side, 3] at `address` on the GPU numbered `device`. The pixels stay there while `owner` lives.

    `reload` decodes the photo again on the CPU, which works even after the GPU has failed.
    """

    device: int
    address: int
    owner: object
    reload: Callable[[], np.ndarray]


type Pixels = np.ndarray | DevicePhoto


def device_of(photos: Sequence[Pixels]) -> int | None:
    """The GPU that holds the first of these photos to lie on one, or None if all are on the host."""
    return next((photo.device for photo in photos if isinstance(photo, DevicePhoto)), None)


def on_host(photos: Sequence[Pixels]) -> list[np.ndarray]:
    return [photo.reload() if isinstance(photo, DevicePhoto) else photo for photo in photos]
