"""The same rows from a Ray cluster. Ray Data schedules the work and retries it; each actor holds one detector.

The bundle travels through Ray's object store. The photos' paths must open on every node.
"""

import logging
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from fobor.bundle.bundle import BUNDLES, Bundle
from fobor.bundle.storage import PathLike
from fobor.errors import FoborError, require
from fobor.runtime.detector import Detector
from fobor.runtime.results import DecisionRule
from fobor.serving.drift import DriftMonitor
from fobor.serving.rows import Row
from fobor.serving.scoring import Scorer, run_id, score_rows
from fobor.system.streams import batched

PHOTOS_A_TASK = {"cpu": 32, "cuda": 4096}
# Tasks handed to Ray at once, which bounds the driver's memory.
TASKS_A_DATASET = 8192


class _Actor:
    """Tasks and replies are pickled lists, because a path need not be the UTF-8 that Arrow's strings are."""

    def __init__(self, contents: Any, loading: dict[str, Any]) -> None:
        import ray

        self.folder = tempfile.TemporaryDirectory(prefix="fobor-")
        for name, data in ray.get(contents[0]).items():
            (Path(self.folder.name) / name).write_bytes(data)
        self.detector = Detector.load(self.folder.name, **loading)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list[bytes]]:
        replies = []
        for task in batch["item"]:
            folder, paths = pickle.loads(task)
            rows = [
                row
                for part in score_rows(self.detector, [os.path.join(folder, path) for path in paths])
                for row in part
            ]
            replies.append(
                pickle.dumps(
                    (self.detector.describe(), [row | {"path": path} for row, path in zip(rows, paths, strict=True)])
                )
            )
        return {"item": replies}


@contextmanager
def cluster_scorer(path: PathLike, address: str, loading: dict[str, Any]) -> Iterator[Scorer]:
    """`address` is as `ray.init` takes it. "local" starts a cluster on this machine's loopback."""
    require("ray", "ray", "pyarrow")
    bundle = Bundle.open(path)
    rule = DecisionRule(bundle.manifest, loading.get("top", 1), loading.get("review", 0.0))
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray warns that a restarted actor may have lost its arguments, which the driver holds throughout.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, this keeps Linux to loopback too
    import ray

    with _connected(ray, address):
        resources = ray.cluster_resources()
        device = loading.get("device", "auto")
        if device.startswith("cuda") and not resources.get("GPU"):
            raise FoborError("the Ray cluster has no GPU. Use --device cpu.")
        kind = "cuda" if resources.get("GPU") and device != "cpu" else "cpu"
        actors = int(
            resources["GPU"] if kind == "cuda" else max(1, resources.get("CPU", 1) // loading.get("threads", 1))
        )
        cores = loading.get("threads", 1) if kind == "cpu" else max(1, min(16, int(resources.get("CPU", 1)) // actors))
        contents = [ray.put({name: bundle.path(name).read_bytes() for name in (*_flat(bundle), BUNDLES.manifest)})]
        arguments = (contents, {"workers": cores, "threads": cores, "throughput": True, **loading, "device": kind})
        used = {"engine": "no engine", "device": kind, "precision": bundle.manifest.precision}

        def rows(paths: Iterable[str], drift: DriftMonitor) -> Iterator[list[Row]]:
            tasks = (pickle.dumps((os.getcwd(), part)) for part in batched(paths, PHOTOS_A_TASK[kind]))
            for share in batched(tasks, TASKS_A_DATASET):
                dataset = ray.data.from_items(share, override_num_blocks=len(share)).map_batches(
                    _Actor,
                    fn_constructor_args=arguments,
                    batch_size=1,
                    compute=ray.data.ActorPoolStrategy(size=min(actors, len(share))),
                    num_cpus=cores,
                    num_gpus=int(kind == "cuda"),
                )
                for reply in dataset.iter_rows():
                    described, part = pickle.loads(reply["item"])
                    used.update(described, device=f"{min(actors, len(share))} Ray actors, {described['device']}")
                    drift.observe_rows(part, bundle)
                    yield part

        try:
            yield Scorer(rows, lambda: used, run_id(bundle, rule), rule)
        except ray.exceptions.RayError as error:
            raise FoborError(
                f"the Ray run failed: {str(error).strip().splitlines()[-1]} Mend that, then add --resume."
            ) from None


def _flat(bundle: Bundle) -> list[str]:
    if nested := [name for name in bundle.files if Path(name).name != name]:
        raise BUNDLES.damaged(bundle.folder, f"it lists {nested[0]}, which is not directly inside it")
    return list(bundle.files)


@contextmanager
def _connected(ray: Any, address: str) -> Iterator[None]:
    """A connection that the caller has already made is used, and left open."""
    ours = not ray.is_initialized()
    if ours:
        try:
            # Even with the dashboard and usage reports off, Ray's API server asks the clouds' metadata services
            # where it runs. Nothing here needs that server, so a cluster that we start has none.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise FoborError(
                f"there is no Ray cluster at {address} ({error}). Start one, or use --ray local."
            ) from None
    context = ray.data.DataContext.get_current().copy()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    try:
        with ray.data.DataContext.current(context):
            yield
    finally:
        if ours:
            ray.shutdown()
