"""Time a bundle as cameras and services use it: a lone frame, the HTTP endpoint, and video. Run nothing else meanwhile.

PHOTOS is a folder of JPEGs. The endpoint needs `wrk`, and the video `ffmpeg`.
"""

import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import numpy as np
import psutil

import fobor
from bench.timing import FOBOR, show
from fobor.inputs.photos.walk import Walk
from fobor.serving.result_file import read_rows

TURNS, SECONDS, CLIENTS, FLAT_REQUESTS = 30, 10, 32, 100_000
FOOTAGE_SECONDS, FRAME_RATE = 100, 30


def predict_ms(detector: fobor.Detector, photo: object) -> float:
    times = []
    for _ in range(TURNS):
        started = time.perf_counter()
        detector.predict(photo)
        times.append(time.perf_counter() - started)
    return 1000 * float(np.median(times))


def batch_rate(bundle: Path, paths: list[str], scratch: Path, **options: float) -> float:
    summary = fobor.serve_batch(bundle, paths, scratch / "rows.jsonl", overwrite=True, **options)
    return summary.verdicts.total() / summary.seconds


def frames(bundle: Path, photos: list[str], _scratch: Path) -> None:
    detector, answered, sent, waits = fobor.Detector.load(bundle), threading.Semaphore(0), [], []
    frame = np.asarray(detector.bundle.manifest.preprocessing.picture(photos[0]).resize((640, 480)))

    def camera() -> Iterator[np.ndarray]:
        for _ in range(TURNS):
            sent.append(time.perf_counter())
            yield frame
            answered.acquire()

    detector.warm_up()
    for _ in detector.stream(camera()):
        waits.append(time.perf_counter() - sent[-1])
        answered.release()
    show("a lone frame through stream; predict", 1000 * np.median(waits), predict_ms(detector, frame), "ms")


@contextmanager
def started(*command: object) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    with subprocess.Popen([*map(str, command), "--port", str(port)]) as process:
        while process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"{address}/openapi.json"):
                break
            time.sleep(0.2)
        try:
            yield f"{address}/predict", psutil.Process(process.pid)
        finally:
            process.terminate()


def load(address: str, photo: str, clients: int, scratch: Path, seconds: int = SECONDS) -> float:
    """Requests a second."""
    (script := scratch / "post.lua").write_text(
        f'wrk.method = "POST"\nwrk.body = io.open([[{photo}]], "rb"):read("*a")'
    )
    command = ["wrk", "-t1", f"-c{clients}", f"-d{seconds}s", "--timeout=30s", f"-s{script}", address]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    if "Non-2xx" in said or "Socket errors" in said:
        raise click.ClickException(said)
    return float(said.partition("Requests/sec:")[2].split()[0])


def endpoint(bundle: Path, photos: list[str], scratch: Path) -> None:
    with started(*FOBOR, "-q", "serve", bundle) as (address, _):
        alone, busy = (load(address, photos[0], clients, scratch) for clients in (1, CLIENTS))
    show(f"{CLIENTS} clients; serve-batch", busy, batch_rate(bundle, photos, scratch), "photos/s")
    show(
        "one client; predict", 1000 / alone, predict_ms(fobor.Detector.load(bundle), Path(photos[0]).read_bytes()), "ms"
    )
    with started(sys.executable, "-m", "uvicorn", "bench.wrapper:app", "--log-level=warning") as (address, _):
        show(
            f"{CLIENTS} clients; FastAPI around open_clip", busy, load(address, photos[0], CLIENTS, scratch), "photos/s"
        )


def memory(bundle: Path, photos: list[str], scratch: Path) -> None:
    """For a tiny bundle, which answers that many requests in minutes."""
    with started(*FOBOR, "-q", "serve", bundle) as (address, process):
        sizes, done = [], 0.0
        while done < FLAT_REQUESTS:
            done += 5 * load(address, photos[0], CLIENTS, scratch, 5)
            sizes.append((done, sum(each.memory_info().rss for each in (process, *process.children())) / 1e6))
    for done, size in sizes[:: max(1, len(sizes) // 8)]:
        show(f"memory after {done:.0f} requests; at the end", size, sizes[-1][1], "MB")


def video(bundle: Path, photos: list[str], scratch: Path) -> None:
    """Photos that slide along in 1080p H.264, a new one each second, beside the same frames saved as JPEGs."""
    (listing := scratch / "list.txt").write_text(
        "".join(f"file '{path}'\nduration 1\n" for path in photos[:: len(photos) // FOOTAGE_SECONDS])
    )
    sliding = f"scale=2040:1080,fps={FRAME_RATE},crop=1920:1080:'4*mod(n,{FRAME_RATE})':0,format=yuv420p"
    ffmpeg, clip = ["ffmpeg", "-v", "error", "-y"], str(scratch / "clip.mp4")
    for name, keyframes in (("a keyframe a second, as cameras write", FRAME_RATE), ("one in 250 frames", 250)):
        coding = ["-preset", "superfast", "-g", str(keyframes), "-sc_threshold", "0", "-t", str(FOOTAGE_SECONDS)]
        subprocess.run(
            [*ffmpeg, "-f", "concat", "-safe", "0", "-i", listing, "-vf", sliding, *coding, clip], check=True
        )
        saving = ["-vf", f"select='not(mod(n,{FRAME_RATE}))'", "-fps_mode", "passthrough", "-q:v", "2"]
        subprocess.run([*ffmpeg, "-i", clip, *saving, scratch / "%03d.jpg"], check=True)
        rates, rows = [], []
        for paths, options in (([clip], {"every": 1}), (sorted(map(str, scratch.glob("*.jpg"))), {})):
            rates.append(max(batch_rate(bundle, paths, scratch, **options) for _ in range(2)))
            rows.append([(row["verdict"], row["label"]) for row in read_rows(scratch / "rows.jsonl")])
        same = sum(one[0] == other[0] for one, other in zip(*rows, strict=True))
        show(f"1080p with {name}; its frames as JPEGs ({same} of {len(rows[0])} verdicts agree)", *rates, "frames/s")


PARTS = {part.__name__: part for part in (frames, endpoint, video, memory)}


@click.command(help=__doc__)
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.argument("photos", type=click.Path(exists=True, path_type=Path))
@click.argument("parts", type=click.Choice(list(PARTS)), nargs=-1, required=True)
def main(bundle: Path, photos: Path, parts: tuple[str, ...]) -> None:
    for name in parts:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](bundle, list(Walk(photos.resolve())), Path(scratch))


if __name__ == "__main__":
    main()
