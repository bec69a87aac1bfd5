"""Video files and cameras, through serve-batch."""

import socket
import threading
import time
from datetime import UTC, datetime
from functools import partial

import pytest

import fobor
from bench.camera import loopback_camera
from fobor import FoborError
from tests.helpers import read_csv
from tests.inputs.video.clips import SCENES, write_clip
from tests.stored import BUNDLE


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_rows_beside_photos_and_resuming(tmp_path, suffix):
    from fobor.serving.result_file import read_rows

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
    clip, output = write_clip(tmp_path / "clip.mp4", 30), tmp_path / "sorted"
    ran = cli(
        "serve-batch", BUNDLE, clip, "-o", tmp_path / "a.csv", "--sort-into", output, "--report", tmp_path / "a.html"
    )
    assert (ran.exit_code, len(read_csv(tmp_path / "a.csv")), len(list(output.rglob("*.jpg")))) == (0, 30, 30)
    assert '"jpegs": []' not in (tmp_path / "a.html").read_text()
    assert (
        "--every SECONDS scores the videos"
        in cli("serve-batch", BUNDLE, tmp_path, *output.rglob("*.jpg"), "-o", "-").stderr
    )
    with pytest.raises(FoborError, match="--every is for videos"):
        fobor.serve_batch(BUNDLE, output / "known", tmp_path / "b.csv", every=1)


def test_a_raw_stream_of_jpegs_is_a_video_and_an_early_end_is_an_error_row(tmp_path):
    raw, cut = write_clip(tmp_path / "a.mjpeg", 30, "mjpeg", bf="0"), write_clip(tmp_path / "b.mkv", grainy=90)
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    fobor.serve_batch(BUNDLE, [raw, cut], tmp_path / "rows.csv")
    *scored, error = read_csv(tmp_path / "rows.csv")
    assert [row["frame"] for row in scored if row["path"] == str(raw)] == list(map(str, range(30)))
    assert (error["verdict"], error["path"], error["frame"]) == ("error", str(cut), "")
    assert float(error["seconds"]) == pytest.approx(float(scored[-1]["seconds"]) + 0.1)
    assert f"ends at {float(error['seconds']):.2f} s, though its header says 9.00 s" in error["error"]


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("start", ["rtsp://", "http://", "rtsp:/", "rtsp//", "rtsp:", "rstp://", " rtsp://", "//", ""])
def test_a_wrong_address_keeps_its_password(tmp_path, cli, start, is_listed):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{start}admin:hunter22@127.0.0.1:{closed.getsockname()[1]}/belt"
        (tmp_path / "list.txt").write_text(address)
        inputs = ["--list", tmp_path / "list.txt"] if is_listed else [address]
        ran = cli("serve-batch", BUNDLE, *inputs, "-o", output := tmp_path / "rows.csv")
    said = ran.output + (output.read_text() if output.exists() else "")
    assert (ran.exit_code, "127.0.0.1" in said, "hunter22" in said) == (1, True, False)


def test_a_camera_drops_frames_is_reconnected_and_keeps_its_password(tmp_path, caplog):
    output, stop, summaries = tmp_path / "rows.csv", threading.Event(), []

    def wait_for(is_met):
        deadline = time.monotonic() + 40
        while not (output.exists() and is_met([row["verdict"] for row in read_csv(output)])):
            assert time.monotonic() < deadline
            time.sleep(0.1)

    with fobor.Detector.load(BUNDLE, device="cpu") as detector, loopback_camera(SCENES, 100) as camera:
        execute = detector.engines[0].execute
        detector.engines[0].execute = lambda photos: time.sleep(0.1) or execute(photos)
        serve = partial(fobor.serve_batch, detector, camera.address, output, stop=stop)
        (run := threading.Thread(target=lambda: summaries.append(serve()))).start()
        try:
            wait_for(lambda verdicts: len(verdicts) >= 5)
            camera.state = "cut"
            wait_for(lambda verdicts: "error" in verdicts)
            camera.state = "running"
            wait_for(lambda verdicts: "error" in verdicts[:-5])
        finally:
            stop.set()
            run.join()
        rows, (summary,) = read_csv(output), summaries
        assert serve(resume=True).resumed == len(rows)
    assert read_csv(output) == rows
    assert (summary.cameras["dropped"] > 10, summary.cameras["reconnections"]) == (True, 1)
    assert [row["error"][:25] for row in rows if row["error"]] == ["the camera has broken off"]
    assert abs((datetime.now(UTC) - datetime.fromisoformat(rows[-1]["time"])).total_seconds()) < 20
    fobor.report_results(BUNDLE, output, page := tmp_path / "page.html")
    assert "hunter2" not in output.read_text() + caplog.text + str(summary) + page.read_text()
