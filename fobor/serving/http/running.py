"""`fobor serve`: the application on uvicorn."""

import threading
from contextlib import ExitStack
from typing import Any

from fobor.errors import check, require
from fobor.runtime.detector import Detector
from fobor.serving.http.listening import bound, running, token_for, url_of
from fobor.system.files import PathLike
from fobor.system.progress import log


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
    from fobor.serving.http.app import Service

    token = token_for(host, token, "clients send as Authorization: Bearer TOKEN")
    check(0 < max_megabytes <= 1000, f"max-megabytes is {max_megabytes:g}. Use up to 1000.")
    check(max_queue is None or max_queue >= 1, f"max-queue is {max_queue}. Use 1 or more.")
    check(1 <= decode_megabytes <= 10**6, f"decode-megabytes is {decode_megabytes:g}. Use 1 to 1000000.")
    with ExitStack() as stack:
        listener = stack.enter_context(bound(host, port))
        detector = stack.enter_context(Detector.given(bundle, loading, throughput=False))
        stack.callback(setattr, detector.pool, "memory_limit", detector.pool.memory_limit)
        detector.pool.memory_limit = min(detector.pool.memory_limit, round(decode_megabytes * 1e6))
        detector.warm_up()
        service = Service(detector, token, round(max_megabytes * 1e6), max_queue or max(128, 4 * detector.batch_size))
        with running(service.app(), listener, stop) as wait_for_end:
            name, engine = detector.bundle.folder.name, detector.describe()["engine"]
            log.info("Serving %s at %s, with %s.", name, url_of(host, listener), engine)
            wait_for_end()
