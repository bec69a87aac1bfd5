"""The page's pictures. A photo is asked for by its key, so no request ever names a file."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from fobor.analysis import pictures
from fobor.bundle.bundle import Bundle
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.walk import Walk
from fobor.inputs.photos.worker import Failure
from fobor.runtime.results import DecisionRule
from fobor.system.files import replacing
from fobor.teaching.encoding import BundleEncoder
from fobor.teaching.photos import read_photos
from fobor.teaching.site import Site

SIDES = {"small": 320, "large": 896, "heat": 896}


class Album:
    """A bundle holds no photos. Those that it was taught here are `kept` in a folder, and the rest are in `training`.

    That names models, or folders with the photos. It defaults to the models beside the bundle.
    """

    def __init__(self, bundle: Bundle, kept: Path, training: Sequence[str]) -> None:
        self._preprocessing, self._kept, self._pool = bundle.manifest.preprocessing, kept, DecodePool(2)
        self._pool.start(self._pool.size)
        named = training or [str(path.parent) for path in bundle.folder.parent.glob("*/model.json")]
        models = [path for path in named if Path(path, "model.json").is_file()]
        self._copies = [Path(model, "photos") for model in models]
        paths = list(Walk([path for path in named if path not in models]))
        self._originals = {photo.key: paths[photo.number] for photo in read_photos(paths, self._preprocessing)}

    def close(self) -> None:
        self._pool.close()

    def jpeg(self, key: str, view: str, site: Site, encoder: BundleEncoder) -> bytes | None:
        """None for a photo that is neither the site's nor the bundle's, or that is not to be had."""
        is_given = key in site.numbers or (view != "heat" and key in encoder.support.keys)
        if not is_given or not (picture := self._picture(key, SIDES[view], site)):
            return None
        if view == "heat":
            outputs = encoder.head(site.features([site.photos[site.numbers[key]]]))
            (result,) = DecisionRule(encoder.bundle.manifest)([None], outputs)
            if not (result.map or "patch_map" in outputs):
                return None
            picture = (
                pictures.unfamiliar(picture, result) if result.map else pictures.heat(picture, outputs["patch_map"][0])
            )
        picture.save(jpeg := io.BytesIO(), "JPEG", quality=88)
        return jpeg.getvalue()

    def keep(self, keys: Iterable[str], site: Site) -> None:
        """A site's folders get emptied, and these photos are to be shown for as long as the bundle knows them."""
        self._kept.mkdir(parents=True, exist_ok=True)
        for key in keys:
            if picture := self._picture(key, SIDES["small"], site):
                with replacing(self._kept / f"{key}.jpg") as file:
                    picture.save(file, "JPEG", quality=88)

    def _picture(self, key: str, side: int, site: Site) -> Image.Image | None:
        """The part of the photo that the detector looks at."""
        own = self._preprocessing
        if path := site.file(key) or self._originals.get(key):
            enlarged = replace(own, size=side, resize=min(4096, round(side * own.resize / own.size)), margin=0)
            if not isinstance(pixels := next(self._pool.map(enlarged.load, [path])), Failure):
                return Image.fromarray(pixels)
        copies = [(folder / f"{key}.png", own.with_margin().margin) for folder in self._copies]
        for copy, margin in [(self._kept / f"{key}.jpg", 0), *copies]:
            if copy.is_file():
                with Image.open(copy, formats=["PNG", "JPEG"]) as image:
                    return pictures.seen(np.asarray(image.convert("RGB")), margin, side)
        return None
