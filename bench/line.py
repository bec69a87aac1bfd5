"""How fast `serve-batch --items` follows a belt in 1080p, how soon its rows leave, and its memory over a long film.

BELT is a folder with a line.mp4 and a line.json, as `bench.belts` takes.
"""

import json
import sys
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice, pairwise
from pathlib import Path

import av
import click
import numpy as np
import psutil

import fobor
from bench.belts import pairs_of
from fobor.serving.rows import Row
from fobor.serving.summary import Summary

RATE = 25
FOLDER = click.Path(exists=True, path_type=Path)


def as_a_camera_sends(belt: Path, path: Path, frames: int | None, height: int) -> list[bytes]:
    """Write the film as H.264 with no B-frames, in MPEG-TS, and give each frame's bytes."""
    options, ends = {"preset": "veryfast", "tune": "zerolatency", "crf": "23", "g": "50"}, [0]
    with (
        av.open(belt / "line.mp4") as source,
        path.open("wb") as file,
        av.open(file, "w", "mpegts", container_options={"flush_packets": "1"}) as container,
    ):
        stream = container.add_stream("libx264", RATE, options, width=height * 16 // 9, height=height)
        for frame in islice(source.decode(video=0), frames):
            frame.pict_type = av.video.frame.PictureType.NONE
            container.mux(stream.encode(frame))
            ends.append(file.tell())
    data = path.read_bytes()
    return [data[start:end] for start, end in pairwise(ends)]


def live_rows(bundle: Path, frames: list[bytes], output: Path) -> tuple[list[Row], Summary]:
    """Play the frames in real time, and give the rows that a webhook gets, each with the second at which it `came`."""
    rows, started, stop = list[Row](), list[float](), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()
            if started:  # the film is played only once
                return
            started.append(time.monotonic())
            with suppress(ConnectionError):
                for number, frame in enumerate(frames):
                    time.sleep(max(0, started[0] + number / RATE - time.monotonic()))
                    self.wfile.write(frame)
            stop.set()
            time.sleep(2)

        def do_POST(self) -> None:
            row = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            rows.append(row | {"came": time.monotonic() - started[0], "seconds": (row["frame"] or 0) / RATE})
            self.send_response(200)
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            """Requests are not logged."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/line"
        summary = fobor.serve_batch(bundle, address, output, items=True, publish=address, stop=stop)
        server.shutdown()
    return [row for row in rows if row["item"]], summary


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=FOLDER)
@click.argument("belt", type=FOLDER)
@click.option("--seconds", default=40, show_default=True, help="How much of the film to use.")
def speed(bundle: Path, belt: Path, seconds: int) -> None:
    """Follow the film as a file, and then as a camera."""
    truth = [item for item in json.loads((belt / "line.json").read_text()) if item["leaves"] < seconds]
    with tempfile.TemporaryDirectory() as folder:
        frames = as_a_camera_sends(belt, clip := Path(folder, "line.ts"), seconds * RATE, 1080)
        with fobor.Detector.load(bundle, throughput=True) as detector:
            used = time.process_time()
            summary = fobor.serve_batch(detector, clip, Path(folder, "file.csv"), items=True)
            used, length = time.process_time() - used, len(frames) / RATE
        click.echo(
            f"{summary.verdicts.total()} items in {length:g} s of film took {summary.seconds:.1f} s, which is "
            f"{length / summary.seconds:.2f} times real time, and {used / length:.2f} s of CPU a second of film."
        )
        rows, summary = live_rows(bundle, frames, Path(folder, "live.csv"))
    delays = [1000 * (row["came"] - item["leaves"]) for row, item in pairs_of(rows, truth)]
    click.echo(
        f"{len(delays)} of {len(truth)} rows came, with {summary.cameras['dropped']} frames dropped. From an item's "
        f"leaving to its row: median {np.median(delays):+.0f} ms, worst {max(delays):+.0f} ms."
    )


@main.command()
@click.argument("bundle", type=FOLDER)
@click.argument("belt", type=FOLDER)
@click.option("--minutes", default=60, show_default=True, help="The film is repeated to at least this length.")
def memory(bundle: Path, belt: Path, minutes: int) -> None:
    """The command's resident memory in each sixth of a long film."""
    with tempfile.TemporaryDirectory() as folder:
        clip, output, samples = Path(folder, "line.ts"), Path(folder, "rows.csv"), []
        count = len(as_a_camera_sends(belt, clip, None, 360))
        clip.write_bytes(clip.read_bytes() * (repeats := -(-minutes * 60 * RATE // count)))
        command = [sys.executable, "-m", "fobor", "serve-batch", bundle, clip, "--items", "-o", output]
        with psutil.Popen(command) as run, suppress(psutil.Error):
            while run.poll() is None:
                samples.append(run.memory_info().rss / 1e6)
                time.sleep(1)
        sixths = ", ".join(f"{np.median(part):.0f}" for part in np.array_split(samples, 6))
        click.echo(f"{repeats} times the belt, or {repeats * count / RATE / 60:.0f} minutes: {sixths} MB.")


if __name__ == "__main__":
    main()
