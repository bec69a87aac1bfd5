"""Which inputs are video files or cameras, and how to name one without giving its password away."""

import os
import re
from types import ModuleType

from fobor.errors import check, require
from fobor.inputs.photos.walk import is_photo_name

CONTAINERS = "3g2 3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv ts vob webm wmv"
RAW_STREAMS = "264 265 h264 h265 hevc m2v mjpeg mjpg y4m"
SUFFIXES = tuple(f".{suffix}" for suffix in f"{CONTAINERS} {RAW_STREAMS}".split())

DEVICE = re.compile(r"/dev/(video\d+|v4l/.+)")
CAMERA = re.compile(r"(rtsp|http)s?://[^/]", re.IGNORECASE)
# How an address starts, also with a slip such as rtsp:/ or rtsp//. One letter before a colon is a Windows drive.
SCHEME = re.compile(r"[\s'\"]*([a-z][a-z0-9+.-]+:+[/\\]+|(rtsp|http)s?(:|;?//))", re.IGNORECASE)
LOGIN = re.compile(r"[^/?]*@|[^/?:]*:(?!\d+[/?])")
# Some cameras take their password as a parameter.
SECRET = re.compile(r"((?:pass\w*|pwd?|pas|token|key|secret|auth\w*)=)[^&;]*", re.IGNORECASE)


def import_av() -> ModuleType:
    """PyAV is optional and slow to import, so it is loaded only once there is video to read."""
    require("video", "av")
    import av

    return av


def is_video_name(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def is_live(source: str) -> bool:
    """Whether it is a camera's address or a V4L2 device. Any other address, or a mistyped one, is refused."""
    is_camera = bool(DEVICE.fullmatch(source) or (CAMERA.match(source) and not is_photo_name(source)))
    check(
        is_camera or not _is_address(source),
        f"{public_name(source)} is no file, and no address that fobor reads. A camera's address has the form "
        "rtsp://USER:PASSWORD@HOST/PATH, or starts with rtsps://, http:// or https://. Download anything else first.",
    )
    return is_camera


def public_name(source: str) -> str:
    """An address without its user and password, whatever characters those hold. A path is left as it is."""
    if not _is_address(source):
        return source
    start = scheme.end() if (scheme := SCHEME.match(source)) else 0
    rest = source[start:]
    # All before the last @ is the login, unless that @ is part of a secret parameter.
    secret, login_end = SECRET.search(rest), rest.rfind("@")
    if not (secret and secret.start() < login_end and not LOGIN.match(rest)):
        rest = rest[login_end + 1 :]
    # A port that is not a number is a password whose @ was forgotten.
    return source[:start] + re.sub(r"^([^/?:\[]*):(?!\d+([/?]|$)).*", r"\1:***", SECRET.sub(r"\1***", rest))


def _is_address(source: str) -> bool:
    has_login = "@" in source[2:].partition(":")[2]
    return bool(SCHEME.match(source) or has_login or SECRET.search(source.partition("?")[2])) and not os.path.lexists(
        source
    )
