"""A review that runs beside a test, and a plain client for it."""

import json
import logging
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from logging.handlers import QueueHandler
from queue import Empty, Queue

import fobor
from fobor.system.progress import log

ADDRESS = re.compile(r"http://127\.0\.0\.1:(\d+)")


class Client:
    def __init__(self, port):
        self.port, self.address = port, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, **headers):
        """The response, with its `data`. A header is a keyword such as sec_fetch_site."""
        headers = {"content-type": "application/json"} | {name.replace("_", "-"): x for name, x in headers.items()}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(
                "GET" if body is None else "POST", path, None if body is None else json.dumps(body), headers
            )
            response = connection.getresponse()
            response.data = response.read()
        return response

    def __call__(self, name, body=None):
        return json.loads(self.send(f"/api/{name}", body).data)

    def settled(self):
        """The state, once the photos have been scored."""
        while "done" in (state := self("state")):
            time.sleep(0.05)
        return state


@contextmanager
def reviewing(bundle, photos, **options):
    stop, handler, level = threading.Event(), QueueHandler(Queue()), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(fobor.review, bundle, photos, **{"port": 0, "browser": False, "stop": stop} | options)
        try:
            yield Client(_port(handler.queue, running))
        finally:
            stop.set()
            log.removeHandler(handler)
            log.setLevel(level)
    running.result()


def _port(records, running):
    while not running.done():
        try:
            if found := ADDRESS.search(records.get(timeout=0.1).getMessage()):
                return int(found[1])
        except Empty:
            continue
    return running.result()
