"""What the endpoint and the review page both need: a safe address to listen on, and a server that runs until told."""

import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any

from fobor.errors import FoborError, check
from fobor.system.signals import handling

SHORTEST_TOKEN = 8


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def token_for(host: str, token: str | None, use: str) -> str:
    """The token, or else FOBOR_TOKEN. Only the loopback may have none. `use` tells the user how it is given."""
    token = (token or os.environ.get("FOBOR_TOKEN", "")).strip()
    check(
        bool(token) or is_loopback(host),
        f"other machines could reach {host or 'every address'}, so it needs a token. Set FOBOR_TOKEN to a long random "
        f"text, which {use}.",
    )
    check(
        not token or (len(token) >= SHORTEST_TOKEN and token.isascii() and token.isprintable()),
        f"the token must be {SHORTEST_TOKEN} or more letters, digits or other ASCII marks.",
    )
    return token


def check_port(port: int) -> None:
    check(0 <= port <= 65535, f"the port is {port}. Use 1 to 65535, or 0 for any free one.")


def bound(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet. Bind it before the bundle loads, so that a port in use is found at once."""
    check_port(port)
    # asyncio turns Nagle's 40 ms delay off only for a socket that names its protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise FoborError(f"can't listen on {host}, port {port} ({error.strerror}). Change --host or --port.") from None
    return listener


def url_of(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


@contextmanager
def running(app: Any, listener: socket.socket, stop: threading.Event | None) -> Iterator[Callable[[], None]]:
    """Serve an ASGI application. Gives a function that waits for SIGTERM, Ctrl-C or `stop`.

    Leaving the block finishes the requests that have begun.
    """
    from fobor.serving.http.connections import BACKLOG, Server

    server = Server(app)

    def end(number: int) -> None:
        server.force_exit = server.should_exit and number == signal.SIGINT  # a second Ctrl-C does not wait
        server.should_exit = True

    def wait_for_end() -> None:
        while not (server.should_exit or (stop and stop.is_set()) or wait([serving], 0.1).done):
            pass

    listener.listen(BACKLOG)
    # The server has a thread of its own, since this one may be running an event loop already.
    with handling((signal.SIGINT, signal.SIGTERM), end), ThreadPoolExecutor(1, "fobor-server") as thread:
        serving = thread.submit(server.run, [listener])
        try:
            yield wait_for_end
        finally:
            server.should_exit = True
    serving.result()
