"""uvicorn, with the limits that it lacks: an idle connection is closed, and so is the slowest if there are too many."""

import asyncio
import socket
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 1024
# A new client has this long to send its headers, and one that was answered may be silent for as long.
IDLE_SECONDS = 10
UPLOAD_SECONDS = 60
# uvicorn keeps up to two reads for each connection, so small reads keep its memory small.
READ_BYTES = 2**16
# asyncio accepts this many connections before any can be closed, and the system queues BACKLOG more.
ACCEPTED_AT_ONCE, BACKLOG = 16, 4096
DRAIN_SECONDS = 60


@dataclass(eq=False)
class Transfer:
    """How much a client has sent since some moment."""

    size: int = 0
    started: float = field(default_factory=time.monotonic)

    def speed(self, now: float) -> float:
        """Bytes a second. Every client is credited with one packet, so that one who has only just come is fast."""
        return (self.size + 1500) / max(now - self.started, 1e-6)


class Server(uvicorn.Server):
    """uvicorn's server, with a `count` of open connections. Those in `waiting` wait for the client to send or read."""

    def __init__(self, app: ASGIApp) -> None:
        protocol: Any = partial(Connection, self)
        config = uvicorn.Config(
            _timed(app),
            http=protocol,
            ws="none",
            backlog=ACCEPTED_AT_ONCE,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
            log_level="error",  # its warnings are about bad requests, and would let a client fill the log
            access_log=False,
            server_header=False,
        )
        super().__init__(config)
        self.count, self.limit = 0, MAX_CONNECTIONS
        self.waiting: dict[Connection, Transfer] = {}
        self.buffer = memoryview(bytearray(READ_BYTES))
        if sys.platform != "win32":
            import resource

            if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
                self.limit = min(self.limit, files // 2)  # the rest are for bundles, workers and new arrivals

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)  # asyncio has just shortened the system's queue to ACCEPTED_AT_ONCE

    def make_room(self) -> None:
        """Close the slowest few, so that a flood of connections does not cause a search for each."""
        if self.count > self.limit:
            now = time.monotonic()
            for connection in sorted(self.waiting, key=lambda each: self.waiting[each].speed(now))[:ACCEPTED_AT_ONCE]:
                connection.close()


class Connection(asyncio.BufferedProtocol):
    """Passes everything on to uvicorn's own protocol, and keeps time."""

    def __init__(self, server: Server, app_state: dict[str, Any], **arguments: Any) -> None:
        self._server, self._is_open = server, False
        self._http = H11Protocol(app_state=app_state | {"connection": self}, **arguments)
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        self._transport, self._is_open = transport, True
        self._http.connection_made(transport)
        self._server.count += 1
        self.wait_for_client(IDLE_SECONDS)
        self._server.make_room()

    def wait_for_client(self, seconds: float | None) -> None:
        self.stop_waiting()
        if self._is_open:
            self._server.waiting[self] = Transfer()
            self._timer = asyncio.get_running_loop().call_later(seconds, self.close) if seconds else None

    def stop_waiting(self) -> None:
        self._server.waiting.pop(self, None)
        if self._timer:
            self._timer.cancel()

    def close(self) -> None:
        self.stop_waiting()
        self._server.count -= self._is_open
        self._is_open = False
        self._transport.abort()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._server.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if transfer := self._server.waiting.get(self):
            transfer.size += nbytes
        self._http.data_received(bytes(self._server.buffer[:nbytes]))

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()
        self._http.connection_lost(exc)
        del self._http  # the two refer to each other, which would keep its buffers until the next garbage collection


def _timed(app: ASGIApp) -> ASGIApp:
    """Tells each request's `Connection` whose turn it is. The application itself limits how long a body may take."""

    async def timed_app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        connection: Connection = scope["state"]["connection"]

        async def receiving() -> Message:
            if not (message := await receive()).get("more_body"):
                connection.stop_waiting()
            return message

        async def sending(message: Message) -> None:
            connection.wait_for_client(UPLOAD_SECONDS)  # a refused client may read only once it has sent its body
            await send(message)

        connection.wait_for_client(None)
        return await app(scope, receiving, sending)

    return timed_app
