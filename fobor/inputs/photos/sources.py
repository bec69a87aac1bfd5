"""What callers pass as photos: telling one from many, and taking each before the caller can change it."""

import io
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fobor.errors import check
from fobor.inputs.photos.decode import Source, Stored
from fobor.inputs.photos.worker import attempt

CHANNELS = (1, 3, 4)
# File times can be this coarse.
CLOCK_SECONDS = 2
MAX_HELD_BYTES = 64 * 2**20


def as_many(photos: Any) -> Iterable[Source]:
    """One photo, or anything that is neither a photo nor a collection, becomes a list of one."""
    if isinstance(photos, np.ndarray) and photos.dtype.kind in "OUS":  # of paths, or of other photos
        return list(photos.flat)
    if isinstance(photos, np.ndarray | memoryview) or _is_tensor(photos):
        return list(photos) if photos.ndim == 4 else [photos]
    is_one = isinstance(photos, str | bytes | bytearray | os.PathLike | Image.Image | Mapping) or _is_file(photos)
    return [photos] if is_one or not (isinstance(photos, Iterable) or hasattr(photos, "__getitem__")) else photos


def path_of(source: Any) -> str | None:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else None


def plain(source: Any) -> Any:
    """The source in a form that `decode` takes, or a Failure."""
    return source if isinstance(source, str | bytes | Path) else attempt(_plain, source)


def captured(photo: Source, started: float) -> Any:
    """The photo as it is now, since a camera loop refills one buffer, image or file. The loop `started` then."""
    source = plain(photo)
    if isinstance(source, np.ndarray):
        return source.copy()
    if isinstance(source, Image.Image):
        return attempt(_copied, source)
    return _read_if_fresh(source, started - CLOCK_SECONDS) if isinstance(source, str | os.PathLike) else source


def from_bgr(source: Any) -> Any:
    """An array of OpenCV's, whose channels are blue, green, red and perhaps alpha, in the usual order."""
    is_colour = isinstance(source, np.ndarray) and source.ndim == 3 and source.shape[2] in (3, 4)
    return (source[..., ::-1] if source.shape[2] == 3 else source[..., [2, 1, 0, 3]]) if is_colour else source


def _copied(image: Image.Image) -> Stored:
    stored = Stored.of(image)
    return replace(stored, pixels=stored.pixels.copy())


def _read_if_fresh(path: Any, since: float) -> Any:
    """A file that was just written may be written again, or removed. Older ones are left for the workers to read."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if max(status.st_mtime, status.st_ctime) >= since and 0 < status.st_size <= MAX_HELD_BYTES:
            return Path(path).read_bytes()
    return path


def _plain(source: Any) -> Any:
    if _is_tensor(source):
        return _from_tensor(source)
    if isinstance(source, memoryview | bytearray):
        source = np.asarray(source)
    if isinstance(source, np.ndarray):
        return source.tobytes() if source.ndim == 1 and source.dtype == np.uint8 else source  # as cv2.imencode gives
    if not _is_file(source):
        return source
    check(not isinstance(source, io.TextIOBase), 'the file is open as text. Open it with "rb".')
    with suppress(AttributeError, OSError):  # a pipe or a download can't go back
        source.seek(0)
    return bytes(source.read())


def _from_tensor(tensor: Any) -> Any:
    """torchvision's photos have their channels first, and are uint8 or floats from 0 to 1."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        check(
            bool(tensor.min() >= 0 and tensor.max() <= 1),
            "a tensor of floats must run from 0 to 1. Pass the photo before it is normalised.",
        )
        tensor = (255 * tensor.float()).round().byte()
    if tensor.ndim == 3 and tensor.shape[0] in CHANNELS and tensor.shape[2] not in CHANNELS:
        tensor = tensor.permute(1, 2, 0)
    return _plain(tensor.numpy())


def _is_tensor(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_file(source: Any) -> bool:
    return hasattr(source, "read") and hasattr(source, "readline")
