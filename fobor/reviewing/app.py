"""The page's routes, as a Starlette application, and who may call them."""

import asyncio
import hmac
import json
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fobor.errors import FoborError
from fobor.reviewing import views
from fobor.reviewing.album import SIDES
from fobor.reviewing.answers import Answer
from fobor.reviewing.session import Session
from fobor.serving.http.listening import is_loopback

type Endpoint = Callable[[Request], Awaitable[Response]]

MAX_BODY_BYTES = 2**18
TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
VIEWS = {
    "groups": views.groups,
    "changes": views.changes,
    "knowledge": views.knowledge,
    "points": views.operating_points,
}


@dataclass(frozen=True)
class Order:
    """What the page sends. Each action reads the fields that it needs."""

    token: str = ""
    revision: str = ""
    answers: tuple[str, ...] = ()
    force: bool = False
    accept: float = 0.0


JOBS: dict[str, Callable[[Session, Order], None]] = {
    "more": lambda session, _: session.add_groups(session.scoring),
    "apply": lambda session, order: session.apply(order.answers, order.revision, order.force),
    "undo": lambda session, order: session.undo(order.revision),
    "accept": lambda session, order: session.set_accept(order.accept, order.revision),
}


class Pages:
    """With a `token`, a browser that has given it gets a cookie, which lasts until the server ends."""

    def __init__(self, session: Session, token: str, port: int) -> None:
        self.session, self._token = session, token
        self._cookie = f"fobor-review-{port}", secrets.token_hex(16)
        page = (files("fobor.reviewing") / "page").iterdir()
        self._files = {file.name: file.read_bytes() for file in page if PurePath(file.name).suffix in TYPES}

    def app(self) -> Starlette:
        routes = [
            Route("/api/login", self._guarded(self._login, is_open=True), methods=["POST"]),
            Route("/api/state", self._guarded(self._state)),
            Route("/api/answer", self._guarded(self._answer), methods=["POST"]),
            Route("/api/take-back", self._guarded(self._take_back), methods=["POST"]),
            Route("/api/{name}", self._guarded(self._view)),
            Route("/api/{name}", self._guarded(self._job), methods=["POST"]),
            Route("/photos/{view}/{key}", self._guarded(self._photo)),
            Route("/sheet", self._guarded(self._sheet)),
            Route("/{name:path}", self._guarded(self._file, is_open=True)),
        ]
        return Starlette(routes=routes)

    def _guarded(self, endpoint: Endpoint, is_open: bool = False) -> Endpoint:
        async def guarded(request: Request) -> Response:
            try:
                self._check_caller(request, is_open)
                response = await endpoint(request)
            except HTTPException as error:
                response = _json({"error": error.detail}, error.status_code)
            except (FoborError, OSError) as error:
                response = _json({"error": str(error)}, 409)
            response.headers.update(HEADERS)
            response.headers.setdefault("Cache-Control", "no-store")
            return response

        return guarded

    def _check_caller(self, request: Request, is_open: bool) -> None:
        headers, host = request.headers, request.headers.get("host", "")
        # Another site could otherwise reach this server under a name that it has pointed at the loopback.
        if not (self._token or is_loopback(_host_name(host))):
            raise HTTPException(403, "Without a token, only local names are served. Set FOBOR_TOKEN.")
        is_link = request.url.path == "/" and headers.get("sec-fetch-dest") == "document"
        is_own = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
        if not is_link and not (is_own and headers.get("origin", f"//{host}").partition("//")[2] == host):
            raise HTTPException(403, "Requests from other sites are refused.")
        name, value = self._cookie
        if self._token and not is_open and not _is_same(request.cookies.get(name, ""), value):
            raise HTTPException(401, "This page needs its token.")

    async def _login(self, request: Request) -> Response:
        if not _is_same((await _body(request, Order)).token.strip(), self._token):
            raise HTTPException(
                403, "That is not the token. It is the value of FOBOR_TOKEN where the review was started."
            )
        (response := _json({})).set_cookie(*self._cookie, httponly=True, samesite="strict")
        return response

    async def _file(self, request: Request) -> Response:
        name = request.path_params["name"] or "index.html"
        return Response(_found(self._files.get(name)), media_type=TYPES[PurePath(name).suffix])

    async def _state(self, _request: Request) -> Response:
        return _json(views.state(self.session))

    async def _answer(self, request: Request) -> Response:
        answer = await _body(request, Answer)
        self.session.answer(answer.keys, answer.label)
        return await self._state(request)

    async def _take_back(self, request: Request) -> Response:
        for answer_id in (await _body(request, Order)).answers:
            self.session.answers.take_back(answer_id)
        return await self._state(request)

    async def _view(self, request: Request) -> Response:
        return _json(await self._run(_found(VIEWS.get(request.path_params["name"]))))

    async def _job(self, request: Request) -> Response:
        await self._run(_found(JOBS.get(request.path_params["name"])), await _body(request, Order))
        return await self._state(request)

    async def _sheet(self, _request: Request) -> Response:
        return Response(await self._run(views.sheet), media_type="text/html")

    async def _photo(self, request: Request) -> Response:
        session, key, view = self.session, request.path_params["key"], request.path_params["view"]
        _found(view in SIDES and key.isalnum())
        jpeg = _found(await asyncio.to_thread(session.album.jpeg, key, view, session.site, session.encoder))
        # A key names a photo's pixels, so only a heat map ever changes.
        return Response(
            jpeg, headers={} if view == "heat" else {"Cache-Control": "private, max-age=3600"}, media_type="image/jpeg"
        )

    async def _run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.session.job(work, self.session, *arguments))


def _json(content: object, status: int = 200) -> Response:
    """In ASCII, since a message may name a file whose name is not UTF-8."""
    return Response(json.dumps(content, default=asdict), status, media_type="application/json")


def _found[T](value: T | None) -> T:
    if not value:
        raise HTTPException(404, "There is no such thing in this review.")
    return value


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _host_name(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


async def _body[T](request: Request, kind: type[T]) -> T:
    """A form on another site can't send JSON, and a script there would have to ask first."""
    if request.headers.get("content-type") != "application/json":
        raise HTTPException(415, "Send application/json.")
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The request is over {MAX_BODY_BYTES >> 10} KB.")
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HTTPException(400, f"The request is not valid ({error}).") from None
