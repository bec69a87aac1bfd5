"""The small pictures of a report: what the detector saw, and for one that inspects, what it found unfamiliar."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from fobor.analysis import pictures
from fobor.bundle.bundle import UNFAMILIAR, Bundle
from fobor.errors import FoborError
from fobor.inputs.photos.decode import Source
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import inside_margin
from fobor.inputs.photos.worker import Failure
from fobor.inputs.video.files import read_video
from fobor.inputs.video.frames import Frame
from fobor.runtime.engines import open_engines
from fobor.runtime.engines.base import EngineOptions, Graph

SIDE = 128

# A photo's path, or a video's with the number of a frame.
Place = tuple[str, int | None]


def thumbnails(bundle: Bundle, places: Sequence[Place]) -> dict[Place, list[str]]:
    """JPEGs in base 64. A photo that can no longer be read, such as a camera's frame, has none."""
    preprocessing, sources = bundle.manifest.preprocessing, _sources(places, bundle)
    with DecodePool() as pool:
        loaded = zip(sources, pool.map(preprocessing.load, sources.values()), strict=True)
        photos = {place: pixels for place, pixels in loaded if not isinstance(pixels, Failure)}
    inner = inside_margin(preprocessing.size, preprocessing.margin)
    resize = partial(Image.Image.resize, size=(SIDE, SIDE), resample=Image.Resampling.LANCZOS)
    drawn = {place: [resize(Image.fromarray(pixels[inner, inner]))] for place, pixels in photos.items()}
    if bundle.inspects and photos:
        engine = open_engines(Graph.of(bundle, (UNFAMILIAR,)), "cpu", "auto", EngineOptions())[0]
        for both, values in zip(drawn.values(), engine.run(list(photos.values()))[UNFAMILIAR], strict=True):
            both.append(pictures.unfamiliar(both[0], values))
    return {place: list(map(_encoded, drawn.get(place, ()))) for place in places}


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
