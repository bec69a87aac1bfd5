"""Result files: whole, safe to open, never lost, and resumable from any point."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import time

import pyarrow.parquet as pq
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

import fobor
from fobor import FoborError, serve_batch
from fobor.serving.result_file import read_rows
from tests.helpers import FOBOR, photo, read_csv, write_photos
from tests.platforms import WINDOWS, needs_signals

ODD_NAMES = [
    "a b,'c'\"d\".png",
    "é漢字.png",
    "new\nline.png",
    "<script>.png",
    "=cmd.png",
    "-1.png",
    "@x.png",
    "\udcff.png",
]
if WINDOWS:  # it allows none of these characters in a name
    ODD_NAMES = [re.sub('["\n<>\udcff]', "_", name) for name in ODD_NAMES]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    for number, name in enumerate(ODD_NAMES):
        photo(number).save(folder / name)
    (folder / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    (folder / "notes.txt").write_text("not a photo")
    return folder


def verdicts(path):
    return [
        (row["path"], row["verdict"], row["label"], row["score"] and round(row["score"], 1)) for row in read_rows(path)
    ]


def test_a_row_for_every_photo_and_a_summary(bundle, odd, cli, tmp_path):
    ran = cli(
        "serve-batch",
        bundle,
        odd,
        "-o",
        tmp_path / "rows.csv",
        "--engine",
        "onnxruntime",
        "--device",
        "cpu",
        "--top",
        2,
    )
    assert (ran.exit_code, ran.stdout) == (0, "")
    assert all(part in ran.stderr for part in ("9 photos", "1 error", "onnxruntime on cpu, fp32", "1 .txt"))
    rows = read_csv(tmp_path / "rows.csv")
    assert sorted(os.path.basename(row["path"]) for row in rows) == sorted([*ODD_NAMES, "broken.jpg"])
    assert all(os.path.exists(row["path"]) and (row["error"] or row["label_2"] != row["label"]) for row in rows)


def test_all_formats_hold_the_same_rows(detector, odd, tmp_path):
    for suffix in ("csv", "jsonl", "parquet"):
        serve_batch(detector, odd, tmp_path / f"rows.{suffix}")
        assert serve_batch(detector, odd, tmp_path / f"rows.{suffix}", resume=True).resumed == 9
    lines = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert lines == list(read_rows(tmp_path / "rows.csv")) == list(read_rows(tmp_path / "rows.parquet"))
    assert pq.read_table(tmp_path / "rows.parquet")["score"].to_pylist() == [row["score"] for row in lines]
    assert not (tmp_path / "rows.parquet.partial.jsonl").exists()


def test_names_stay_text_in_a_spreadsheet(detector, odd, tmp_path, monkeypatch):
    monkeypatch.chdir(odd)
    monkeypatch.setattr(detector.rule, "classes", ("=SUM(A1)",) * 3)
    serve_batch(detector, ["=cmd.png", "-1.png", "@x.png"], tmp_path / "rows.csv")
    assert [(row["path"], row["label"]) for row in read_csv(tmp_path / "rows.csv")] == [
        (os.path.join(".", name), "'=SUM(A1)") for name in ("=cmd.png", "-1.png", "@x.png")
    ]
    assert next(read_rows(tmp_path / "rows.csv"))["label"] == "=SUM(A1)"
    assert serve_batch(detector, ["=cmd.png"], tmp_path / "rows.csv", resume=True).verdicts.total() == 3


def test_a_run_that_scores_nothing_fails(detector, odd, tmp_path):
    (tmp_path / "empty").mkdir()
    for source, message in (
        (tmp_path / "empty", "no photos"),
        (tmp_path / "typo", "does not exist"),
        (odd / "broken.jpg", "no photo could be scored"),
    ):
        with pytest.raises(FoborError, match=message):
            serve_batch(detector, source, tmp_path / "rows.csv")


def test_nothing_is_destroyed_or_mixed(detector, own_bundle, odd, task, tmp_path):
    rows, foreign = tmp_path / "rows.csv", tmp_path / "accounts.csv"
    serve_batch(detector, odd, rows)
    foreign.write_text("name,sum")
    fobor.calibrate(own_bundle, task / "known")
    before = rows.read_bytes()
    refusals = [(detector, rows, {}, "--resume"), (own_bundle, rows, {"resume": True}, "another bundle")]
    refusals += [(detector, foreign, {option: True}, "not a fobor result") for option in ("resume", "overwrite")]
    for source, output, options, message in refusals:
        with pytest.raises(FoborError, match=message):
            serve_batch(source, odd, output, **options)
    with FileLock(tmp_path / ".rows.csv.lock"), pytest.raises(FoborError, match="another run is writing"):
        serve_batch(detector, odd, rows, overwrite=True)
    assert (rows.read_bytes(), foreign.read_text()) == (before, "name,sum")


def test_resume_scores_only_what_is_new_or_changed(detector, tmp_path):
    paths = write_photos(tmp_path / "in", 0, range(4))
    serve_batch(detector, tmp_path / "in", output := tmp_path / "in" / "rows.csv")
    photo(2).save(paths[1])
    paths[2].unlink()
    paths += write_photos(tmp_path / "in", 1, [9])
    assert serve_batch(detector, tmp_path / "in", output, resume=True).resumed == 3
    labels = ["bolts"] * 4 + ["washers", "nuts"]
    assert [(row["path"], row["label"]) for row in read_rows(output)] == list(
        zip(map(str, [*paths[:4], paths[1], paths[4]]), labels, strict=True)
    )


@pytest.fixture(scope="module")
def clean(detector, odd, tmp_path_factory):
    outputs = [tmp_path_factory.mktemp("clean") / name for name in ("rows.csv", "rows.jsonl")]
    for output in outputs:
        serve_batch(detector, odd, output)
    return outputs


@given(st.integers(0, 1), st.integers(0, 2500))
def test_resume_from_any_cut(detector, odd, clean, tmp_path, form, length):
    (output := tmp_path / clean[form].name).write_bytes(clean[form].read_bytes()[:length])
    serve_batch(detector, odd, output, resume=True)
    assert verdicts(output) == verdicts(clean[form])


@given(st.integers(0, 1), st.integers(0, 1500), st.binary(min_size=1, max_size=4))
def test_resume_from_any_damage_gives_every_row_or_an_error_and_no_loss(
    detector, odd, clean, tmp_path, form, place, junk
):
    data = clean[form].read_bytes()
    (output := tmp_path / clean[form].name).write_bytes(damaged := data[:place] + junk + data[place + len(junk) :])
    try:
        serve_batch(detector, odd, output, resume=True)
    except FoborError:
        assert output.read_bytes() == damaged
    else:
        assert {row["path"] for row in read_rows(output)} >= {row["path"] for row in read_rows(clean[form])}


@pytest.fixture
def many(tmp_path):
    sources = write_photos(tmp_path / "many", 0, range(10))
    for number in range(1500):
        shutil.copy(sources[number % 10], tmp_path / "many" / f"copy{number:04}.png")
    return tmp_path / "many"


def test_twenty_kills_end_in_the_rows_of_one_clean_run(bundle, detector, many, tmp_path):
    serve_batch(detector, many, tmp_path / "clean.csv")
    output, draw, whole = tmp_path / "rows.csv", random.Random(0), (tmp_path / "clean.csv").stat().st_size
    command = [*FOBOR, "serve-batch", bundle, many, "-o", output, "--resume", "--device", "cpu"]
    for size in sorted(draw.uniform(0, 0.8 * whole) for _ in range(20)):
        with subprocess.Popen(command, stderr=subprocess.PIPE) as run:
            time.sleep(draw.uniform(0, 0.6))
            while run.poll() is None and not (output.exists() and output.stat().st_size >= size):
                time.sleep(0.002)
            run.kill()
    assert 0 < len(verdicts(output)) < 1510
    subprocess.run(command, check=True, capture_output=True)
    assert [row[:3] for row in verdicts(output)] == [row[:3] for row in verdicts(tmp_path / "clean.csv")]
    assert [row["score"] for row in read_rows(output)] == pytest.approx(
        [row["score"] for row in read_rows(tmp_path / "clean.csv")], abs=1e-3
    )


@pytest.mark.parametrize("trouble", ["ctrl-c", "full disk"])
@needs_signals
def test_an_interrupted_run_fails_plainly_and_resumes(bundle, detector, many, trouble, tmp_path):
    output = tmp_path / "rows.jsonl"
    with subprocess.Popen(
        [*FOBOR, "serve-batch", bundle, many, "-o", output],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    ) as run:
        if trouble == "full disk":
            resource = pytest.importorskip("resource")
            resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
        else:
            while run.poll() is None and not (output.exists() and output.stat().st_size):
                time.sleep(0.002)
            run.send_signal(signal.SIGINT)
        said = run.stderr.read()
    assert run.returncode == 1
    assert "Traceback" not in said
    assert serve_batch(detector, many, output, resume=True).resumed > 0
    assert len({row["path"] for row in read_rows(output)}) == len(verdicts(output)) == 1510
