"""Cameras, played by servers that these tests start on the loopback."""

import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from bench.camera import LOGIN, loopback_camera
from fobor import FoborError
from fobor.inputs.video import cameras
from fobor.inputs.video.cameras import Cameras
from fobor.inputs.video.frames import Frame, Gap
from tests.inputs.video.clips import SCENES, av, write_clip


@pytest.fixture(autouse=True)
def _short_timeout(monkeypatch):
    monkeypatch.setattr(cameras, "TIMEOUT_SECONDS", 1.5)


def until(source, kind):
    """The first item of this kind, and all that came with it or before it."""
    items, deadline = [], time.monotonic() + 30
    while not (found := [item for item in items if isinstance(item, kind)]):
        assert time.monotonic() < deadline
        items += source.take(0.1)
    return found[0], items


@pytest.mark.parametrize(
    ("state", "cause"), [("cut", "has broken off"), ("silent", "it has sent no"), ("stuck", "the very same picture")]
)
def test_each_break_is_said_once_and_the_camera_is_connected_again(state, cause, caplog):
    with loopback_camera(SCENES, 50) as camera, Cameras([camera.address], 96, None) as source:
        first, _ = until(source, Frame)
        camera.state = state
        gap, _ = until(source, Gap)
        time.sleep(0.5)
        camera.state = "running"
        after, items = until(source, Frame)
    assert (first.path, first.pixels.shape) == (camera.address.replace(f"{LOGIN}@", ""), (96, 128, 3))
    assert (gap.path, cause in gap.message, source.counts["reconnections"], items) == (first.path, True, 1, [after])
    assert (first.seconds <= gap.seconds < after.seconds, first.number < after.number) == (True, True)
    assert [caplog.text.count(words) for words in ("has broken off", "is connected again", "hunter22")] == [1, 1, 0]


def test_a_picture_that_stands_still_is_blamed_once_each_time(monkeypatch):
    monkeypatch.setattr(cameras, "TIMEOUT_SECONDS", 0.8)
    with loopback_camera(SCENES, 50) as camera, Cameras([camera.address], 96, None) as source:
        for _ in range(2):
            camera.state = "stuck"
            gap, _ = until(source, Gap)
            while (found := until(source, Frame))[0].seconds < gap.seconds + 1.5:
                assert not any(isinstance(item, Gap) for item in found[1])
            camera.state = "running"
            time.sleep(0.3)


def test_only_the_newest_frame_waits_and_the_rest_are_counted():
    with loopback_camera(SCENES, 100) as camera, Cameras([camera.address], 96, None) as source:
        while source.counts["dropped"] < 10:
            time.sleep(0.05)
        (frame,) = source.take(0)
    assert frame.number >= 10


def test_a_wrong_password_is_named_and_not_shown():
    with loopback_camera(SCENES, 50) as camera, pytest.raises(FoborError, match="401 Unauthorized") as refusal:
        Cameras([camera.address.replace("hunter22", "hunter23")], 96, None).__enter__()
    assert "hunter2" not in str(refusal.value)


def test_a_device_that_stalls_times_out(tmp_path, monkeypatch):
    """A stand-in for a V4L2 device, whose reads FFmpeg can't interrupt."""
    clip, ended, real_open = write_clip(tmp_path / "a.mkv", 5, bf="0"), threading.Event(), av.open

    class Device(ExitStack):
        def __init__(self, source, format, **_):
            super().__init__()
            assert (source, format) == ("/dev/video9", "v4l2")
            self.file = self.enter_context(real_open(clip))
            self.size, self.streams = 0, SimpleNamespace(video=self.file.streams.video)

        def demux(self):
            yield from self.file.demux()
            ended.wait()

    monkeypatch.setattr(av, "open", Device)
    try:
        with Cameras(["/dev/video9"], 96, None) as source:
            assert "it has sent no picture for 1.5 s" in until(source, Gap)[0].message
            until(source, Frame)
    finally:
        ended.set()


@pytest.fixture
def rtsp(tmp_path):
    """An RTSP server that asks for a password. `send` starts a stream to it, with any options for ffmpeg."""
    if not all(map(shutil.which, ("mediamtx", "ffmpeg", "openssl"))):
        pytest.skip("mediamtx, ffmpeg and openssl are not all on PATH")
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        plain, secure = (f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other))
    certify = "openssl req -x509 -newkey ed25519 -nodes -keyout server.key -out server.crt -subj /CN=camera -addext"
    subprocess.run([*certify.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    user, password = LOGIN.split(":")
    users = [{"user": user, "pass": password, "permissions": [{"action": "publish"}, {"action": "read"}]}]
    settings = {"rtspAddress": plain, "rtspsAddress": secure, "rtspEncryption": "optional", "rtspTransports": ["tcp"]}
    settings |= dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
    (tmp_path / "server.yml").write_text(json.dumps(settings | {"authInternalUsers": users, "paths": {"belt": {}}}))
    running = [subprocess.Popen(["mediamtx", "server.yml"], stdout=subprocess.PIPE, text=True, cwd=tmp_path)]
    address, clip = f"rtsp://{LOGIN}@{plain}/belt", write_clip(tmp_path / "a.mp4", 100, rate=50, bf="0")

    def said(words):
        assert any(words in line for line in running[0].stdout)

    def send(*options, loops=-1):
        how = ["-re", "-stream_loop", loops, "-i", clip, *options, "-c:v", "copy", "-rtsp_transport", "tcp"]
        running.append(subprocess.Popen(["ffmpeg", "-nostdin", "-v", "quiet", *map(str, how), "-f", "rtsp", address]))
        said("is publishing")
        return running[-1]

    said("[RTSPS]")
    yield SimpleNamespace(address=address, secure=f"rtsps://{LOGIN}@{secure}/belt", send=send)
    for process in running:
        process.kill()
        process.communicate()


def test_a_picture_that_stops_while_sound_goes_on_is_a_break(rtsp):
    sender = rtsp.send("-re", "-f", "lavfi", "-i", "sine", "-c:a", "pcm_alaw", "-max_interleave_delta", 1000, loops=2)
    with Cameras([rtsp.address], 96, None) as source:
        assert "it has sent no picture" in until(source, Gap)[0].message
        sender.kill()
        rtsp.send()
        until(source, Frame)
    assert source.counts["reconnections"] == 1


def test_a_cameras_own_certificate_is_named_as_the_cause_and_can_be_trusted(rtsp, tmp_path, monkeypatch):
    rtsp.send()
    with pytest.raises(FoborError, match="SSL_CERT_FILE"):
        Cameras([rtsp.secure], 96, None).__enter__()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "server.crt"))
    with Cameras([rtsp.secure], 96, None) as source:
        assert until(source, Frame)[0].pixels.shape == (96, 128, 3)
