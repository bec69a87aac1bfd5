"""`fobor serve-batch`: folders in, a row for every photo out."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fobor.errors import FoborError, check
from fobor.progress import progress
from fobor.runtime.batch.result_file import STANDARD_OUTPUT, ResultFile, lock, photo_key
from fobor.runtime.batch.rows import Row, columns
from fobor.runtime.batch.scoring import Scorer, run_id, score_rows
from fobor.runtime.batch.sorting import Sorter
from fobor.runtime.batch.watching import Watcher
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
    sort_mode: str = "copy",
    dry_run: bool = False,
    watch: bool = False,
    stop: threading.Event | None = None,
    ray: str | None = None,
    **loading: Any,
) -> Summary:
    """Write a row to `output` for each photo under `paths` and in the files `path_lists`.

    With `watch` it goes on until `stop` is set. With `ray`, a cluster's address or "local", Ray Data does the scoring.
    The other keywords are `Detector.load`'s.
    """
    walk = Walk(paths)
    walk.paths += [path for listing in path_lists for path in read_path_list(listing)]
    check(bool(walk.paths), "no photos were named. Give a folder or a file, or --list FILE.")
    check(bool(sort_into) or not dry_run, "--dry-run shows what --sort-into would do. Add --sort-into DIR.")
    check(not (ray and watch), "--watch runs on one machine. Leave out --ray.")
    check(not (loading and isinstance(bundle, Detector)), f"pass {', '.join(loading)} to Detector.load instead.")
    sorter = Sorter(Path(sort_into), sort_mode, dry_run) if sort_into else None
    summary, output = Summary(), Path(output)

    def note(row: Row) -> None:
        summary.verdicts[row["verdict"]] += 1
        if sorter:
            sorter.file(row)

    with ExitStack() as stack:
        journal = stack.enter_context(lock(output, resume, overwrite))
        scorer = _scorer(stack, bundle, ray, loading)
        file = ResultFile(journal, columns(scorer.top), scorer.run)
        stack.callback(file.close)
        if not (watch or resume) and next(iter(walk), None) is None:
            skipped = f" (skipped: {walk.describe_skipped()})" if walk.skipped else ""
            raise FoborError(f"there are no photos in {', '.join(walk.paths[:3])}{skipped}. Check the path.")
        done = file.resume(note) if resume else file.start()
        summary.resumed, started = len(done), time.perf_counter()
        with progress(None, "Scoring", "photos") as bar:
            if watch:
                batches = _watched(Watcher(walk, stop or threading.Event()), scorer, file, done, summary)
            else:
                stack.callback(_count_ahead(walk, len(done), bar).set)
                batches = scorer.rows(path for path in walk if not done or photo_key(path) not in done)
            for rows in batches:
                file.append(rows)
                for row in rows:
                    note(row)
                bar.update(len(rows))
        summary.used, summary.skipped, summary.seconds = (
            scorer.used(),
            walk.describe_skipped(),
            time.perf_counter() - started,
        )
    errors = summary.verdicts["error"]
    check(
        watch or summary.verdicts.total() > errors,
        f"no photo could be scored, of {errors}. The error column of {output} says why.",
    )
    return summary


def _scorer(stack: ExitStack, bundle: PathLike | Detector, ray: str | None, loading: dict[str, Any]) -> Scorer:
    if ray:
        from fobor.runtime.batch.cluster import cluster_scorer

        return stack.enter_context(
            cluster_scorer(bundle.bundle.folder if isinstance(bundle, Detector) else bundle, ray, loading)
        )
    detector = (
        bundle
        if isinstance(bundle, Detector)
        else stack.enter_context(Detector.load(bundle, **{"throughput": True, **loading}))
    )
    run = run_id(detector.bundle, detector.rule)
    return Scorer(lambda paths: score_rows(detector, paths), detector.describe, run, detector.rule.top)


def _count_ahead(walk: Walk, done: int, bar: tqdm) -> threading.Event:
    """Give the bar its total without holding up the first row. Setting the event abandons that."""
    abandoned = threading.Event()

    def count() -> None:
        bar.total = max(0, sum(1 for _ in takewhile(lambda _: not abandoned.is_set(), Walk(walk.paths, False))) - done)

    if not bar.disable:
        threading.Thread(target=count, daemon=True).start()
    return abandoned


def _watched(
    watcher: Watcher, scorer: Scorer, file: ResultFile, done: set[bytes], summary: Summary
) -> Iterator[list[Row]]:
    for ready in watcher.rounds():
        if file.path != STANDARD_OUTPUT and any(photo_key(path) in done for path in ready):
            # Rows of photos that have since changed make way for new ones.
            summary.verdicts.clear()
            done = file.resume(lambda row: summary.verdicts.update([row["verdict"]]))
            ready = [path for path in ready if photo_key(path) not in done]
        for rows in scorer.rows(takewhile(lambda _: not watcher.stop.is_set(), ready)):
            kept = [row for row in rows if row["verdict"] != "error" or not watcher.retry_later(row["path"])]
            done.update(photo_key(row["path"]) for row in kept)
            yield kept
