"""`fobor serve-batch`: a source's captures go through the detector, and their rows go to the sinks."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from fobor.bundle.bundle import BUNDLES, TRT_ENGINE
from fobor.errors import check
from fobor.inputs.video.frames import TRIMS
from fobor.inputs.video.sources import public_name
from fobor.runtime.detector import Detector
from fobor.runtime.engines import parse_device
from fobor.serving import cluster
from fobor.serving.captures import Source
from fobor.serving.drift import DriftMonitor, drift_sink
from fobor.serving.ledger import Ledger
from fobor.serving.metrics import metrics_sink
from fobor.serving.publishing import Publisher
from fobor.serving.regions import cut_up
from fobor.serving.result_file import ResultFile, claim
from fobor.serving.resuming import EarlierRows
from fobor.serving.rows import columns
from fobor.serving.scoring import Batch, Sink, run_id, score, score_items
from fobor.serving.sorting import Sorter
from fobor.serving.sources import Inputs
from fobor.serving.summary import Summary, progress_sink
from fobor.system.files import PathLike
from fobor.system.machine import usable_cores
from fobor.system.signals import handling

type Scorer = Detector | cluster.Cluster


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
    items: bool = False,
    regions: Mapping[str, Any] | None = None,
    publish: str | None = None,
    metrics: int | None = None,
    stop: threading.Event | None = None,
    ray: str | None = None,
    **loading: Any,
) -> Summary:
    """Write a row to `output` for each photo under `paths` and in the files `path_lists`.

    A video file, a camera's address or a V4L2 device gets a row for each frame, or for one in `every` seconds. Setting
    `stop` ends the run. With no `stop`, Ctrl-C or SIGTERM ends a `watch` or a camera's run in the same orderly way.
    With `ray`, a cluster's address or "local", Ray Data does the scoring. The other keywords are `Detector.load`'s.

    With `items`, a row is for a thing that passes the camera. `regions` maps names to boxes, which get a row each.
    Rows also go to the MQTT topic or the webhook that `publish` names, and their counts to the port `metrics`.
    """
    path_lists, output = list(path_lists), Path(output)
    _check_names(bundle, *path_lists)
    _check_sorting(sort_into, sort_mode, dry_run)
    inputs = Inputs(paths, path_lists, every, watch, stop or threading.Event(), items, regions)
    publisher = None if publish is None else Publisher(publish)
    noun = "item" if items else "region" if regions else "photo"
    _check_loading(bundle, ray, inputs, **loading)
    sorter = Sorter(Path(sort_into), sort_mode or "copy", dry_run) if sort_into else None
    summary, ledger, drift = Summary(noun=noun), Ledger(watch), DriftMonitor(live=inputs.is_endless)
    # These also see the rows of earlier runs.
    bookkeepers: list[Sink] = [summary.count, sorter] if sorter else [summary.count]

    with ExitStack() as stack:
        if inputs.is_endless and not stop:
            stack.enter_context(handling((signal.SIGINT, signal.SIGTERM), lambda _: inputs.stop.set()))
        stack.enter_context(claim(output, resume, overwrite))
        outlets: list[Sink] = [] if metrics is None else [stack.enter_context(metrics_sink(metrics))]
        scorer = stack.enter_context(_scorer(bundle, ray, loading, inputs))
        # The bundle of an endless run may be taught more classes than it has now.
        top = scorer.top if inputs.is_endless else scorer.rule.top
        names = columns(top, inputs.has_frames, scorer.where, items, bool(regions))
        file = ResultFile(output, names, inputs.is_endless)
        if resume:
            earlier = EarlierRows(file.earlier, [str(output), *inputs.walk.paths], scorer.rule.classes)
            earlier.check_run(run := run_id(scorer.bundle, scorer.rule), names, inputs.is_endless)
            if sorter:
                earlier.check_labels(run)
            _deliver(earlier.replay(ledger, sorter.lacks_frame if sorter else None), bookkeepers)
        else:
            inputs.check_not_empty()
        if publisher:
            outlets.append(stack.enter_context(publisher.sending(names)))
        source = stack.enter_context(inputs.opened(scorer.bundle.manifest.preprocessing.least_side(), ledger))
        if not resume:
            file.clear()
        stack.enter_context(file.appending())
        bar = progress_sink(None if watch or inputs.has_frames or regions else inputs.walk.paths, summary.resumed, noun)
        sinks: list[Sink] = [file, *outlets, *bookkeepers, drift_sink(drift, scorer.bundle), stack.enter_context(bar)]
        started = time.perf_counter()
        _deliver(map(ledger.compare, _scored(source, scorer, inputs)), sinks)
        summary.seconds, summary.used, summary.drift = time.perf_counter() - started, scorer.describe(), drift.summary()
    summary.skipped, summary.cameras = inputs.walk.describe_skipped(), inputs.camera_counts
    errors = summary.verdicts["error"]
    check(
        inputs.is_endless or inputs.stop.is_set() or summary.verdicts.total() > errors or (items and not errors),
        f"no photo could be scored, of {errors}. The error column of {output} says why.",
    )
    if publisher:
        publisher.check_all_sent(output)
    return summary


def _scored(source: Source, scorer: Scorer, inputs: Inputs) -> Iterator[Batch]:
    for captures in source:
        if isinstance(scorer, cluster.Cluster):
            yield from scorer.score(captures)
        else:
            if inputs.is_endless:
                scorer.refresh()
            if inputs.items:
                yield from score_items(scorer, captures)
            else:
                yield from score(scorer, cut_up(captures, scorer) if inputs.regions else captures)


def _deliver(batches: Iterable[Batch], sinks: list[Sink]) -> None:
    for batch in batches:
        for sink in sinks:
            sink(batch)


def _scorer(
    bundle: PathLike | Detector, ray: str | None, loading: dict[str, Any], inputs: Inputs
) -> AbstractContextManager[Scorer]:
    if not ray:
        if inputs.items and inputs.cameras and not isinstance(bundle, Detector):
            loading = _for_live_items(loading.get("device", "auto")) | loading
        return Detector.given(bundle, loading, throughput=not inputs.cameras)
    if not isinstance(bundle, Detector):
        return cluster.connect(bundle, ray, loading)
    check(not loading, f"pass {', '.join(loading)} to Detector.load instead.")
    return cluster.connect(
        bundle.bundle.folder, ray, {"top": bundle.top, "review": bundle.rule.review, "where": bundle.where}
    )


def _for_live_items(device: str) -> dict[str, Any]:
    """On a CPU each view of an item gets a thread of its own.

    Threads that share one batch wait for each other at every layer, whenever following the camera takes a core away.
    """
    if parse_device(device):
        return {}
    return {"throughput": True, "batch_size": 1, "threads": max(len(TRIMS), usable_cores())}


def _check_names(*files: object) -> None:
    """The message for a missing file would show the password of an address that was given in its place."""
    for name in map(str, files):
        check(public_name(name) == name, f"{public_name(name)} is an address. Name the bundle first, then the cameras.")


def _check_sorting(sort_into: PathLike | None, sort_mode: str | None, dry_run: bool) -> None:
    check(sort_into != "", "--sort-into is empty. Give it a folder, or leave it out.")
    check(bool(sort_into) or not dry_run, "--dry-run shows what --sort-into would do. Add --sort-into DIR.")
    check(bool(sort_into) or not sort_mode, "--sort-mode says how --sort-into files photos. Add --sort-into DIR.")


def _check_loading(
    bundle: PathLike | Detector,
    ray: str | None,
    inputs: Inputs,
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
    check(ray != "", "--ray is empty. Give it an address, or leave it out.")
    check(not (ray and inputs.has_frames), "videos and cameras are scored on one machine. Leave out --ray.")
    check(not (ray and inputs.watch), "--watch runs on one machine. Leave out --ray.")
    check(not (ray and inputs.regions), "--region runs on one machine. Leave out --ray.")
    check(not (ray and ":" in device), "Ray hands out the cluster's GPUs itself. Use --device cuda, with no number.")
    if trust_engine and not isinstance(bundle, Detector):
        check(
            TRT_ENGINE in (BUNDLES.listed(Path(bundle)) or [TRT_ENGINE]),
            f"{bundle} holds no TensorRT engine to trust. Leave out --trust-engine.",
        )
