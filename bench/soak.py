"""A long camera run of serve-batch, with the stream cut, frozen and restored along the way.

It prints the run's memory, threads, open files and scratch disk as it goes. It fails unless those stay flat and each
break has its row. It runs on Linux, and takes the tiny bundle of the tests unless it is given another.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple, TextIO

import click
import psutil
from PIL import Image

from bench.camera import Camera, State, loopback_camera

TINY = Path(__file__).parents[1] / "tests" / "fixtures" / "format-2"
BREAKS: tuple[State, ...] = ("cut", "silent", "stuck")
STAGES, PATIENCE_SECONDS = 10, 120
# From the end of the first stage to the end of the last, memory may grow by this share. A result file holds its
# latest 50,000 rows in memory, so a run of under 500,000 frames has not settled by then.
MOST_GROWTH = 0.05


class Usage(NamedTuple):
    memory_mb: float
    threads: int
    open_files: int
    scratch_bytes: int


class Tally:
    """Counts the rows of a CSV file that is being written."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.frames, self.gaps, self._unfinished = file, 0, 0, ""

    def wait_for(self, frames: int = 0, gaps: int = 0) -> None:
        heard = time.monotonic()
        while self.frames < frames or self.gaps < gaps:
            time.sleep(0.5)
            *lines, self._unfinished = (self._unfinished + self.file.read()).split("\n")
            self.frames += sum(",known," in line or ",unknown," in line for line in lines)
            self.gaps += sum("the camera has broken off" in line for line in lines)
            heard = time.monotonic() if lines and frames else heard
            if time.monotonic() - heard > PATIENCE_SECONDS:
                raise click.ClickException(f"the run is stuck at {self.frames} frames and {self.gaps} gaps.")


def usage(process: psutil.Process, output: Path) -> Usage:
    """Scratch files are all in the run's folder but its rows. Some are open and have no name."""
    family, sizes = [process, *process.children(recursive=True)], {}
    opened = [link for each in family for link in Path(f"/proc/{each.pid}/fd").iterdir()]
    for path in (*opened, *output.parent.rglob("*")):
        with suppress(OSError):
            if path.is_file() and not path.samefile(output) and output.parent in path.resolve().parents:
                sizes[path.stat().st_ino] = path.stat().st_size
    memory = round(sum(each.memory_info().rss for each in family) / 1e6, 1)
    return Usage(memory, sum(each.num_threads() for each in family), len(opened), sum(sizes.values()))


def soak(camera: Camera, process: psutil.Process, output: Path, frames: int, streams: int) -> tuple[list[Usage], Tally]:
    """Each stage is an equal share of the frames, and a break comes between two."""
    while not output.exists() and process.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.1)
    usages = []
    with output.open(encoding="utf-8") as file:
        tally = Tally(file)
        for stage, state in zip(range(STAGES), cycle(BREAKS)):
            if stage:
                camera.state = state
                tally.wait_for(gaps=tally.gaps + streams)
                time.sleep(2)
                camera.state = "running"
            tally.wait_for(frames=tally.frames + frames // STAGES)
            usages.append(usage(process, output))
            click.echo(f"{tally.frames} frames scored of {camera.sent} sent, {tally.gaps} gaps: {usages[-1]}")
    return usages, tally


@click.command(help=__doc__)
@click.argument("bundle", type=click.Path(exists=True, path_type=Path), default=TINY / "bundle")
@click.option("--frames", default=500_000, show_default=True, help="How many frames to score.")
@click.option("--streams", default=1, show_default=True, help="Several streams fill batches, and so end sooner.")
@click.option("--rate", default=1000.0, show_default=True, help="The most frames that a stream sends a second.")
def main(bundle: Path, frames: int, streams: int, rate: float) -> None:
    pictures = [Image.open(path).convert("RGB").resize((32, 32)) for path in sorted((TINY / "photos").iterdir())]
    with tempfile.TemporaryDirectory() as folder, loopback_camera(pictures, rate) as camera:
        output = Path(folder).resolve() / "rows.csv"
        addresses = [f"{camera.address}{number}" for number in range(streams)]
        command = [sys.executable, "-m", "fobor", "serve-batch", bundle, *addresses, "-o", output, "--threads", "1"]
        with subprocess.Popen(list(map(str, command)), env=os.environ | {"TMPDIR": folder}) as process:
            try:
                (first, *_, last), tally = soak(camera, psutil.Process(process.pid), output, frames, streams)
            finally:
                process.send_signal(signal.SIGTERM)
    faults = {
        f"the run exited with {process.returncode}": process.returncode != 0,
        f"{STAGES - 1} breaks gave {tally.gaps} rows": tally.gaps != (STAGES - 1) * streams,
        "memory grew": last.memory_mb > (1 + MOST_GROWTH) * first.memory_mb,
        "threads or files were left open": last.threads > first.threads or last.open_files > first.open_files,
        "scratch files grew": last.scratch_bytes > first.scratch_bytes,
    }
    if any(faults.values()):
        raise click.ClickException("; ".join(fault for fault, is_found in faults.items() if is_found))


if __name__ == "__main__":
    main()
