"""Serving in this checkout against another one: whether the rows are the same, and the CPU time of each.

The two take turns on a folder, a resumed folder, a clip and over HTTP, with the tiny bundle of the tests, so that the
time is fobor's own and not a network's. It runs on Linux, and fails if any row differs.
"""

import csv
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import av
import click
import numpy as np
from PIL import Image

HERE = Path(__file__).parents[1]
TINY = HERE / "tests" / "fixtures" / "format-2"


def write_inputs(folder: Path, count: int) -> None:
    """`count` photos, and a clip of as many frames."""
    scenes = [np.asarray(Image.open(path).convert("RGB").resize((64, 48))) for path in sorted(TINY.glob("photos/*"))]
    (folder / "photos").mkdir()
    with av.open(folder / "clip.mp4", "w") as clip:
        stream = clip.add_stream("libx264", 25, width=64, height=48, pix_fmt="yuv420p")
        for number in range(count):
            pixels = np.roll(scenes[number // 50 % len(scenes)], number % 50, 1)
            Image.fromarray(pixels).save(folder / "photos" / f"{number:06}.jpg")
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        clip.mux(stream.encode())


def run(checkout: Path, folder: Path, arguments: list[str]) -> tuple[float, float]:
    """The CPU seconds of the command and the workers that it has waited for, and the peak megabytes of the largest."""
    command = [sys.executable, "-m", "fobor", "-q", "serve-batch", str(TINY / "bundle"), "--device", "cpu", *arguments]
    with subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(checkout)}) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"serve-batch failed in {checkout}.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def answers(checkout: Path, folder: Path) -> tuple[list[dict[str, object]], float]:
    """What the server says of each photo, asked one at a time, and the median milliseconds that it takes."""
    command = [sys.executable, "-m", "fobor", "serve", str(TINY / "bundle"), "--device", "cpu", "--port", "0"]
    variables, said, times = os.environ | {"PYTHONPATH": str(checkout)}, [], []
    with subprocess.Popen(command, cwd=folder, env=variables, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[1] for line in server.stderr if (found := re.search(r"http://([\d.:]+)", line)))
            connection = HTTPConnection(address)
            for path in sorted((folder / "photos").iterdir()):
                started = time.perf_counter()
                connection.request("POST", "/predict", path.read_bytes())
                said += json.load(connection.getresponse())["results"]
                times.append(time.perf_counter() - started)
            connection.close()
        finally:
            server.terminate()
    return said, 1000 * float(np.median(times))


def rows(path: Path) -> list[dict[str, str]]:
    """Without the stamp, which only --resume reads."""
    with path.open(newline="") as file:
        return [row | {"stamp": ""} for row in csv.DictReader(file)]


@click.command(help=__doc__)
@click.argument("other", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--count", default=2000, show_default=True, help="How many photos, and how many frames.")
@click.option("--turns", default=3, show_default=True, help="The least time of this many runs is given.")
def main(other: Path, count: int, turns: int) -> None:
    jobs = {"folder": ["photos", "--overwrite"], "resume": ["photos", "--resume"], "clip": ["clip.mp4", "--overwrite"]}
    checkouts, differing = {"other": other, "this": HERE}, 0
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(folder := Path(scratch), count)
        for job, arguments in jobs.items():
            costs = [
                {name: run(path, folder, [*arguments, "-o", f"{name}.csv"]) for name, path in checkouts.items()}
                for _ in range(turns)
            ]
            pairs = list(zip(rows(folder / "other.csv"), rows(folder / "this.csv"), strict=True))
            differing += (unlike := sum(theirs != ours for theirs, ours in pairs))
            least = [(name, *min(turn[name] for turn in costs)) for name in checkouts]
            said = "; ".join(f"{name} {seconds:.2f} s of CPU, {megabytes:.0f} MB" for name, seconds, megabytes in least)
            click.echo(f"{job}: {unlike} of {len(pairs)} rows differ; {said}")
        served = [{name: answers(path, folder) for name, path in checkouts.items()} for _ in range(turns)]
        pairs = list(zip(served[0]["other"][0], served[0]["this"][0], strict=True))
        # An answer may have gained fields, such as the revision.
        differing += (unlike := sum(theirs != {name: ours[name] for name in theirs} for theirs, ours in pairs))
        said = "; ".join(f"{name} {min(turn[name][1] for turn in served):.2f} ms a request" for name in checkouts)
        click.echo(f"HTTP: {unlike} of {len(pairs)} rows differ; {said}")
    if differing:
        raise click.ClickException("the rows differ.")


if __name__ == "__main__":
    main()
