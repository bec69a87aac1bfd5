"""`fobor serve`: the application on uvicorn."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

from fobor.errors import FoborError, check, require
from fobor.runtime.detector import Detector
from fobor.system.files import PathLike
from fobor.system.progress import log
from fobor.system.signals import handling

SHORTEST_TOKEN = 8


def serve(
    bundle: PathLike | Detector,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    token: str | None = None,
    max_megabytes: float = 32,
    max_queue: int | None = None,
    decode_megabytes: float = 800,
    stop: threading.Event | None = None,
    **loading: Any,
) -> None:
    """Answer requests until SIGTERM, Ctrl-C or `stop`, and then finish those that have begun.

    It blocks its caller, also inside a running asyncio loop, as in Jupyter.
    `token` defaults to the variable FOBOR_TOKEN. The other keywords are `Detector.load`'s.
    """
    require("server", "starlette", "uvicorn", "python_multipart", "prometheus_client")
    from fobor.serving.http.app import Service, is_loopback
    from fobor.serving.http.connections import BACKLOG, Server

    token, stop = (token or os.environ.get("FOBOR_TOKEN", "")).strip(), stop or threading.Event()
    check(
        bool(token) or is_loopback(host),
        f"other machines could reach {host or 'every address'}, so it needs a token. Set FOBOR_TOKEN to a long random "
        "text, which clients send as Authorization: Bearer TOKEN.",
    )
    check(
        not token or (len(token) >= SHORTEST_TOKEN and token.isascii() and token.isprintable()),
        f"the token must be {SHORTEST_TOKEN} or more letters, digits or other ASCII marks.",
    )
    check(0 <= port <= 65535, f"the port is {port}. Use 1 to 65535, or 0 for any free one.")
    check(0 < max_megabytes <= 1000, f"max-megabytes is {max_megabytes:g}. Use up to 1000.")
    check(max_queue is None or max_queue >= 1, f"max-queue is {max_queue}. Use 1 or more.")
    check(1 <= decode_megabytes <= 10**6, f"decode-megabytes is {decode_megabytes:g}. Use 1 to 1000000.")
    with ExitStack() as stack:
        listener = stack.enter_context(_bound(host, port))
        detector = stack.enter_context(Detector.given(bundle, loading, throughput=False))
        stack.callback(setattr, detector.pool, "memory_limit", detector.pool.memory_limit)
        detector.pool.memory_limit = min(detector.pool.memory_limit, round(decode_megabytes * 1e6))
        detector.warm_up()
        service = Service(detector, token, round(max_megabytes * 1e6), max_queue or max(128, 4 * detector.batch_size))
        server = Server(service.app())

        def end(number: int) -> None:
            server.force_exit = server.should_exit and number == signal.SIGINT  # a second Ctrl-C does not wait
            server.should_exit = True

        stack.enter_context(handling((signal.SIGINT, signal.SIGTERM), end))
        listener.listen(BACKLOG)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        log.info("Serving %s at %s, with %s.", detector.bundle.folder.name, address, detector.describe()["engine"])
        # The server has a thread of its own, since this one may be running an event loop already.
        running = stack.enter_context(ThreadPoolExecutor(1, "fobor-server")).submit(server.run, [listener])
        stack.callback(end, signal.SIGTERM)
        while not (stop.is_set() or wait([running], 0.1).done):
            pass
    running.result()


def _bound(host: str, port: int) -> socket.socket:
    """Bound before the bundle loads, so that a port in use is found at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise FoborError(f"can't listen on {host}, port {port} ({error.strerror}). Change --host or --port.") from None
    return listener
