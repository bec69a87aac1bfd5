"""The small pictures of a report: what the detector saw, and for one that inspects, what it found unfamiliar."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fobor.analysis import pictures
from fobor.bundle.bundle import Bundle
from fobor.errors import FoborError
from fobor.inputs.photos.decode import Source
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.worker import Failure
from fobor.inputs.video.files import read_video
from fobor.inputs.video.frames import Frame
from fobor.runtime.detector import Detector

SIDE = 128

# A photo's path, or a video's with the number of a frame.
type Place = tuple[str, int | None]


def thumbnails(bundle: Bundle, places: Sequence[Place]) -> dict[Place, dict[str, Any]]:
    """JPEGs in base 64. A photo that can no longer be read, such as a camera's frame, is left out."""
    preprocessing, sources = bundle.manifest.preprocessing, _sources(places, bundle)
    with DecodePool() as pool:
        photos = {
            place: pictures.seen(pixels, preprocessing.margin, SIDE)
            for place, pixels in zip(sources, pool.map(preprocessing.load, sources.values()), strict=True)
            if not isinstance(pixels, Failure)
        }
    drawn: dict[Place, dict[str, Any]] = {place: {"jpegs": [_encoded(photo)]} for place, photo in photos.items()}
    if bundle.inspects and photos:
        with Detector.load(bundle.folder, device="cpu", where=True) as detector:
            for place, result in zip(photos, detector.predict([sources[place] for place in photos]), strict=True):
                if result.map:
                    drawn[place]["jpegs"].append(_encoded(pictures.unfamiliar(photos[place], result)))
                    drawn[place]["peak"] = pictures.map_caption(result)
    return drawn


def _sources(places: Sequence[Place], bundle: Bundle) -> dict[Place, Source]:
    sources: dict[Place, Source] = {(path, frame): path for path, frame in places if frame is None}
    for video in {path for path, frame in places if frame is not None and Path(path).is_file()}:
        numbers = {frame for path, frame in places if path == video}
        with suppress(FoborError):  # PyAV may not be installed here.
            for item in read_video(video, bundle.manifest.preprocessing.least_side(), only=numbers.__contains__):
                if isinstance(item, Frame):
                    sources[video, item.number] = np.ascontiguousarray(item.pixels)
    return sources


def _encoded(picture: Image.Image) -> str:
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(jpeg.getvalue()).decode()
