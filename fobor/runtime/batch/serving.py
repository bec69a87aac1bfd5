"""`fobor serve-batch`: folders in, a row for every photo out."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fobor.errors import FoborError, check
from fobor.progress import log, progress
from fobor.runtime.batch.reading import read_rows
from fobor.runtime.batch.result_file import ResultFile, clear, lock
from fobor.runtime.batch.resuming import History, Places, Resumer
from fobor.runtime.batch.rows import Row, columns, stamp_of
from fobor.runtime.batch.scoring import Scorer, run_id, score_rows
from fobor.runtime.batch.sorting import Sorter
from fobor.runtime.batch.watching import Watcher
from fobor.runtime.bundle import BUNDLES, TRT_ENGINE
from fobor.runtime.detector import Detector
from fobor.runtime.photos.walk import Walk, read_path_list
from fobor.storage import PathLike


@dataclass
class Summary:
    """`verdicts` counts all rows, of which `resumed` were there already. `skipped` are files that are not photos."""

    used: dict[str, str] = field(default_factory=dict)
    verdicts: Counter[str] = field(default_factory=Counter)
    resumed: int = 0
    skipped: str = ""
    seconds: float = 0.0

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
        return "\n".join(lines + ([f"Skipped, as not photos: {self.skipped}."] if self.skipped else []))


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
    stop: threading.Event | None = None,
    ray: str | None = None,
    **loading: Any,
) -> Summary:
    """Write a row to `output` for each photo under `paths` and in the files `path_lists`.

    Setting `stop` ends the run, which with `watch` nothing else does. With `ray`, a cluster's address or
    "local", Ray Data does the scoring. The other keywords are `Detector.load`'s.
    """
    walk = Walk(paths)
    walk.paths += [path for listing in path_lists for path in read_path_list(listing)]
    check(bool(walk.paths), "no photos were named. Give a folder or a file, or --list FILE.")
    check("" not in (sort_into, ray), "--sort-into or --ray is empty. Give it a value, or leave it out.")
    check(bool(sort_into) or not dry_run, "--dry-run shows what --sort-into would do. Add --sort-into DIR.")
    check(bool(sort_into) or not sort_mode, "--sort-mode says how --sort-into files photos. Add --sort-into DIR.")
    check(not (ray and watch), "--watch runs on one machine. Leave out --ray.")
    check(not (loading and isinstance(bundle, Detector)), f"pass {', '.join(loading)} to Detector.load instead.")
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
        scorer = _scorer(stack, bundle, ray, loading)
        # A watched bundle may be taught more classes than it has now.
        names = columns(scorer.detector.top if watch and scorer.detector else scorer.rule.top)
        file = ResultFile(journal, names, scorer.run)
        stack.callback(file.close)
        done: set[bytes] = set()
        if resume:
            done = file.resume(Resumer(scorer.run, names, scorer.rule.classes, places, history, watch, bool(sorter)))
            for row in read_rows(journal):
                note(row)
        elif not watch and next(iter(walk), None) is None:
            skipped = f" (skipped: {walk.describe_skipped()})" if walk.skipped else ""
            raise FoborError(f"there are no photos in {', '.join(walk.paths[:3])}{skipped}. Check the path.")
        else:
            clear(output)
            file.start()
        summary.resumed, started = summary.verdicts.total(), time.perf_counter()

        def score(photos: Iterable[str]) -> Iterator[list[Row]]:
            new = (path for path in photos if not done or places.key(path, stamp_of(path)) not in done)
            return scorer.rows(takewhile(lambda _: not stop.is_set(), new))

        with progress(None, "Scoring", "photos") as bar:
            if not watch:
                stack.callback(_count_ahead(walk, len(done), bar).set)
            for rows in _watched(Watcher(walk, stop), score, scorer.detector) if watch else score(walk):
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
        summary.used, summary.skipped, summary.seconds = (
            scorer.used(),
            walk.describe_skipped(),
            time.perf_counter() - started,
        )
    errors = summary.verdicts["error"]
    check(
        watch or stop.is_set() or summary.verdicts.total() > errors,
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


def _scorer(stack: ExitStack, bundle: PathLike | Detector, ray: str | None, loading: dict[str, Any]) -> Scorer:
    if loading.get("trust_engine") and not isinstance(bundle, Detector):
        check(
            TRT_ENGINE in (BUNDLES.listed(Path(bundle)) or [TRT_ENGINE]),
            f"{bundle} holds no TensorRT engine to trust. Leave out --trust-engine.",
        )
    if ray:
        from fobor.runtime.batch.cluster import cluster_scorer

        if isinstance(bundle, Detector):
            rule, bundle = bundle.rule, bundle.bundle.folder
            loading = {"top": rule.top, "review": rule.review}
        return stack.enter_context(cluster_scorer(bundle, ray, loading))
    detector = (
        bundle
        if isinstance(bundle, Detector)
        else stack.enter_context(Detector.load(bundle, **{"throughput": True, **loading}))
    )
    run = run_id(detector.bundle, detector.rule)
    return Scorer(lambda paths: score_rows(detector, paths), detector.describe, run, detector.rule, detector)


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
        if detector and detector.refresh():
            log.info("%s has changed. New photos are scored with it as it is now.", detector.bundle.folder)
        for rows in score(ready) if ready else [[]]:
            yield [row for row in rows if row["verdict"] != "error" or not watcher.retry_later(row["path"])]
