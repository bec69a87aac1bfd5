"""`fobor review`: the page's server."""

import os
import socket
import sys
import threading
import webbrowser
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any

from fobor.bundle.bundle import Bundle
from fobor.errors import FoborError, check, require
from fobor.inputs.photos.walk import Walk
from fobor.reviewing.session import Session
from fobor.serving.http.listening import bound, running, token_for, url_of
from fobor.system.files import PathLike
from fobor.system.locking import exclusive
from fobor.system.progress import log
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

    token = token_for(host, token, "the page then asks for")
    check_teachable(opened := Bundle.open(bundle))
    folder = (real := opened.folder.resolve()).with_name(f"{real.name}.review")
    check(
        os.access(real.parent, os.W_OK), f"{folder} can't be written, and the answers go there. Mend the permissions."
    )

    def refuse() -> None:
        raise FoborError(f"another review of {bundle} is running. Use its page, or end it first.")

    with ExitStack() as stack:
        stack.enter_context(exclusive(folder, refuse))
        listener = stack.enter_context(bound(host, port))
        paths, own = site_photos(photos, opened.manifest.preprocessing), Walk(training).paths
        encoder = BundleEncoder(opened, opened.support(), **engine)
        session = stack.enter_context(closing(Session(encoder, Site(encoder, paths, workers), folder, own)))
        pages = Pages(session, token, listener.getsockname()[1])
        wait_for_end = stack.enter_context(running(pages.app(), listener, stop))
        stack.callback(session.site.stop.set)  # or a request that waits for the scoring would hold the server up
        address = url_of(socket.gethostname() if host in ("", "0.0.0.0", "::") else host, listener)
        log.info("The review of %s is at %s, until Ctrl-C. Answers are kept in %s.", real.name, address, folder)
        # With no desktop, Python would open a text browser in this terminal.
        if browser and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & set(os.environ)):
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        wait_for_end()
