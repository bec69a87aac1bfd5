"""Video files and cameras."""

import json
import shutil
import socket
import subprocess
import threading
import time
from datetime import UTC, datetime
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fobor
from fobor import FoborError
from fobor.inputs.video.files import read_video
from fobor.inputs.video.frames import starts_period
from fobor.inputs.video.sources import public_name
from tests.helpers import read_csv
from tests.stored import BUNDLE, frames

av = pytest.importorskip("av")
SCENES = [picture.resize((128, 96)) for picture in frames(3)]


def write_clip(path, count=90, codec="libx264", rate=10, **options):
    """Each scene lasts ten frames, in which it slides along."""
    quality = {"crf": "12"} if codec == "libx264" else {}
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, Fraction(rate), options={"g": "25", "bf": "2", **quality, **options})
        settings = stream.codec_context
        settings.width, settings.height, settings.pix_fmt = 128, 96, "yuv420p"
        for number in range(count):
            pixels = np.roll(SCENES[number // 10 % 3], number % 10, 1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def ffmpeg(*arguments):
    if not shutil.which("ffmpeg"):
        pytest.skip("there is no ffmpeg on PATH")
    subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], check=True)


@pytest.mark.parametrize("every", [0.5, 0.7, 3.3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mkv", {"rate": Fraction(30000, 3003), "x264-params": "open-gop=1:scenecut=0"}),
        ("a.ts", {"codec": "mpeg2video", "rate": 25}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.h264", {}),
    ],
    ids=["mp4", "open groups", "a stream that starts late", "avi", "no times"],
)
def test_sparing_frames_gives_the_very_pixels_of_decoding_them_all(tmp_path, name, options, every):
    clip = write_clip(tmp_path / name, **options)
    with av.open(clip) as container:
        whole = [frame.to_ndarray(format="rgb24", interpolation="AREA") for frame in container.decode(video=0)]
    rate = float(options.get("rate", 10))
    some = list(read_video(str(clip), 96, every))
    assert [frame.number for frame in some] == [n for n in range(90) if starts_period(n / rate, (n - 1) / rate, every)]
    for frame in some:
        assert frame.seconds == pytest.approx(frame.number / rate, abs=2e-3)
        np.testing.assert_array_equal(frame.pixels, whole[frame.number])


def test_a_frame_is_what_a_player_shows(tmp_path):
    colour = ["-vf", "scale=out_color_matrix=bt709", "-colorspace", "bt709"]
    ffmpeg("-i", write_clip(tmp_path / "plain.mp4", 5), *colour, tmp_path / "hd.mp4")
    with av.open(tmp_path / "hd.mp4") as source, av.open(tmp_path / "turned.mp4", "w") as turned:
        stream = turned.add_stream_from_template(source.streams.video[0])
        stream.set_display_rotation(90)
        for packet in filter(lambda packet: packet.size, source.demux(video=0)):
            packet.stream = stream
            turned.mux(packet)
    ffmpeg("-i", tmp_path / "turned.mp4", "-frames:v", 1, tmp_path / "shown.png")
    ours = next(read_video(str(tmp_path / "turned.mp4"), 96)).pixels
    assert ours.shape == (128, 96, 3)
    assert np.abs(ours - np.asarray(Image.open(tmp_path / "shown.png"), int)).mean() < 1.5


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_rows_beside_photos_and_resuming(tmp_path, suffix):
    from fobor.serving.reading import read_rows

    clip, output = write_clip(tmp_path / "clip: one.mp4"), tmp_path / f"rows{suffix}"
    SCENES[1].save(tmp_path / "photo.png")
    (tmp_path / "cut.mov").write_bytes(clip.read_bytes()[:500])
    fobor.serve_batch(BUNDLE, tmp_path, output, every=2)
    summary = fobor.serve_batch(BUNDLE, tmp_path, output, every=1, resume=True)
    rows = list(read_rows(output))
    of_clip = sorted((row for row in rows if row["path"] == str(clip)), key=lambda row: row["seconds"])
    assert [(int(row["frame"]), row["seconds"]) for row in of_clip] == [(10 * n, n) for n in range(9)]
    expected = fobor.Detector.load(BUNDLE).predict(SCENES)
    assert [(row["verdict"], row["label"]) for row in of_clip] == [(r.verdict, r.label) for r in expected] * 3
    assert (len(rows), summary.resumed, summary.verdicts["error"]) == (11, 7, 1)


def test_frames_are_sorted_as_photos_and_shown_in_the_report(tmp_path, cli):
    clip, piles = write_clip(tmp_path / "clip.mp4", 30), tmp_path / "sorted"
    ran = cli(
        "serve-batch", BUNDLE, clip, "-o", tmp_path / "a.csv", "--sort-into", piles, "--report", tmp_path / "a.html"
    )
    assert (ran.exit_code, len(read_csv(tmp_path / "a.csv")), len(list(piles.rglob("*.jpg")))) == (0, 30, 30)
    assert '"jpegs": []' not in (tmp_path / "a.html").read_text()
    assert (
        "--every SECONDS scores the videos"
        in cli("serve-batch", BUNDLE, tmp_path, *piles.rglob("*.jpg"), "-o", "-").stderr
    )
    with pytest.raises(FoborError, match="--every is for videos"):
        fobor.serve_batch(BUNDLE, piles / "known", tmp_path / "b.csv", every=1)


@given(st.text("ab/:@#?&=%! ", max_size=8), st.sampled_from(["admin:{}@cam:554/a", "cam/a?user=me&password={}"]))
def test_no_password_is_in_a_sources_name(text, form):
    password = f"XX{text.replace('&', '') if 'password' in form else text}YY"
    name = public_name("rtsp://" + form.format(password))
    assert ("XX" in name, "YY" in name, name.startswith("rtsp://cam")) == (False, False, True)


@pytest.fixture
def camera(tmp_path):
    """An RTSP server on the loopback that asks for a password, and a way to start sending it a clip."""
    if not (shutil.which("mediamtx") and shutil.which("ffmpeg")):
        pytest.skip("there is no mediamtx, or no ffmpeg, on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    users = [{"user": "admin", "pass": "hunter22", "permissions": [{"action": "publish"}, {"action": "read"}]}]
    settings = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "authInternalUsers": users}
    settings |= dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {"paths": {"all_others": {}}}
    (tmp_path / "server.yml").write_text(json.dumps(settings))
    address, clip = f"rtsp://admin:hunter22@127.0.0.1:{port}/belt", write_clip(tmp_path / "a.mp4", rate=50, bf="0")
    running = [subprocess.Popen(["mediamtx", tmp_path / "server.yml"], stdout=subprocess.PIPE, text=True, cwd=tmp_path)]

    def said(words):
        assert any(words in line for line in running[0].stdout)

    def send():
        how = ["-re", "-stream_loop", "-1", "-i", clip, "-c", "copy", "-rtsp_transport", "tcp", "-f", "rtsp", address]
        running.append(subprocess.Popen(["ffmpeg", "-nostdin", "-v", "quiet", *how]))
        said("is publishing")
        return running[-1]

    said("[RTSP]")
    yield address, send
    for process in running:
        process.kill()
        process.communicate()


def test_a_camera_drops_frames_is_reconnected_and_keeps_its_password(camera, tmp_path, caplog):
    (address, send), output, stop, summaries = camera, tmp_path / "rows.csv", threading.Event(), []
    sender, detector = send(), fobor.Detector.load(BUNDLE, device="cpu")
    with pytest.raises(FoborError, match="can't be opened") as refusal:
        fobor.serve_batch(detector, address.replace("hunter22", "hunter23"), tmp_path / "refused.csv")
    execute = detector.engines[0].execute
    detector.engines[0].execute = lambda photos: time.sleep(0.1) or execute(photos)

    def wait_for(count):
        deadline = time.monotonic() + 40
        while not (output.exists() and len(read_csv(output)) >= count):
            assert time.monotonic() < deadline
            time.sleep(0.1)

    run = threading.Thread(target=lambda: summaries.append(fobor.serve_batch(detector, address, output, stop=stop)))
    run.start()
    try:
        wait_for(5)
        sender.kill()
        time.sleep(0.5)
        before = len(read_csv(output))
        send()
        wait_for(before + 5)
    finally:
        stop.set()
        run.join()
    rows, (summary,) = read_csv(output), summaries
    assert (summary.cameras["dropped"] > 10, summary.cameras["reconnections"]) == (True, 1)
    assert abs((datetime.now(UTC) - datetime.fromisoformat(rows[-1]["time"])).total_seconds()) < 20
    fobor.report_results(BUNDLE, output, tmp_path / "page.html")
    assert fobor.serve_batch(detector, address, output, stop=stop, resume=True).resumed == len(rows)
    for text in (
        output.read_text(),
        caplog.text,
        str(summary),
        str(refusal.value),
        (tmp_path / "page.html").read_text(),
    ):
        assert "hunter2" not in text
