"""A real Ray cluster, on loopback."""

import os
import subprocess
import time

import psutil
import pytest

from fobor import Detector, serve_batch
from fobor.serving.result_file import read_rows
from tests.helpers import FOBOR, write_photos
from tests.stored import BUNDLE

pytest.importorskip("ray")


def test_ray_gives_a_local_runs_rows_despite_a_killed_worker(tmp_path, monkeypatch):
    # Where it finds this file, Ray's API server asks no metadata service. So a failure below contacts nobody.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    monkeypatch.setenv("HOME", str(tmp_path))
    detector = Detector.load(BUNDLE, device="cpu")
    sources = write_photos(folder := tmp_path / "in", 1, range(10))
    for number in range(800):
        os.link(sources[number % 10], folder / f"copy{number:04}.png")
    (folder / os.fsdecode(b"broken\xff.jpg")).write_bytes(b"junk")
    serve_batch(detector, folder, tmp_path / "local.csv")
    serve_batch(detector, sources[:3], output := tmp_path / "ray.parquet")

    command = [*FOBOR, "serve-batch", BUNDLE, "in", "-o", output, "--ray", "local", "--resume", "--device", "cpu"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as run:
        journal = tmp_path / "ray.parquet.partial.jsonl"
        while run.poll() is None and not (journal.exists() and journal.stat().st_size > 10_000):
            time.sleep(0.01)
        assert run.poll() is None, run.stderr.read()
        cluster = {process: " ".join(process.cmdline()) for process in psutil.Process(run.pid).children(recursive=True)}
        next(process for process, line in cluster.items() if line.startswith("ray::MapWorker")).kill()
        done_at_the_kill = len(list(read_rows(journal)))
        said = run.stderr.read()
    assert run.returncode == 0, said
    assert done_at_the_kill < 700
    assert not any("dashboard.py" in line for line in cluster.values()), "that process asks cloud metadata services"

    def rows(path):
        return {
            os.path.basename(row["path"]): (row["verdict"], row["label"], row["error"], row["score"] or 0)
            for row in read_rows(path)
        }

    got, expected = rows(output), rows(tmp_path / "local.csv")
    assert len(list(read_rows(output))) == len(got) == len(expected)
    assert all(
        got[name][:3] == row[:3] and got[name][3] == pytest.approx(row[3], abs=1e-3) for name, row in expected.items()
    )
