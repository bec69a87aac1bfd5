"""The endpoint's routes, as a Starlette application."""

import asyncio
import hmac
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
from fobor.inputs.photos.boxes import Box
from fobor.runtime.detector import RETRY_SECONDS, Detector
from fobor.serving.drift import DriftMonitor
from fobor.serving.http.description import Answer, Health, Refusal, describe
from fobor.serving.http.listening import is_loopback
from fobor.serving.http.uploads import Upload, Uploads, busy
from fobor.serving.metrics import item_counter
from fobor.system.progress import log

REFRESH_SECONDS = 0.5

type Endpoint = Callable[[Request], Awaitable[Response]]


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class Service:
    """The routes and their metrics.

    `waiting` counts the photos that have arrived whole and have not been answered yet.
    """

    def __init__(self, detector: Detector, token: str | None, max_bytes: int, max_queue: int) -> None:
        self.detector, self.token, self.uploads, self.max_queue = detector, token, Uploads(max_bytes), max_queue
        self.waiting, self.drift, self.registry = 0, DriftMonitor(live=True), prometheus.CollectorRegistry()
        own: dict[str, Any] = {"namespace": "fobor", "registry": self.registry}
        self._verdicts = prometheus.Counter("photos", "Photos scored, by verdict.", ["verdict"], **own)
        self._count = item_counter(self.registry)
        self._refusals = prometheus.Counter("refusals", "Requests refused, by status.", ["status"], **own)
        self._seconds = prometheus.Histogram("request_seconds", "From a request's start to its results.", **own)
        self._reloads = prometheus.Counter("bundle_changes", "Times that a changed bundle was taken up.", **own)
        self._bundle = prometheus.Info("bundle", "The revision of the bundle that answers.", **own)
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "waiting_photos": ("Photos that have not been answered yet.", lambda: self.waiting),
            "upload_bytes": ("The memory that requests' bodies take.", lambda: self.uploads.held_bytes),
            "engine_up": ("0 while no engine runs.", lambda: not self.detector.engine_failure),
            "bundle_stale": ("1 while a changed bundle does not load.", lambda: bool(self.detector.refresh_failure)),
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
        return Starlette(routes=routes, exception_handlers={HTTPException: self._refuse}, lifespan=self._lifespan)

    async def _predict(self, request: Request) -> Response:
        started = time.perf_counter()
        self._check_queue()
        async with self.uploads.read(request) as (photos, boxes):
            try:
                self._check_queue()
                answer = await self._answer(photos, boxes)
            finally:
                photos.clear()  # an exception's traceback would keep them
        self._seconds.observe(time.perf_counter() - started)
        return _json(answer)

    def _check_queue(self) -> None:
        if self.waiting >= self.max_queue:
            raise busy("Too many photos are waiting.")

    async def _answer(self, photos: list[Upload], boxes: list[Box] | None) -> Answer:
        names = [name for name, _ in photos] * (1 if boxes is None else len(boxes))
        if not names:  # an object detector has found nothing
            return Answer([], self.detector.revision)
        self.waiting += len(names)
        try:
            crops = await asyncio.to_thread(self.detector.crops, photos[0][1], boxes) if boxes else None
            futures = self.detector.submit(crops or [data for _, data in photos], bgr=False)
            batches = await asyncio.gather(*map(asyncio.wrap_future, futures))
        except FoborError as error:
            log.error("%s", error)
            raise HTTPException(500, "The engine has failed. The server's log says why.") from None
        finally:
            self.waiting -= len(names)
        results = []
        for batch in batches:
            results += self.detector.results(batch)
            self.drift.observe(batch)
        for result in results:
            self._verdicts.labels(result.verdict).inc()
            self._count(result.verdict, result.label)
        named = [replace(result, path=name) for name, result in zip(names, results, strict=True)]
        return Answer(named, batches[0].bundle.revision)

    async def _health(self, _request: Request) -> Response:
        is_down, is_stale = bool(self.detector.engine_failure), bool(self.detector.refresh_failure)
        return _json(Health("down" if is_down else "ok", self.detector.revision, is_stale), 503 if is_down else 200)

    async def _metrics(self, _request: Request) -> Response:
        self._bundle.info({"revision": self.detector.revision})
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
        response = _json(Refusal(error.detail), error.status_code)
        response.headers.update(error.headers or {})
        return response

    @asynccontextmanager
    async def _lifespan(self, _app: Starlette) -> AsyncIterator[None]:
        task = asyncio.create_task(self._maintain())
        yield
        task.cancel()

    async def _maintain(self) -> None:
        """Take up the bundle's changes, and restart a failed engine even if a load balancer sends no more requests."""
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            if await asyncio.to_thread(self.detector.refresh):
                self._reloads.inc()
            if self.detector.engine_failure:
                try:
                    await asyncio.to_thread(self.detector.warm_up)
                except Exception:  # /health shows that it is still down, and this task must go on
                    await asyncio.sleep(RETRY_SECONDS)


def _is_local(authority: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{authority}").hostname or "")
    return False
