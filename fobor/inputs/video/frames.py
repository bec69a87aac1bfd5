"""Which inputs are videos or cameras, and a decoded frame as the picture that a player shows."""

import os
import re
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fobor.errors import check, require
from fobor.inputs.photos.decode import DRAFT_HEADROOM, MAX_PIXELS

SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".mts",
    ".m2ts",
    ".wmv",
    ".flv",
    ".3gp",
    ".ts",
    ".h264",
    ".h265",
)
ADDRESS = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
DEVICE = re.compile(r"/dev/(video\d+|v4l/.+)")
LOGIN = re.compile(r"[^/?]*@|[^/?:]*:(?!\d+[/?])")
# Some cameras take their password as a parameter.
SECRET = re.compile(r"((?:pass\w*|pwd|pas|token|key|secret|auth\w*)=)[^&;]*", re.IGNORECASE)


class Frame(NamedTuple):
    """`number` counts a source's frames from 0, and `seconds` from its start. `time` is a live frame's, in UTC."""

    path: str
    number: int
    seconds: float
    pixels: np.ndarray
    time: str | None = None


def import_av() -> ModuleType:
    require("video", "av")
    import av

    return av


def is_video_name(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def is_live(source: str) -> bool:
    """Whether it is an RTSP address or a V4L2 device. Any other address is refused."""
    if address := ADDRESS.match(source):
        check(
            address[1].lower() in ("rtsp", "rtsps"),
            f"{public_name(source)} is an address, and only rtsp:// ones are read. Download it, and pass the file.",
        )
    return bool(address or DEVICE.fullmatch(source))


def public_name(source: str) -> str:
    """An address without its user and password, whatever characters those hold."""
    if not (address := ADDRESS.match(source)):
        return source
    rest = source[address.end() :]
    # Where a parameter's secret holds the last @, it goes as a whole. Otherwise all before that @ is the login.
    secret, login = SECRET.search(rest), rest.rfind("@")
    if secret and secret.start() < login and not LOGIN.match(rest):
        return address[0] + SECRET.sub(r"\1***", rest)
    return address[0] + SECRET.sub(r"\1***", rest[login + 1 :])


def picture(frame: Any, aspect: Any, side: float) -> np.ndarray:
    """Upright RGB, from pixels of this `aspect`. Like a large JPEG, it is reduced to a little over `side`."""
    check(frame.width * frame.height <= MAX_PIXELS, f"its frames are over {MAX_PIXELS // 10**6} megapixels")
    width, height = frame.width * float(aspect or 1), frame.height
    scale = min(1, DRAFT_HEADROOM * side / min(width, height))
    size = {"width": max(1, round(width * scale)), "height": max(1, round(height * scale))}
    return np.rot90(frame.to_ndarray(format="rgb24", interpolation="AREA", **size), round(frame.rotation / 90))


def cause_in(error: Exception) -> str:
    """FFmpeg's words alone. Its errors also hold the address, and so the password."""
    return str(getattr(error, "strerror", None) or (type(error).__name__ if hasattr(error, "filename") else error))
