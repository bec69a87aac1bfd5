"""The pictures of `fobor explain`: a photo, and patch values laid over it, side by side."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from fobor.bundle.storage import PathLike, check_own_file, replacing
from fobor.errors import FoborError, check
from fobor.inputs.photos.decode import Source
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import WHOLE_FRAME, Preprocessing
from fobor.inputs.photos.worker import Failure
from fobor.runtime.regions import as_grid, as_map, worst_box

SIDE, GAP, CAPTION = 336, 8, 26
MARK = b"Software\0fobor"
# A usual known photo's map stays under 1.
UNFAMILIAR_SCALE, BOXED_ABOVE = (0.55, 1.25), 0.9
# Dark blue through red to yellow.
HEAT = np.array([[20, 20, 90], [120, 30, 130], [225, 70, 50], [255, 235, 90]])


def check_picture_path(path: PathLike | None) -> None:
    if path:
        check(Path(path).suffix.lower() == ".png", f"{path} must end in .png.")
        check_own_file(Path(path), MARK)


def load_one(preprocessing: Preprocessing, photo: Source) -> np.ndarray:
    with DecodePool(1) as pool:
        pixels = next(pool.map(preprocessing.load, [photo]))
    if isinstance(pixels, Failure):
        raise FoborError(
            f"{photo if isinstance(photo, str | os.PathLike) else 'the photo'} can't be read: {pixels.cause}"
        )
    return pixels


def enlarged(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BICUBIC)


def _plane(values: np.ndarray, resampling: Image.Resampling, side: int = SIDE) -> np.ndarray:
    return np.asarray(Image.fromarray(as_grid(values).astype(np.float32)).resize((side, side), resampling))


def heat(photo: Image.Image, values: np.ndarray, scale: tuple[float, float] | None = None) -> Image.Image:
    """One value a patch, coloured from one end of `scale` to the other, or from this photo's lowest to its highest."""
    low, high = scale or (values.min(), values.max())
    levels = _plane((values - low) / (high - low or 1), Image.Resampling.BILINEAR, photo.width)
    colours = np.stack([np.interp(levels, np.linspace(0, 1, len(HEAT)), channel) for channel in HEAT.T], -1)
    return Image.blend(photo.convert("L").convert("RGB"), Image.fromarray(colours.astype(np.uint8)), 0.6)


def unfamiliar(photo: Image.Image, values: np.ndarray) -> Image.Image:
    """A bundle's map on the scale that all its photos share, with a box if some spot is odder than usual."""
    grid = as_map(values)
    drawn = heat(photo, grid.ravel(), UNFAMILIAR_SCALE)
    if grid.max() > BOXED_ABOVE:
        box = np.array(worst_box(grid, WHOLE_FRAME)) * (photo.width - 1)
        ImageDraw.Draw(drawn).rectangle(box.tolist(), outline="white", width=max(1, photo.width // 160))
    return drawn


def spotlight(photo: Image.Image, chosen: np.ndarray) -> Image.Image:
    """The chosen patches as they are, and the rest dimmed."""
    light = 0.2 + 0.8 * _plane(chosen, Image.Resampling.NEAREST)[..., None]
    return Image.fromarray((np.asarray(photo) * light).astype(np.uint8))


def save_panels(panels: Mapping[str, Image.Image], path: PathLike) -> None:
    sheet = Image.new("RGB", (GAP + len(panels) * (SIDE + GAP), SIDE + CAPTION + GAP), "white")
    for index, (caption, panel) in enumerate(panels.items()):
        strip = Image.new("RGB", (SIDE, CAPTION), "white")
        ImageDraw.Draw(strip).text((0, 4), " ".join(caption.split()), "black", ImageFont.load_default(15))
        sheet.paste(strip, (GAP + index * (SIDE + GAP), 0))
        sheet.paste(panel, (GAP + index * (SIDE + GAP), CAPTION))
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", "fobor")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(path)) as file:
        sheet.save(file, "PNG", pnginfo=notes)
