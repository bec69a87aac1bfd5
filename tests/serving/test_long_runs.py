"""Watches and cameras that run for weeks, and videos that grow or are resumed."""

import gc
import os
import shutil
import signal
import subprocess
import threading
import tracemalloc
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from bench.camera import loopback_camera
from fobor import Detector, serve_batch
from fobor.serving import ledger as ledgers
from fobor.serving import result_file, sorting, watching
from fobor.serving.drift import DriftMonitor
from fobor.serving.ledger import Ledger
from fobor.serving.result_file import ResultFile, read_rows
from fobor.serving.rows import columns
from fobor.serving.scoring import Batch, Outcome
from fobor.serving.stamps import stamp_of
from tests.helpers import FOBOR, read_csv
from tests.inputs.video.clips import SCENES, write_clip
from tests.platforms import needs_signals, removes_an_open_file, replaces_an_open_file
from tests.serving.user_files.helpers import ROWS, save, wait_until
from tests.stored import BUNDLE


@pytest.fixture(scope="module")
def detector():
    with Detector.load(BUNDLE, device="cpu") as loaded:
        yield loaded


@pytest.fixture(autouse=True)
def _quick_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    for name in ("POLL_SECONDS", "SETTLE_SECONDS"):
        monkeypatch.setattr(watching, name, 0.03)
    monkeypatch.setattr(result_file, "SAVE_SECONDS", 0.03)


@contextmanager
def running(detector, paths, **options):
    stop = threading.Event()
    (
        run := threading.Thread(target=serve_batch, args=(detector, paths, ROWS), kwargs={"stop": stop, **options})
    ).start()
    try:
        wait_until(ROWS.exists)
        yield
    finally:
        stop.set()
        run.join()


def column(name, path=ROWS):
    return [row[name] for row in read_rows(Path(path))] if os.path.exists(path) else []


def made_up(number, **values):
    row = {"path": f"in/{number}.png", "verdict": "unknown", "label": "a", "score": 0.5, "error": None}
    return row | {"run": "r0", "stamp": "1b@1", **values}


def batch(numbers):
    return Batch([Outcome(made_up(number)) for number in numbers])


def frames_filed():
    """Each filed frame's number, with its output folder."""
    paths = Path("sorted").rglob("*.jpg")
    return sorted((int(path.name.split("-")[1]), path.parent.relative_to("sorted").as_posix()) for path in paths)


@pytest.mark.parametrize(
    "rotation",
    ["move", "move and create", "copy and truncate", pytest.param("copy and remove", marks=removes_an_open_file)],
)
def test_a_rotated_file_is_not_filled_again(detector, rotation):
    first, second = (os.path.join("in", name) for name in ("0.png", "1.png"))
    SCENES[0].save(first)
    with running(detector, "in", watch=True):
        wait_until(lambda: column("path") == [first])
        (os.rename if rotation.startswith("move") else shutil.copy)(ROWS, "old.csv")
        if rotation.endswith(("create", "truncate")):
            ROWS.write_text("")
        elif rotation.endswith("remove"):
            ROWS.unlink()
        SCENES[1].save(second)
        wait_until(lambda: second in column("path"))
    assert (column("path", "old.csv"), column("path")) == ([first], [second])


@removes_an_open_file
def test_a_run_that_ends_writes_a_removed_file_again():
    with (file := ResultFile(ROWS, columns(1))).appending():
        file(batch([0]))
        ROWS.unlink()
        file(batch([1]))
    assert column("path") == ["in/0.png", "in/1.png"]


@replaces_an_open_file
def test_a_slip_in_a_saved_file_does_not_stop_the_run_and_numbers_come_back_as_numbers():
    with (file := ResultFile(ROWS, columns(1), endless=True)).appending():
        file(batch([0]))
        view = [row | {"verdict": "good"} for row in read_csv(ROWS)]
        for number in (1, 2):
            file(Batch([Outcome(made_up(number, score=-0.5))]))
            save(view, path="new.csv")
            os.replace("new.csv", ROWS)
    assert [(row["verdict"], row["score"]) for row in read_csv(ROWS)] == [("good", "0.5"), *[("unknown", "-0.5")] * 2]


