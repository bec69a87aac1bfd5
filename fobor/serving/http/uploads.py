"""The photos in a request. They are only ever bytes: nothing in a request names a file or an address to open."""

from collections.abc import AsyncGenerator

from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

MAX_PHOTOS = 64
HOW_TO_SEND = "Send a photo's bytes as the body, or several photos as the files of a multipart form."


def check_length(request: Request, limit: int, received: int = 0) -> None:
    stated = request.headers.get("content-length", "")
    if max(received, int(stated) if stated.isdecimal() else 0) > limit:
        cause = f"The body is over the limit of {limit / 1e6:g} MB. Send fewer or smaller photos."
        raise HTTPException(413, cause, {"Connection": "close"})


async def read_photos(request: Request, limit: int) -> list[tuple[str | None, bytes]]:
    """Each photo's file name, if it came with one, and its bytes."""
    chunks, received = [], 0
    try:
        async for chunk in request.stream():
            check_length(request, limit, received := received + len(chunk))
            chunks.append(chunk)
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    body = b"".join(chunks)
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        photos = await _files(request, body)
    else:
        photos = [(None, body)] if body else []
    if not photos:
        raise HTTPException(400, f"The request holds no photo. {HOW_TO_SEND}")
    return photos


async def _files(request: Request, body: bytes) -> list[tuple[str | None, bytes]]:
    async def whole() -> AsyncGenerator[bytes]:
        yield body

    parser = MultiPartParser(request.headers, whole(), max_files=MAX_PHOTOS)
    parser.spool_max_size = len(body)  # so that no upload is written to disk
    try:
        form = await parser.parse()
    except (MultiPartException, FormParserError, LookupError, UnicodeError) as error:
        raise HTTPException(400, f"The form can't be read: {str(error).rstrip('.')}. {HOW_TO_SEND}") from None
    return [(part.filename, await part.read()) for _, part in form.multi_items() if isinstance(part, UploadFile)]
