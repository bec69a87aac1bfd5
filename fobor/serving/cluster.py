"""The same rows from a Ray cluster. Ray Data schedules the work and retries it; each actor holds one detector.

The bundle travels through Ray's object store. The photos' paths must open on every node.
"""

import logging
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from fobor.bundle.bundle import BUNDLES, Bundle
from fobor.errors import FoborError, require
from fobor.inputs.video.sources import public_name
from fobor.runtime.detector import Detector
from fobor.runtime.results import DecisionRule
from fobor.serving.captures import Capture
from fobor.serving.scoring import Batch, score
from fobor.system.files import PathLike

PHOTOS_A_TASK = {"cpu": 32, "cuda": 4096}
# Tasks handed to Ray at once, which bounds the driver's memory.
TASKS_A_DATASET = 8192


class _Actor:
    """Tasks and replies are pickled lists, because a path need not be the UTF-8 that Arrow's strings are."""

    def __init__(self, contents: Any, loading: dict[str, Any]) -> None:
        import ray

        self.folder = tempfile.TemporaryDirectory(prefix="fobor-")
        for name, data in ray.get(contents[0]).items():
            (path := Path(self.folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        self.detector = Detector.load(self.folder.name, **loading)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list[bytes]]:
        folder, captures = pickle.loads(batch["item"][0])
        found = [replace(capture, path=os.path.join(folder, capture.path)) for capture in captures]
        outcomes = [outcome for part in score(self.detector, found) for outcome in part.outcomes]
        for outcome, capture in zip(outcomes, captures, strict=True):
            outcome.row["path"] = capture.path
        return {"item": [pickle.dumps((self.detector.describe(), outcomes))]}


class Cluster:
    """Stands where a detector does. `loading` has the keywords for each actor's `Detector.load`."""

    def __init__(self, bundle: Bundle, loading: dict[str, Any]) -> None:
        import ray

        self.bundle, self.top, self.where = bundle, loading.get("top", 1), loading.get("where", False)
        self.rule = DecisionRule(bundle.manifest, self.top, loading.get("review", 0.0))
        resources, device = ray.cluster_resources(), loading.get("device", "auto")
        cpus, gpus = int(resources.get("CPU", 1)), 0 if device == "cpu" else int(resources.get("GPU", 0))
        if device.startswith("cuda") and not gpus:
            raise FoborError("the Ray cluster has no GPU. Use --device cpu.")
        self._device = "cuda" if gpus else "cpu"
        self._cores = max(1, min(16, cpus // gpus)) if gpus else loading.get("threads", 1)
        self._actors = gpus or max(1, cpus // self._cores)
        files = {name: bundle.path(name).read_bytes() for name in (*bundle.files, BUNDLES.manifest)}
        defaults = {"workers": self._cores, "threads": self._cores, "throughput": True}
        self._arguments = ([ray.put(files)], defaults | loading | {"device": self._device})
        self._used = {"engine": "no engine", "device": self._device, "precision": bundle.manifest.precision}

    def describe(self) -> dict[str, str]:
        return self._used

    def score(self, captures: Iterable[Capture]) -> Iterator[Batch]:
        import ray

        parts = batched(captures, PHOTOS_A_TASK[self._device], strict=False)
        tasks = (pickle.dumps((os.getcwd(), part)) for part in parts)
        for share in batched(tasks, TASKS_A_DATASET, strict=False):
            actors = min(self._actors, len(share))
            dataset = ray.data.from_items(share, override_num_blocks=len(share)).map_batches(
                _Actor,
                fn_constructor_args=self._arguments,
                batch_size=1,
                compute=ray.data.ActorPoolStrategy(size=actors),
                num_cpus=self._cores,
                num_gpus=int(self._device == "cuda"),
            )
            for reply in dataset.iter_rows():
                used, outcomes = pickle.loads(reply["item"])
                self._used = used | {"device": f"{actors} Ray actors, {used['device']}"}
                yield Batch(outcomes)


@contextmanager
def connect(bundle: PathLike, address: str, loading: dict[str, Any]) -> Iterator[Cluster]:
    """`address` is as `ray.init` takes it. A connection that the caller has already made is used, and left open."""
    require("ray", "ray", "pyarrow")
    opened = Bundle.open(bundle)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray warns that a restarted actor may have lost its arguments, which the driver holds throughout.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, this keeps Linux to loopback too
    import ray

    if ours := not ray.is_initialized():
        _start(ray, address)
    try:
        context = ray.data.DataContext.get_current().copy()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        with ray.data.DataContext.current(context):
            yield Cluster(opened, loading)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise FoborError(f"the Ray run failed: {cause} Mend that, then add --resume.") from None
    finally:
        if ours:
            ray.shutdown()


def _start(ray: Any, address: str) -> None:
    """Even with its dashboard and usage reports off, Ray's API server asks the clouds' metadata services where it runs.

    Ray has no switch for that server, but goes on without it when it can't have its port. So it gets an impossible one.
    """
    try:
        ray.init(
            address, include_dashboard=False, dashboard_port=-1, logging_level=logging.CRITICAL, log_to_driver=False
        )
    except (ConnectionError, ValueError) as error:
        name = public_name(address)
        cause = str(error) if name == address else "it did not answer"
        raise FoborError(f"there is no Ray cluster at {name} ({cause}). Start one, or use --ray local.") from None
