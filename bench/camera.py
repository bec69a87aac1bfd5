"""A network camera on the loopback that can be cut off, frozen and restored. It sends MJPEG over HTTP."""

import base64
import io
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Literal

from PIL import Image

LOGIN = "admin:hunter22"

# A silent camera keeps its connection open and sends nothing. A stuck one sends the same picture again and again.
type State = Literal["running", "cut", "silent", "stuck"]


class Camera(ThreadingHTTPServer):
    """It sends the `pictures` in turn, at up to `rate` a second. `sent` counts them."""

    def __init__(self, pictures: Sequence[Image.Image], rate: float) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.jpegs, self.rate, self.sent = list(map(_jpeg, pictures)), rate, 0
        self.state: State = "running"
        self.address = f"http://{LOGIN}@127.0.0.1:{self.server_port}/video"


class _Connection(BaseHTTPRequestHandler):
    server: Camera

    def do_GET(self) -> None:
        is_allowed = self.headers["Authorization"] == f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        self.send_response(200 if is_allowed else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="camera"')
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=picture")
        self.end_headers()
        camera = self.server
        with suppress(ConnectionError):
            for number in count():
                if not is_allowed or camera.state == "cut":
                    return
                if camera.state != "silent":
                    jpeg = camera.jpegs[0 if camera.state == "stuck" else number % len(camera.jpegs)]
                    part = b"--picture\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
                    self.wfile.write(part % (len(jpeg), jpeg))
                    camera.sent += 1
                time.sleep(1 / camera.rate)

    def log_message(self, format: str, *args: object) -> None:
        """Requests are not logged."""


@contextmanager
def loopback_camera(pictures: Sequence[Image.Image], rate: float) -> Iterator[Camera]:
    with Camera(pictures, rate) as camera:
        threading.Thread(target=camera.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield camera
        finally:
            camera.state = "cut"
            camera.shutdown()


def _jpeg(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()
