"""The endpoint's routes, as a Starlette application."""

import asyncio
import hmac
import ipaddress
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import msgspec
import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fobor.errors import FoborError
from fobor.runtime.detector import Detector
from fobor.runtime.results import Result
from fobor.serving.drift import DriftMonitor
from fobor.serving.http.description import describe
from fobor.serving.http.uploads import check_length, read_photos
from fobor.system.progress import log

REFRESH_SECONDS = 0.5
UPLOAD_SECONDS = 60

Endpoint = Callable[[Request], Awaitable[Response]]


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class Service:
    """`waiting` counts the photos that have been let in and not yet answered, and an upload as one."""

    def __init__(self, detector: Detector, token: str | None, max_bytes: int, max_queue: int) -> None:
        self.detector, self.token, self.max_bytes, self.max_queue = detector, token, max_bytes, max_queue
        self.waiting, self.drift, self.registry = 0, DriftMonitor(live=True), prometheus.CollectorRegistry()
        own: dict[str, Any] = {"namespace": "fobor", "registry": self.registry}
        self._verdicts = prometheus.Counter("photos", "Photos scored, by verdict.", ["verdict"], **own)
        self._refusals = prometheus.Counter("refusals", "Requests refused, by status.", ["status"], **own)
        self._seconds = prometheus.Histogram("request_seconds", "From a request's start to its results.", **own)
        self._reloads = prometheus.Counter("bundle_changes", "Times that a changed bundle was taken up.", **own)
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "waiting_photos": ("Photos that have not been answered yet.", lambda: self.waiting),
            "threshold": ("The bundle's threshold.", lambda: self.detector.threshold),
            "drift": ("1 if recent photos have drifted, which `fobor teach` mends.", lambda: bool(self.drift.alarm)),
            "rejected_share": ("The share of recent photos that were unknown.", lambda: self.drift.rejected),
        }
        for name, (meaning, read) in gauges.items():
            prometheus.Gauge(name, meaning, **own).set_function(read)
        prometheus.ProcessCollector(registry=self.registry)

    def app(self) -> Starlette:
        routes = [
            Route("/predict", self._guarded(self._predict), methods=["POST"]),
            Route("/health", self._health),
            Route("/metrics", self._guarded(self._metrics)),
            Route("/openapi.json", self._description),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: self._refuse}, lifespan=self._following)

    async def _predict(self, request: Request) -> Response:
        started = time.perf_counter()
        check_length(request, self.max_bytes)
        if self.waiting >= self.max_queue:
            raise HTTPException(503, "Too many photos are waiting. Try again shortly.", {"Retry-After": "1"})
        self.waiting += (held := 1)
        try:
            names, photos = zip(
                *await asyncio.wait_for(read_photos(request, self.max_bytes), UPLOAD_SECONDS), strict=True
            )
            self.waiting += (held := len(photos)) - 1
            results = await self._score(photos)
        except TimeoutError:
            raise HTTPException(408, f"The body took over {UPLOAD_SECONDS} s.", {"Connection": "close"}) from None
        finally:
            self.waiting -= held
        self._seconds.observe(time.perf_counter() - started)
        return _json({"results": [replace(result, path=name) for name, result in zip(names, results, strict=True)]})

    async def _score(self, photos: tuple[bytes, ...]) -> list[Result]:
        futures = self.detector.submit(photos)
        results = []
        try:
            for scored in await asyncio.gather(*map(asyncio.wrap_future, futures)):
                results += self.detector.results(scored)
                self.drift.observe(scored)
        except FoborError as error:
            log.error("%s", error)
            raise HTTPException(500, "The engine has failed. The server's log says why.") from None
        for result in results:
            self._verdicts.labels(result.verdict).inc()
        return results

    async def _health(self, _request: Request) -> Response:
        return _json({"status": "ok"})

    async def _metrics(self, _request: Request) -> Response:
        return Response(prometheus.generate_latest(self.registry), media_type="text/plain; version=0.0.4")

    async def _description(self, _request: Request) -> Response:
        return _json(describe(bool(self.token)))

    def _guarded(self, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            if self.token:
                scheme, _, given = request.headers.get("authorization", "").partition(" ")
                if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.token.encode()):
                    raise HTTPException(
                        401, "Send the header Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"}
                    )
            elif not _is_local(request.headers.get("host", "localhost")):
                # A web page could otherwise reach this server under a name that it has pointed at the loopback.
                raise HTTPException(403, "Without a token, only local names are served. Set FOBOR_TOKEN.")
            return await endpoint(request)

        return guarded

    async def _refuse(self, _request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        self._refusals.labels(error.status_code).inc()
        response = _json({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response

    @asynccontextmanager
    async def _following(self, _app: Starlette) -> AsyncIterator[None]:
        """Take up the bundle's changes. The new engines load beside the old ones, which go on serving meanwhile."""

        async def follow() -> None:
            while True:
                await asyncio.sleep(REFRESH_SECONDS)
                if await asyncio.to_thread(self.detector.refresh):
                    self._reloads.inc()

        task = asyncio.create_task(follow())
        yield
        task.cancel()


def _is_local(authority: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{authority}").hostname or "")
    return False
