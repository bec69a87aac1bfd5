"""The photos in a request. They are only ever bytes: nothing in a request names a file or an address to open."""

import asyncio
import base64
import codecs
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from fobor.errors import FoborError
from fobor.inputs.photos.boxes import Box, as_box
from fobor.serving.http.connections import UPLOAD_SECONDS, Transfer

MAX_PHOTOS, MAX_BOXES = 64, 128
# All the bodies that are arriving or being scored share this much memory, or twice the largest allowed if that is more.
ROOM_BYTES = 192_000_000
# Where JSON may hold photos. These are the names that clients of other model servers use.
JSON_KEYS = ("photos", "photo", "images", "image", "instances", "inputs", "b64")
MAX_JSON_VALUES = 10_000
HOW_TO_SEND = (
    'Send a photo\'s bytes as the body, several as the files of a multipart form, or JSON: {"photos": ["BASE64"]}.'
)

# A photo's file name, if it came with one, and its bytes.
type Upload = tuple[str | None, bytes]


def busy(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again shortly.", {"Retry-After": "1"})


class Uploads:
    """Reads bodies within the limits on size, time and shared memory. When memory runs out, the slowest is refused."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self._room, self.held_bytes = max_bytes, max(ROOM_BYTES, 2 * max_bytes), 0
        self._arriving: dict[Transfer, asyncio.Timeout] = {}

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[tuple[list[Upload], list[Box] | None]]:
        """The request's photos, whose memory is counted until the block ends, and its boxes if it has any."""
        stated, transfer = request.headers.get("content-length", ""), Transfer()
        self._check_size(int(stated) if stated.isdecimal() else 0)
        try:
            yield await _photos_in(request, await self._body(request, transfer))
        finally:
            self.held_bytes -= transfer.size

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            cause = f"The body is over the limit of {self.max_bytes / 1e6:g} MB. Send fewer or smaller photos."
            raise HTTPException(413, cause)

    async def _body(self, request: Request, transfer: Transfer) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(UPLOAD_SECONDS) as self._arriving[transfer]:
                async for chunk in request.stream():
                    body += chunk
                    self._count(transfer, len(chunk))
                    self._check_size(len(body))
            return bytes(body)
        except ClientDisconnect:
            raise HTTPException(400, "The body was cut short.") from None
        except TimeoutError:
            if transfer not in self._arriving:
                raise busy("The server has no memory left for uploads.") from None
            raise HTTPException(408, f"The body took over {UPLOAD_SECONDS} s.", {"Connection": "close"}) from None
        finally:
            self._arriving.pop(transfer, None)
            body.clear()  # an exception's traceback would keep it

    def _count(self, transfer: Transfer, size: int) -> None:
        """Make room for `size` more bytes of this body, by ending the time of the slowest. That may be this one."""
        while transfer in self._arriving and self.held_bytes + size > self._room:
            now = time.monotonic()
            slowest = min(self._arriving, key=lambda each: each.speed(now))
            self.held_bytes, slowest.size = self.held_bytes - slowest.size, 0
            if not (timeout := self._arriving.pop(slowest)).expired():
                timeout.reschedule(0)
        if transfer not in self._arriving:
            raise TimeoutError
        transfer.size += size
        self.held_bytes += size


async def _photos_in(request: Request, body: bytes) -> tuple[list[Upload], list[Box] | None]:
    listed = None
    try:
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            photos, listed = await _from_form(request, body)
        elif re.match(rb"(\xef\xbb\xbf)?\s*[\[{]", body):  # no photo starts so, and clients often name the wrong type
            photos, listed = _from_json(body)
        else:
            photos = [(None, body)] if body else []
        listed = request.query_params.getlist("box") or listed
        boxes = None if listed is None else list(map(as_box, listed))
    except FoborError as error:
        raise HTTPException(400, f"A box can't be read: {error}") from None
    except (MultiPartException, ValueError, LookupError, TypeError, msgspec.DecodeError, RecursionError) as error:
        raise HTTPException(400, f"The body can't be read: {str(error).rstrip('.')}. {HOW_TO_SEND}") from None
    if not 1 <= len(photos) <= MAX_PHOTOS:
        raise HTTPException(400, f"The request holds {len(photos)} photos, and needs 1 to {MAX_PHOTOS}. {HOW_TO_SEND}")
    if boxes is not None and (len(photos) > 1 or len(boxes) > MAX_BOXES):
        raise HTTPException(400, f"A request with boxes needs one photo, and at most {MAX_BOXES} boxes.")
    return photos, boxes


class _FormParser(MultiPartParser):
    """Starlette's parser takes a form that stops early for a whole one."""

    has_ended = False

    def on_end(self) -> None:
        self.has_ended = True


async def _from_form(request: Request, body: bytes) -> tuple[list[Upload], Any]:
    async def whole() -> AsyncGenerator[bytes]:
        yield body

    parser = _FormParser(request.headers, whole(), max_files=MAX_PHOTOS)
    parser.spool_max_size = len(body)  # so that no upload is written to disk
    form = await parser.parse()
    if not parser.has_ended:
        raise ValueError("the form ends before its closing boundary")
    photos = [(part.filename, await part.read()) for _, part in form.multi_items() if isinstance(part, UploadFile)]
    return photos, _json(text.encode()) if isinstance(text := form.get("boxes"), str) else None


def _from_json(body: bytes) -> tuple[list[Upload], Any]:
    value = _json(body)
    return [(None, photo) for photo in _decoded(value)], value.get("boxes") if isinstance(value, dict) else None


def _json(body: bytes) -> Any:
    if body.count(b",") > MAX_JSON_VALUES:  # parsed, many small values would take far more memory than their text
        raise ValueError(f"its JSON has over {MAX_JSON_VALUES} values")
    return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))


def _decoded(value: object) -> Iterator[bytes]:
    """Base64 comes with either alphabet, with or without padding and line breaks, and bare or as a data: URL."""
    match value:
        case list():
            for item in value:
                yield from _decoded(item)
        case dict() if keys := [key for key in value if key in JSON_KEYS]:
            yield from _decoded([value[key] for key in keys])
        case str():
            text = value.partition(",")[2] if value.startswith("data:") else value
            digits = text.encode().translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
            yield base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
        case _:
            raise ValueError(f"a photo must be base64 text, under one of the keys {', '.join(JSON_KEYS)}")
