"""Time each feature through the command line, Python and HTTP, on a small input and a large one.

BUNDLE is one of TASK, which holds test/known/ and test/near/. Cells are the best seconds of some rounds. A command's
time includes its start, while Python's `predict` and the server have the bundle loaded. Run nothing else meanwhile.
"""

import base64
import http.server
import json
import logging
import os
import shutil
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
from PIL import Image

import fobor
from bench.live import started
from bench.race import FOLDER, sample
from bench.timing import FOBOR, command

QUARTERS = [(0, 0, 0.5, 0.5), (0.5, 0, 1, 0.5), (0, 0.5, 0.5, 1), (0.5, 0.5, 1, 1)]

# A feature's name, its command line, its call in Python, and the bodies of its requests.
type Feature = tuple[str, list[object], Callable[[], object], list[dict[str, object]]]


class Webhook(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(204)
        self.end_headers()


def encoded(paths: list[str]) -> list[str]:
    return [base64.b64encode(Path(path).read_bytes()).decode() for path in paths]


def post(address: str, bodies: list[dict[str, object]]) -> None:
    for body in bodies:
        request = urllib.request.Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})
        urllib.request.urlopen(request).close()


def features(bundle: Path, task: Path, count: int, scratch: Path, webhook: str, clip: Path | None) -> Iterator[Feature]:
    """`bundle` is a copy, which is put back before each call."""
    detector, known, near = fobor.Detector.load(bundle), task / "test/known", sample(task / "test/near", count)
    photos, rows = sample(known, count), scratch / "rows.csv"
    serve, serve_batch = (
        ["serve-batch", bundle, "-o", "-"],
        partial(fobor.serve_batch, bundle, output=rows, overwrite=True),
    )
    yield f"{count} known photos", [*serve, *photos], partial(detector.predict, photos), [{"photos": encoded(photos)}]
    yield f"{count} unknown photos", [*serve, *near], partial(detector.predict, near), [{"photos": encoded(near)}]

    large = [str(scratch / f"{number}.jpg") for number in range(-(-count // len(QUARTERS)))]
    for source, path in zip(photos, large, strict=False):
        tile, sheet = Image.open(source).convert("RGB").resize((2000, 1500)), Image.new("RGB", (4000, 3000))
        for left, top, *_ in QUARTERS:
            sheet.paste(tile, (int(4000 * left), int(3000 * top)))
        sheet.save(path)
    yield (
        f"4 boxes in each of {len(large)} photos of 12 megapixels",
        [*serve, *large, *(f"--region={number}={','.join(map(str, box))}" for number, box in enumerate(QUARTERS))],
        partial(detector.predict, large, boxes=QUARTERS),
        [{"photo": photo, "boxes": QUARTERS} for photo in encoded(large)],
    )
    publish = partial(serve_batch, photos, publish=webhook)
    yield f"{count} rows to a webhook", [*serve, *photos, "--publish", webhook], publish, []
    if count == 1:
        yield "explain", ["explain", bundle, *photos], partial(fobor.explain, bundle, *photos), []
    elif clip:
        yield f"the items of {clip.name}", [*serve, clip, "--items"], partial(serve_batch, clip, items=True), []

    lesson = scratch / f"lesson-{count}"
    for path in map(Path, photos):
        (lesson / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, lesson / path.parent.name)
    yield f"eval on {count}", ["eval", bundle, "--known", lesson], partial(fobor.evaluate, bundle, lesson), []
    yield f"teach {count}", ["teach", bundle, lesson, "--force"], partial(fobor.teach, bundle, lesson, force=True), []
    if count > 1:
        yield f"calibrate on {count}", ["calibrate", bundle, lesson], partial(fobor.calibrate, bundle, lesson), []
        unlabelled = partial(fobor.teach, bundle, unlabelled=lesson)
        yield f"teach {count} unlabelled", ["teach", bundle, "--unlabelled", lesson], unlabelled, []


@click.command(help=__doc__)
@click.argument("bundle", type=FOLDER)
@click.argument("task", type=FOLDER)
@click.option("--clip", type=click.Path(exists=True, path_type=Path), help="A clip of things that pass.")
@click.option("--rounds", default=2, show_default=True)
def main(bundle: Path, task: Path, clip: Path | None, rounds: int) -> None:
    logging.disable(logging.WARNING)
    with (
        tempfile.TemporaryDirectory() as scratch,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as receiver,
        started(*FOBOR, "-q", "serve", bundle) as (address, _),
    ):
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        copy, webhook = Path(scratch, "bundle"), f"http://127.0.0.1:{receiver.server_port}/rows"
        os.environ["FOBOR_CACHE"] = f"{scratch}/cache"

        def seconds(work: Callable[[], object]) -> float:
            for folder in (copy, Path(scratch, "cache", "site")):
                shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(bundle, copy)
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

        shutil.copytree(bundle, copy)
        print("| | command line | Python | HTTP |\n|---|---|---|---|")
        for count in (1, 64):
            for name, words, call, bodies in features(copy, task, count, Path(scratch), webhook, clip):
                ways = partial(command, *FOBOR, "-q", *words), call, partial(post, address, bodies) if bodies else None
                cells = (f"{min(seconds(way) for _ in range(rounds)):.2f}" if way else "" for way in ways)
                print("|", " | ".join([name, *cells]), "|", flush=True)
        receiver.shutdown()


if __name__ == "__main__":
    main()
