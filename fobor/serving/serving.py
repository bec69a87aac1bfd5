"""`fobor serve-batch`: folders in, a row for every photo out."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, takewhile
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fobor.bundle.bundle import BUNDLES, TRT_ENGINE
from fobor.bundle.storage import PathLike
from fobor.errors import FoborError, check
from fobor.inputs.photos.walk import Walk
from fobor.inputs.video import sources as video
from fobor.inputs.video.cameras import Cameras
from fobor.runtime.detector import Detector
from fobor.serving.drift import DriftMonitor
from fobor.serving.footage import Footage
from fobor.serving.inputs import Inputs
from fobor.serving.reading import read_rows
from fobor.serving.result_file import ResultFile, clear, lock
from fobor.serving.resuming import History, Places, Resumer
from fobor.serving.rows import Row, columns, stamp_of
from fobor.serving.scoring import Scorer, run_id, score_rows
from fobor.serving.sorting import Sorter
from fobor.serving.watching import Watcher
from fobor.system.progress import progress


@dataclass
class Summary:
    """`verdicts` counts all rows, of which `resumed` were there already. `skipped` are files that are not photos.

    `cameras` counts their `dropped` frames and `reconnections`. `drift` says how the photos have drifted, if they have.
    """

    used: dict[str, str] = field(default_factory=dict)
    verdicts: Counter[str] = field(default_factory=Counter)
    resumed: int = 0
    skipped: str = ""
    seconds: float = 0.0
    cameras: Counter[str] = field(default_factory=Counter)
    drift: str = ""

    def __str__(self) -> str:
        total = self.verdicts.total()
        counts = [
            f"{self.verdicts[name]} {name}"
            for name in ("known", "unknown", "review", "error")
            if name != "review" or self.verdicts[name]
        ]
        lines = [
            f"{total} photos: {', '.join(counts)}." + (f" {self.resumed} were done before." if self.resumed else ""),
            "{engine} on {device}, {precision}: ".format(**self.used)
            + f"{(total - self.resumed) / max(self.seconds, 1e-9):.1f} photos/s over {self.seconds:.1f} s.",
        ]
        dropped, reconnections = self.cameras["dropped"], self.cameras["reconnections"]
        has_videos = any(f" {suffix}" in self.skipped for suffix in video.SUFFIXES)
        notes = {
            f"Skipped, as not photos: {self.skipped}.": self.skipped,
            "--every SECONDS scores the videos among them.": has_videos,
            f"Dropped {dropped} frames that came faster than they could be scored.": dropped,
            f"Connected again {reconnections} times.": reconnections,
            self.drift: self.drift,
        }
        return "\n".join(lines + [note for note, applies in notes.items() if applies])


def serve_batch(
    bundle: PathLike | Detector,
    paths: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    path_lists: Iterable[PathLike] = (),
    resume: bool = False,
    overwrite: bool = False,
    sort_into: PathLike | None = None,
    sort_mode: str | None = None,
    dry_run: bool = False,
    watch: bool = False,
    every: float | None = None,
    stop: threading.Event | None = None,
    ray: str | None = None,
    **loading: Any,
) -> Summary:
    """Write a row to `output` for each photo under `paths` and in the files `path_lists`.

    A video file, an RTSP address or a V4L2 device gets a row for each frame, or for one in `every` seconds. Setting
    `stop` ends the run, which with `watch` or a camera nothing else does. With `ray`, a cluster's address or "local",
    Ray Data does the scoring. The other keywords are `Detector.load`'s.
    """
    inputs = Inputs.of(paths, path_lists, every, watch)
    walk, endless = inputs.walk, watch or bool(inputs.cameras)
    check(not (ray and inputs.has_frames), "videos and cameras are scored on one machine. Leave out --ray.")
    check("" not in (sort_into, ray), "--sort-into or --ray is empty. Give it a value, or leave it out.")
    check(bool(sort_into) or not dry_run, "--dry-run shows what --sort-into would do. Add --sort-into DIR.")
    check(bool(sort_into) or not sort_mode, "--sort-mode says how --sort-into files photos. Add --sort-into DIR.")
    check(not (ray and watch), "--watch runs on one machine. Leave out --ray.")
    _check_engine_options(ray, **loading)
    sorter = Sorter(Path(sort_into), sort_mode or "copy", dry_run) if sort_into else None
    summary, output, stop = Summary(), Path(output), stop or threading.Event()
    places = Places([str(output), *walk.paths])
    history = History(places)

    def note(row: Row) -> None:
        summary.verdicts[row["verdict"]] += 1
        if sorter:
            sorter.file(row)

    with ExitStack() as stack:
        journal = stack.enter_context(lock(output, resume, overwrite))
        scorer = _scorer(stack, bundle, ray, loading, throughput=not inputs.cameras)
        detector, drift = scorer.detector, DriftMonitor(live=endless)
        cameras = None
        if detector and inputs.has_frames:
            footage = Footage(detector, every, stop, sorter.file_frame if sorter else None, drift)
            cameras = stack.enter_context(Cameras(inputs.cameras, footage.side, every)) if inputs.cameras else None
        # A watched bundle may be taught more classes than it has now.
        top, where = (detector.top, detector.where) if detector else (scorer.rule.top, loading.get("where", False))
        names = columns(top if endless else scorer.rule.top, inputs.has_frames, where)
        file = ResultFile(journal, names, scorer.run)
        stack.callback(file.close)
        done: set[bytes] = set()
        if resume:
            done = file.resume(Resumer(scorer.run, names, scorer.rule.classes, places, history, endless, bool(sorter)))
            for row in read_rows(journal):
                note(row)
        elif not endless and next(iter(walk), None) is None:
            skipped = f" (skipped: {walk.describe_skipped()})" if walk.skipped else ""
            raise FoborError(f"there are no photos in {', '.join(walk.paths[:3])}{skipped}. Check the path.")
        else:
            clear(output)
            file.start()
        summary.resumed, started = summary.verdicts.total(), time.perf_counter()

        def is_done(path: str, frame: int | None = None) -> bool:
            stamp = stamp_of(path) if frame is None else f"{stamp_of(path)} {frame}"
            return bool(done) and places.key(path, stamp) in done

        def score(files: Iterable[str]) -> Iterator[list[Row]]:
            new = takewhile(lambda _: not stop.is_set(), (path for path in files if not (done and is_done(path))))
            for is_video, some in groupby(new, inputs.is_video) if inputs.has_frames else [(False, new)]:
                if not is_video:
                    yield from scorer.rows(some, drift)
                for path in some if is_video else ():
                    yield from footage.of_file(path, partial(is_done, path))

        batches = _watched(Watcher(walk, stop), score, detector) if watch else score(walk)
        if cameras:
            batches, summary.cameras = chain(batches, footage.of_cameras(cameras)), cameras.counts
        with progress(None, "Scoring", "photos") as bar:
            if not (watch or inputs.has_frames):
                stack.callback(_count_ahead(walk, len(done), bar).set)
            for rows in batches:
                repeats = [history.repeated(row) for row in rows]
                file.append([row for row, repeat in zip(rows, repeats, strict=True) if not repeat])
                for row, repeat in zip(rows, repeats, strict=True):
                    if not repeat:
                        note(row)
                    elif sorter:
                        sorter.file(repeat)
                    if watch:
                        history.add(repeat or row)
                bar.update(len(rows))
        file.append([])
        summary.used, summary.skipped, summary.drift = scorer.used(), walk.describe_skipped(), drift.summary()
        summary.seconds = time.perf_counter() - started
    errors = summary.verdicts["error"]
    check(
        endless or stop.is_set() or summary.verdicts.total() > errors,
        f"no photo could be scored, of {errors}. The error column of {output} says why.",
    )
    return summary


def _check_engine_options(
    ray: str | None,
    device: str = "auto",
    engine: str = "auto",
    threads: int | None = None,
    trust_engine: bool = False,
    **_: Any,
) -> None:
    """Refuse an option that another leaves with no effect."""
    on_gpu = device.startswith("cuda") or engine == "tensorrt"
    check(threads is None or not on_gpu, "--threads is for engines on a CPU. Leave it out, or use --device cpu.")
    check(
        not trust_engine or (device != "cpu" and engine in ("auto", "tensorrt")),
        "--trust-engine is for TensorRT on a GPU. Leave it out, or change --device and --engine.",
    )
    check(not (ray and ":" in device), "Ray hands out the cluster's GPUs itself. Use --device cuda, with no number.")


def _scorer(
    stack: ExitStack, bundle: PathLike | Detector, ray: str | None, loading: dict[str, Any], throughput: bool = True
) -> Scorer:
    if loading.get("trust_engine") and not isinstance(bundle, Detector):
        check(
            TRT_ENGINE in (BUNDLES.listed(Path(bundle)) or [TRT_ENGINE]),
            f"{bundle} holds no TensorRT engine to trust. Leave out --trust-engine.",
        )
    if ray:
        from fobor.serving.cluster import cluster_scorer

        if isinstance(bundle, Detector):
            check(not loading, f"pass {', '.join(loading)} to Detector.load instead.")
            loading.update(top=bundle.rule.top, review=bundle.rule.review, where=bundle.where)
            bundle = bundle.bundle.folder
        return stack.enter_context(cluster_scorer(bundle, ray, loading))
    detector = stack.enter_context(Detector.given(bundle, loading, throughput))
    run = run_id(detector.bundle, detector.rule)
    return Scorer(partial(score_rows, detector), detector.describe, run, detector.rule, detector)


def _count_ahead(walk: Walk, done: int, bar: tqdm) -> threading.Event:
    """Give the bar its total without holding up the first row. Setting the event abandons that."""
    abandoned = threading.Event()

    def count() -> None:
        bar.total = max(0, sum(1 for _ in takewhile(lambda _: not abandoned.is_set(), Walk(walk.paths, False))) - done)

    if not bar.disable:
        threading.Thread(target=count, daemon=True).start()
    return abandoned


def _watched(
    watcher: Watcher, score: Callable[[list[str]], Iterator[list[Row]]], detector: Detector | None
) -> Iterator[list[Row]]:
    """An idle round gives no rows, which is the result file's cue to look for an editor's changes."""
    for ready in watcher.rounds():
        if detector:
            detector.refresh()
        for rows in score(ready) if ready else [[]]:
            yield [row for row in rows if row["verdict"] != "error" or not watcher.retry_later(row["path"])]
