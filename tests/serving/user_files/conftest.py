"""A result file and a sorted folder belong to their user. These tests need no torch."""

import os
import threading
from contextlib import contextmanager

import pytest

from fobor import Detector, serve_batch
from fobor.serving import result_file, watching
from tests.serving.user_files.helpers import ROWS, add, names, wait_until
from tests.stored import BUNDLE


@pytest.fixture(scope="module")
def detector():
    with Detector.load(BUNDLE, device="cpu") as loaded:
        yield loaded


@pytest.fixture
def serve(detector, tmp_path, monkeypatch):
    """In a folder where in/ holds 0.png of class 0, 1.png of class 1, and 2.png, which is unknown."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    add(0, 1, 2)
    return lambda output=ROWS, paths="in", bundle=detector, **options: serve_batch(bundle, paths, output, **options)


@pytest.fixture
def watched(serve, monkeypatch):
    for module, name in ((watching, "POLL_SECONDS"), (watching, "SETTLE_SECONDS"), (result_file, "SAVE_SECONDS")):
        monkeypatch.setattr(module, name, 0.05)

    @contextmanager
    def watch(rows=3, **options):
        stop = threading.Event()
        (run := threading.Thread(target=serve, kwargs={"watch": True, "stop": stop, **options})).start()
        try:
            wait_until(lambda: ROWS.exists() and len(names()) == rows)
            yield
        finally:
            stop.set()
            run.join()

    return watch
