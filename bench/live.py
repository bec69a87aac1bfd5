"""Try a bundle as cameras and services use it. Run nothing else meanwhile.

frames, endpoint and video time a real bundle. endpoint and memory need `wrk`, and video needs `ffmpeg`.
rollouts, crowd and uploads put a server on the loopback under strain, and fail if it misses its promise.
With no --bundle and --photos, a tiny bundle and photos for it are generated.
"""

import base64
import http.client
import io
import json
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import numpy as np
import psutil
from PIL import Image

import fobor
from bench.photos import class_photo
from bench.timing import FOBOR, show
from fobor.inputs.photos.walk import Walk
from fobor.serving.result_file import read_rows

TURNS, SECONDS, CLIENTS, FLAT_REQUESTS = 30, 10, 32, 100_000
FOOTAGE_SECONDS, FRAME_RATE = 100, 30
ROLLOUTS, IDLE, STALLED, MEMORY_BOUND_MB = 50, 2000, 200, 1500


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
            sizes.append((done, megabytes(process)))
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


def ask(address: str, body: bytes | None = None, kind: str = "application/octet-stream") -> tuple[int, Any]:
    """The status and the JSON of one request on a new connection. With no body it asks for /health."""
    with closing(http.client.HTTPConnection(urlsplit(address).netloc, timeout=600)) as connection:
        connection.request(
            *(("POST", "/predict", body) if body else ("GET", "/health")), headers={"Content-Type": kind}
        )
        return (response := connection.getresponse()).status, json.load(response)


def connect(address: str, start: bytes = b"") -> socket.socket:
    """A client that sends `start` and then nothing more."""
    client = socket.create_connection(("127.0.0.1", urlsplit(address).port), 60)
    with suppress(ConnectionError):
        client.sendall(start)
    return client


def stalled_upload(stated: int, sent: int) -> bytes:
    return b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % stated + bytes(sent)


