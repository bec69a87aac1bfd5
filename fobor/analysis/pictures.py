"""The pictures in explanations and reports: a photo, and values of its patches laid over it."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from fobor.errors import FoborError
from fobor.inputs.photos.decode import Source
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import WHOLE_FRAME, Preprocessing, inside_margin
from fobor.inputs.photos.worker import Failure
from fobor.runtime.regions import as_grid, worst_box
from fobor.runtime.results import Result
from fobor.system.files import PathLike, replacing

SIDE, GAP, CAPTION = 336, 8, 26
MARK = b"Software\0fobor"
# The least range of values that a map's colours cover. A usual known photo's map stays under 1, and so looks dark.
LEAST_RANGE = (0.55, 1.25)
# Dark blue through red to yellow.
HEAT = np.array([[20, 20, 90], [120, 30, 130], [225, 70, 50], [255, 235, 90]])


def load_one(preprocessing: Preprocessing, photo: Source) -> np.ndarray:
    with DecodePool(1) as pool:
        pixels = next(pool.map(preprocessing.load, [photo]))
    if isinstance(pixels, Failure):
        raise FoborError(
            f"{photo if isinstance(photo, str | os.PathLike) else 'the photo'} can't be read: {pixels.cause}"
        )
    return pixels


def seen(pixels: np.ndarray, margin: int = 0, side: int = SIDE) -> Image.Image:
    """What the detector looks at, which is the loaded pixels without their margin."""
    inner = inside_margin(len(pixels) - 2 * margin, margin)
    return Image.fromarray(pixels[inner, inner]).resize((side, side), Image.Resampling.LANCZOS)


def caption(verdict: str, label: str, classes: int) -> str:
    """The verdict in words. A photo that is turned away must not seem to belong to the class that it is closest to."""
    if verdict == "known":
        return f"known: {label}"
    if verdict == "review":
        return f'review: it may be "{label}"'
    return f'unknown: closest to "{label}"' if classes > 1 else f'unknown: not "{label}"'


def _plane(values: np.ndarray, resampling: Image.Resampling, side: int = SIDE) -> np.ndarray:
    return np.asarray(Image.fromarray(as_grid(values).astype(np.float32)).resize((side, side), resampling))


def heat(photo: Image.Image, values: np.ndarray, scale: tuple[float, float] | None = None) -> Image.Image:
    """One value a patch, coloured from one end of `scale` to the other, or from this photo's lowest to its highest."""
    low, high = scale or (values.min(), values.max())
    levels = _plane((values - low) / (high - low or 1), Image.Resampling.BILINEAR, photo.width)
    colours = np.stack([np.interp(levels, np.linspace(0, 1, len(HEAT)), channel) for channel in HEAT.T], -1)
    return Image.blend(photo.convert("L").convert("RGB"), Image.fromarray(colours.astype(np.uint8)), 0.6)


def unfamiliar(photo: Image.Image, result: Result) -> Image.Image:
    """The result's map, with a box around the worst region unless the photo passed.

    The colours stretch to the map's peak, so that a gross defect keeps its shape and is not one flat yellow.
    """
    grid = np.array(result.map)
    drawn = heat(photo, grid.ravel(), (LEAST_RANGE[0], max(LEAST_RANGE[1], grid.max())))
    if result.verdict != "known":
        box = np.array(worst_box(grid, WHOLE_FRAME)) * (photo.width - 1)
        ImageDraw.Draw(drawn).rectangle(box.tolist(), outline="white", width=max(1, photo.width // 160))
    return drawn


def map_caption(result: Result) -> str:
    return f"peak {np.max(result.map or 0):.1f} (usual is under 1)"


def spotlight(photo: Image.Image, chosen: np.ndarray) -> Image.Image:
    """The chosen patches as they are, and the rest dimmed."""
    light = 0.2 + 0.8 * _plane(chosen, Image.Resampling.NEAREST)[..., None]
    return Image.fromarray((np.asarray(photo) * light).astype(np.uint8))


def save_panels(panels: Mapping[str, Image.Image], path: PathLike) -> None:
    sheet = Image.new("RGB", (GAP + len(panels) * (SIDE + GAP), SIDE + CAPTION + GAP), "white")
    for index, (title, panel) in enumerate(panels.items()):
        strip = Image.new("RGB", (SIDE, CAPTION), "white")
        ImageDraw.Draw(strip).text((0, 4), " ".join(title.split()), "black", ImageFont.load_default(15))
        sheet.paste(strip, (GAP + index * (SIDE + GAP), 0))
        sheet.paste(panel, (GAP + index * (SIDE + GAP), CAPTION))
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", "fobor")
    with replacing(Path(path)) as file:
        sheet.save(file, "PNG", pnginfo=notes)
