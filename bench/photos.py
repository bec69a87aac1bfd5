"""Generated photos of made-up classes, for timing and for tests. They need no torch."""

from PIL import Image

from fobor.analysis.speed import synthetic_photo


def class_photo(label: int, number: int, width: int = 500, height: int = 375) -> Image.Image:
    """Photos of one label share most of their pattern."""
    return Image.blend(
        synthetic_photo(label, width, height), synthetic_photo(10_000 + 997 * label + number, width, height), 0.3
    )