@pytest.mark.parametrize("in_place", [pytest.param(False, marks=replaces_an_open_file), True])
def test_a_view_that_is_older_than_the_rows_in_memory(monkeypatch, caplog, in_place):
    monkeypatch.setattr(result_file, "RECENT_ROWS", 5)
    with (file := ResultFile(ROWS, columns(1), endless=True)).appending():
        file(batch([0]))
        view = read_csv(ROWS)
        file(batch(range(1, 20)))
        save(view, path=ROWS if in_place else "new.csv")
        if not in_place:
            os.replace("new.csv", ROWS)
        file(batch([20]))
    kept = [0, *range(15, 21)] if in_place else range(21)
    assert (column("path"), "saved over more than" in caplog.text) == ([f"in/{n}.png" for n in kept], in_place)


def test_memory_and_disk_stay_flat_while_photos_come_and_go(monkeypatch):
    monkeypatch.setattr(result_file, "RECENT_ROWS", 10)
    monkeypatch.setattr(sorting, "MOST_RECENT", 50)
    monkeypatch.setattr(ledgers, "PRUNE_FILES", 10)
    file, ledger, numbers = ResultFile(ROWS, columns(1), endless=True), Ledger(watching=True), count()
    sorter = sorting.Sorter(Path("sorted"), "hardlink", dry_run=False)

    def usage_after(photos):
        for _ in range(photos):
            (photo := Path(f"in/{(number := next(numbers))}.png")).write_text("x")
            rows = ledger.compare(Batch([Outcome(made_up(number, stamp=stamp_of(photo)))]))
            file(rows)
            sorter(rows)
            photo.unlink()
            Path("sorted/unknown", photo.name).unlink()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], sum(path.stat().st_size for path in Path("sorted").glob(".f*"))

    tracemalloc.start()
    try:
        with file.appending():
            (memory, disk), (later_memory, later_disk) = usage_after(100), usage_after(400)
            assert sorted(os.listdir()) == ["in", "rows.csv", "sorted"]
    finally:
        tracemalloc.stop()
    # To keep anything for each photo would take over 100 bytes of memory, or 20 of disk.
    assert later_memory - memory < 50 * 400
    assert later_disk - disk < 400
    assert len(column("path")) == 500


@pytest.mark.parametrize("name", ["a.ts", "a.mkv"])
def test_a_growing_video_gets_one_row_a_frame_and_each_frame_is_scored_once(detector, monkeypatch, name):
    whole = write_clip(Path(name), 150, grainy=150).read_bytes()
    serve_batch(detector, name, "whole.csv")
    scored, execute = [], detector.engines[0].execute
    monkeypatch.setattr(detector.engines[0], "execute", lambda photos: scored.append(len(photos)) or execute(photos))
    clip = Path("in", name)
    for share, rows in ((0.45, 20), (0.8, 70)):  # each run ends while the video is unfinished
        clip.write_bytes(whole[: int(share * len(whole)) - 20_000])
        with running(detector, "in", watch=True, every=0.1, resume=True):
            wait_until(lambda: column("frame"))
            with clip.open("ab") as file:
                file.write(whole[file.tell() : int(share * len(whole))])
            wait_until(lambda rows=rows: len(column("frame")) >= rows)
    monkeypatch.setattr(watching, "TAIL_SECONDS", 0.5)
    clip.write_bytes(whole)
    with running(detector, "in", watch=True, every=0.1, resume=True):
        wait_until(lambda: 149 in column("frame"))
    assert (column("frame"), sum(scored)) == (list(range(150)), 150)
    assert column("score") == pytest.approx(column("score", "whole.csv"), abs=1e-4)


