"""The small pictures of a report: what the detector saw, and for one that inspects, what it found unfamiliar."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from fobor.analysis import pictures
from fobor.bundle.bundle import Bundle
from fobor.errors import FoborError
from fobor.inputs.photos.boxes import Box, cut_out
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.inputs.photos.worker import Failure
from fobor.inputs.video.files import read_video
from fobor.inputs.video.frames import Frame
from fobor.runtime.detector import Detector

SIDE = 128

# A photo's path, or a video's with the number of a frame, and the box of an item or a region there.
type Place = tuple[str, int | None, Box | None]


def thumbnails(bundle: Bundle, places: Sequence[Place]) -> dict[Place, dict[str, Any]]:
    """JPEGs in base 64. A photo that can no longer be read, such as a camera's frame, is left out."""
    preprocessing = bundle.manifest.preprocessing
    with DecodePool() as pool:
        sources = _sources(places, preprocessing, pool)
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


def _sources(places: Sequence[Place], preprocessing: Preprocessing, pool: DecodePool) -> dict[Place, Any]:
    sources: dict[Place, Any] = {
        (path, frame, box): cut_out(path, [box], preprocessing, pool)[0] if box else path
        for path, frame, box in places
        if frame is None
    }
    for video in {path for path, frame, _ in places if frame is not None and Path(path).is_file()}:
        numbers, side = {frame for path, frame, _ in places if path == video}, preprocessing.least_side()
        with suppress(FoborError):  # PyAV may not be installed here.
            for frame in read_video(video, side, only=numbers.__contains__):
                for place in places:
                    if isinstance(frame, Frame) and place[:2] == (video, frame.number):
                        sources[place] = frame.crops([place[2]], side)[0] if place[2] else frame.pixels
    return sources


def _encoded(picture: Image.Image) -> str:
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(jpeg.getvalue()).decode()
