"""`fobor review`: the page's server."""

import os
import signal
import socket
import sys
import threading
import webbrowser
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from typing import Any

from fobor.bundle.bundle import Bundle
from fobor.errors import FoborError, check, require
from fobor.inputs.photos.walk import Walk
from fobor.reviewing.session import Session
from fobor.serving.http.running import SHORTEST_TOKEN
from fobor.system.files import PathLike
from fobor.system.locking import exclusive
from fobor.system.progress import log
from fobor.system.signals import handling
from fobor.teaching.encoding import BundleEncoder
from fobor.teaching.lesson import check_teachable
from fobor.teaching.site import Site
from fobor.teaching.site_photos import site_photos


def review(
    bundle: PathLike,
    photos: PathLike | Iterable[PathLike],
    *,
    host: str = "127.0.0.1",
    port: int = 8100,
    training: PathLike | Iterable[PathLike] = (),
    token: str | None = None,
    browser: bool = True,
    stop: threading.Event | None = None,
    workers: int | None = None,
    **engine: Any,
) -> None:
    """Serve the review page for some photos, clips or result files, until SIGTERM, Ctrl-C or `stop`.

    `training` names the bundle's model, or folders with the photos that it has learned from, so that the page can show
    those. `token` defaults to the variable FOBOR_TOKEN. The other keywords are those of `Detector.load` that choose an
    engine.
    """
    require("server", "starlette", "uvicorn", "python_multipart", "prometheus_client")
    from fobor.reviewing.app import Pages
    from fobor.serving.http.app import is_loopback
    from fobor.serving.http.connections import Server

    token, stop = (token or os.environ.get("FOBOR_TOKEN", "")).strip(), stop or threading.Event()
    check(
        len(token) >= SHORTEST_TOKEN or (not token and is_loopback(host)),
        f"a page at {host or 'every address'} needs a token of {SHORTEST_TOKEN} or more characters. Set FOBOR_TOKEN "
        "to a long random text, which the page then asks for.",
    )
    check_teachable(opened := Bundle.open(bundle))
    folder = (real := opened.folder.resolve()).with_name(f"{real.name}.review")
    check(
        os.access(real.parent, os.W_OK), f"{folder} can't be written, and the answers go there. Mend the permissions."
    )

    def refuse() -> None:
        raise FoborError(f"another review of {bundle} is running. Use its page, or end it first.")

    with ExitStack() as stack:
        stack.enter_context(exclusive(folder, refuse))
        listener = stack.enter_context(_listening(host, port))
        paths, own = site_photos(photos, opened.manifest.preprocessing), Walk(training).paths
        encoder = BundleEncoder(opened, opened.support(), **engine)
        session = stack.enter_context(closing(Session(encoder, Site(encoder, paths, workers), folder, own)))
        server = Server(Pages(session, token, port := listener.getsockname()[1]).app())
        stack.enter_context(handling((signal.SIGINT, signal.SIGTERM), lambda _: stop.set()))
        # The server has a thread of its own, since this one may be running an event loop already.
        running = stack.enter_context(ThreadPoolExecutor(1, "fobor-server")).submit(server.run, [listener])
        stack.callback(setattr, server, "should_exit", True)
        stack.callback(session.site.stop.set)
        name = socket.gethostname() if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        address = f"http://{name}:{port}"
        log.info("The review of %s is at %s, until Ctrl-C. Answers are kept in %s.", real.name, address, folder)
        # With no desktop, Python would open a text browser in this terminal.
        if browser and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & set(os.environ)):
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        while not (stop.is_set() or wait([running], 0.1).done):
            pass
    running.result()


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise FoborError(
            f"the page can't be served at {host}, port {port} ({error}). Change --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer would wait 40 ms for its body
    return listener