def test_a_copied_video_is_done_and_another_under_its_name_is_not(detector):
    clip = write_clip(Path("in/a.avi"), 12, "rawvideo")
    serve_batch(detector, clip, ROWS)
    os.utime(clip, (1, 1))
    assert (serve_batch(detector, clip, ROWS, resume=True).resumed, len(column("frame"))) == (12, 12)
    size = clip.stat().st_size
    assert write_clip(clip, 12, "rawvideo", grainy=12).stat().st_size == size
    for resumed in (0, 12):
        assert serve_batch(detector, clip, ROWS, resume=True).resumed == resumed
    assert column("frame") == [*range(12), *range(12)]


def test_a_finished_video_is_filed_by_its_rows_when_resumed(detector):
    clip = write_clip(Path("a.mp4"), 30)
    serve_batch(detector, clip, ROWS)
    before = ROWS.read_bytes()
    expected = [(number, ["known/class 0", "known/class 1", "unknown"][number // 10]) for number in range(30)]
    for _ in range(2):
        summary = serve_batch(detector, clip, ROWS, resume=True, sort_into="sorted")
        assert (summary.resumed, summary.verdicts.total(), frames_filed()) == (30, 30, expected)
    assert ROWS.read_bytes() == before
    first, *rest = read_csv(ROWS)
    save([first | {"verdict": "unknown"}, *rest])
    shutil.move(max(Path("sorted/unknown").iterdir()), "sorted/known/class 0")
    serve_batch(detector, clip, ROWS, resume=True, sort_into="sorted")
    assert frames_filed() == [(0, "unknown"), *expected[1:-1], (29, "known/class 0")]


@pytest.mark.parametrize("kept", [10, 35, 50])
def test_a_stream_whose_clock_restarts_resumes(detector, kept):
    part = write_clip(Path("part.ts"), 25, rate=25).read_bytes()
    Path("joined.ts").write_bytes(part + part)
    serve_batch(detector, "joined.ts", ROWS)
    frames = [row for row in read_csv(ROWS) if row["frame"]]
    save(frames[:kept])
    before = ROWS.read_bytes()
    for _ in range(2):
        serve_batch(detector, "joined.ts", ROWS, resume=True)
    places = [(row["frame"], row["seconds"]) for row in read_rows(ROWS) if row["frame"] is not None]
    assert (places, ROWS.read_bytes().startswith(before)) == ([(n, n / 25) for n in range(50)], True)


@needs_signals
def test_a_listed_camera_ends_with_a_summary_and_keeps_its_password():
    with loopback_camera(SCENES, 20) as camera:
        Path("cameras.txt").write_text(camera.address)
        command = [*FOBOR, "serve-batch", BUNDLE, "--list", "cameras.txt", "-o", ROWS, "--sort-into", "sorted"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
            try:
                wait_until(lambda: len(column("frame")) >= 3)
            finally:
                run.send_signal(signal.SIGINT)
            said = run.stderr.read()
    assert (run.returncode, f"{len(column('frame'))} photos: " in said) == (0, True)
    assert len(list(Path("sorted").rglob("*.jpg"))) == len([n for n in column("frame") if n is not None])
    assert "hunter2" not in said + ROWS.read_text() + Path("sorted/.fobor-sorted").read_text()


@pytest.mark.parametrize("place", ["bundle", "output", "list"])
def test_an_address_in_the_wrong_place_keeps_its_password(cli, place):
    address = "rtsp://admin:hunter22@127.0.0.1:9/belt"
    arguments = {"bundle": [address, "in", "-o", ROWS], "output": [BUNDLE, "in", "-o", address]}
    ran = cli("serve-batch", *arguments.get(place, [BUNDLE, "--list", address, "-o", ROWS]))
    assert (ran.exit_code, "127.0.0.1" in ran.output, "hunter22" in ran.output) == (1, True, False)


@pytest.mark.parametrize(("every", "observed"), [(None, 9), (1, 9), (3, 3)])
def test_drift_sees_one_frame_a_second(detector, monkeypatch, every, observed):
    counts = []
    monkeypatch.setattr(DriftMonitor, "observe", lambda _, scored, most: counts.append(most))
    serve_batch(detector, write_clip(Path("a.mp4"), 90), ROWS, every=every)
    assert sum(counts) == observed