@contextmanager
def repeating(work: Callable[[], object], threads: int = 1) -> Iterator[None]:
    """Do `work` again and again in the background. An error in it is raised when the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.is_set():
            work()

    with ThreadPoolExecutor(threads) as executor:
        loops = [executor.submit(repeat) for _ in range(threads)]
        try:
            yield
        finally:
            ended.set()
    for loop in loops:
        loop.result()


def megabytes(process: psutil.Process) -> float:
    """The resident size of a process and its children, which counts the libraries that they share once for each."""
    total = 0
    for each in (process, *process.children()):
        with suppress(psutil.NoSuchProcess):
            total += each.memory_info().rss
    return total / 1e6


def promise(holds: bool, what: str) -> None:
    print(f"{'kept' if holds else 'MISSED'}: {what}", flush=True)
    if not holds:
        sys.exit(1)


def tiny_model(folder: Path, depth: int = 3) -> Path:
    from bench.seeded import TINY_VIT, seeded_model

    return seeded_model(folder, TINY_VIT | {"depth": depth}, classes=3, shots=8)


def copy_slowly(source: Path, target: Path, random: np.random.Generator) -> None:
    """Overwrite each file in place, in any order and in pieces, as `cp -r` does over a slow link."""
    for name in random.permutation(sorted(path.name for path in source.iterdir())):
        data = (source / name).read_bytes()
        with (target / name).open("wb", buffering=0) as file:
            for part in range(4):
                time.sleep(0.08)
                file.write(data[len(data) * part // 4 : len(data) * (part + 1) // 4])


def rollouts(bundle: Path, photos: list[str], scratch: Path) -> None:
    """Every answer must be what a detector of its revision gives, and that must be the last bundle or the next."""
    served, model = shutil.copytree(bundle, scratch / "served"), tiny_model(scratch / "model", depth=2)
    bodies, random = [Path(photo).read_bytes() for photo in photos[:: len(photos) // 4]], np.random.default_rng(0)
    changes: list[Callable[[int], object]] = [
        lambda n: fobor.teach(served, {"new": [class_photo(5, 10 * n + k) for k in range(8)]}),
        lambda _: fobor.export_bundle(model, served, precision="fp32", target="cpu", fresh=True),
        lambda _: copy_slowly(bundle, served, random),
    ]
    expected: list[list[fobor.Result]] = []
    answers, sizes, live = [], [], 0

    def record() -> str:
        with fobor.Detector.load(served, device="cpu") as detector:
            expected.append([detector.predict(body)[0] for body in bodies])
            return detector.revision

    def client() -> None:
        for number, body in enumerate(bodies):
            oldest, began = live, time.perf_counter()
            answers.append((*ask(address, body), number, oldest, live + 1, time.perf_counter() - began))
            time.sleep(0.02)

    def agree(got: dict[str, Any], wanted: fobor.Result) -> bool:
        same = all(got[name] == getattr(wanted, name) for name in ("revision", "verdict", "label"))
        return same and abs(got["score"] - wanted.score) < 1e-3

    record()
    with started(*FOBOR, "-q", "serve", served, "--device", "cpu") as (address, process), repeating(client, 4):
        for rollout in range(ROLLOUTS):
            changes[rollout % len(changes)](rollout)
            revision, deadline = record(), time.monotonic() + 120
            while ask(address)[1]["revision"] != revision:
                if time.monotonic() > deadline:
                    promise(False, f"rollout {rollout + 1} is taken up")
                time.sleep(0.05)
            live += 1
            time.sleep(0.3)
            sizes.append(megabytes(process))
    failed = sum(status != 200 for status, *_ in answers)
    wrong = sum(
        not any(agree(answer["results"][0], each[number]) for each in expected[oldest : newest + 1])
        for status, answer, number, oldest, newest, _ in answers
        if status == 200
    )
    moves = np.abs(np.diff([[result.score for result in each] for each in expected], axis=0)).max(1)
    seconds = [answer[-1] for answer in answers]
    print(f"each rollout moves some score by {moves.min():.2f} or more, and an answer may be off by 0.001")
    print(f"a request takes {1000 * np.median(seconds):.0f} ms at the median, and {1000 * max(seconds):.0f} ms at most")
    print("memory after every tenth rollout:", ", ".join(f"{size:.0f}" for size in sizes[9::10]), "MB")
    promise(not failed + wrong, f"{live} rollouts, {len(answers)} requests, {failed} failed, {wrong} wrong")


def crowd(bundle: Path, photos: list[str], _scratch: Path) -> None:
    """Quiet and crowded rounds take turns. The server has 1,024 open files, as under systemd."""
    body, usual, crowded = Path(photos[0]).read_bytes(), [], []
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2 * IDLE), most))

    def timed() -> float:
        began = time.perf_counter()
        if (status := ask(address, body)[0]) != 200:
            promise(False, f"an ordinary client is answered, and not refused with {status}")
        return 1000 * (time.perf_counter() - began)

    with started("sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *FOBOR, "-q", "serve", bundle) as (address, _):
        for _ in range(5):
            usual += [timed() for _ in range(100)]
            with ExitStack() as others:
                for start in [stalled_upload(10**6, 10**5)] * STALLED + [b""] * IDLE:
                    others.enter_context(connect(address, start))
                crowded += [timed() for _ in range(100)]
    ours, theirs = float(np.median(crowded)), float(np.median(usual))
    show(f"median latency among {IDLE} idle and {STALLED} stalled connections; without", ours, theirs, "ms")
    promise(ours <= 2 * theirs, f"within twice the usual. The slowest took {max(crowded):.0f} ms")


def uploads(bundle: Path, _photos: list[str], _scratch: Path) -> None:
    """The peak memory of a server with four decode workers, under each kind of heavy upload and then all at once."""

    def blank(mode: str, side: int, kind: str, **options: Any) -> bytes:
        Image.new(mode, (side, side)).save(file := io.BytesIO(), kind, **options)
        return file.getvalue()

    part = b'--x\r\nContent-Disposition: form-data; name="photos"; filename="a"\r\n\r\n%s\r\n' % bytes(490_000)
    filler = blank("RGB", 64, "PNG").ljust(31_900_000, b"\0")
    kinds: dict[str, tuple[Any, ...]] = {
        "a PNG of 240 megapixels": (blank("L", 15_500, "PNG"),),
        "a PNG of 49 megapixels with alpha": (blank("RGBA", 7000, "PNG"),),
        "a 16-bit TIFF of 16 megapixels": (blank("I;16", 4000, "TIFF", compression="tiff_lzw"),),
        "a progressive JPEG of 100 megapixels": (blank("RGB", 10_000, "JPEG", progressive=True, subsampling=0),),
        "a WebP of 36 megapixels": (blank("RGBA", 6000, "WEBP", lossless=True, method=0),),
        "a body of 32 MB": (filler,),
        "a form of 32 MB": (part * 64 + b"--x--\r\n", "multipart/form-data; boundary=x"),
        "JSON of 32 MB": (b'{"photo": "%s"}' % base64.b64encode(filler[:23_000_000]),),
    }
    rounds = {name: [request] * (16 if "32 MB" in name else 4) for name, request in kinds.items()}
    rounds["all those, among 1,000 stalled uploads"] = [*kinds.values()] * 2 + [(filler,)] * 8
    sizes: list[float] = []

    def outcome(request: tuple[Any, ...]) -> str:
        try:
            status, answer = ask(address, *request)
        except ConnectionError:
            return "closed"
        return answer["results"][0]["verdict"] if status == 200 else str(status)

    with (
        started(*FOBOR, "-q", "serve", bundle, "--workers", 4) as (address, process),
        repeating(lambda: sizes.append(megabytes(process)) or time.sleep(0.05)),
    ):
        print(f"at rest: {megabytes(process):.0f} MB")
        for name, requests in rounds.items():
            first = len(sizes)
            with ExitStack() as others, ThreadPoolExecutor(len(requests)) as clients:
                for _ in range(1000 if "stalled" in name else 0):
                    others.enter_context(connect(address, stalled_upload(32 * 10**6, 10**6)))
                got = Counter(clients.map(outcome, requests))
            print(f"{name}: {max(sizes[first - 1 :]):.0f} MB, {dict(got)}", flush=True)
    promise(max(sizes) < MEMORY_BOUND_MB, f"a peak of {max(sizes):.0f} MB, where the bound is {MEMORY_BOUND_MB}")


PARTS = {part.__name__: part for part in (frames, endpoint, video, memory, rollouts, crowd, uploads)}


@click.command(help=__doc__)
@click.argument("parts", type=click.Choice(list(PARTS)), nargs=-1, required=True)
@click.option("--bundle", type=click.Path(exists=True, path_type=Path))
@click.option("--photos", type=click.Path(exists=True, path_type=Path), help="A folder of JPEGs.")
def main(parts: tuple[str, ...], bundle: Path | None, photos: Path | None) -> None:
    with tempfile.TemporaryDirectory() as made:
        if not bundle:
            bundle = Path(made, "bundle")
            fobor.export_bundle(tiny_model(Path(made, "model")), bundle, precision="fp32", target="cpu")
        if not photos:
            (photos := Path(made, "photos")).mkdir()
            for number in range(FOOTAGE_SECONDS):
                class_photo(number // 25, 100 + number).save(photos / f"{number:03}.jpg")
        for name in parts:
            with tempfile.TemporaryDirectory() as scratch:
                PARTS[name](bundle, list(Walk(photos.resolve())), Path(scratch))


if __name__ == "__main__":
    main()
