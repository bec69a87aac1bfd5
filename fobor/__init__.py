"""Few-shot detectors that name the classes they know and say "unknown" for all else."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fobor.errors import FoborError, require
from fobor.system.version import __version__ as __version__

if TYPE_CHECKING:
    from fobor.analysis.demo import run_demo as run_demo
    from fobor.analysis.evaluation import evaluate as evaluate
    from fobor.analysis.explanation import explain as explain
    from fobor.analysis.inventory import info as info
    from fobor.analysis.report import report_results as report_results
    from fobor.analysis.speed import bench as bench
    from fobor.bundle.revisions import undo as undo
    from fobor.export.exporting import export_bundle as export_bundle
    from fobor.reviewing.running import review as review
    from fobor.runtime.results import Result as Result
    from fobor.serving.http.running import serve as serve
    from fobor.serving.serving import serve_batch as serve_batch
    from fobor.teaching.calibrating import calibrate as calibrate
    from fobor.teaching.detector import Detector as Detector
    from fobor.teaching.suggesting import suggest as suggest
    from fobor.teaching.teaching import teach as teach
    from fobor.toolkit.training import train as train

# Each is imported when first used, with the packages of the train extra that it needs.
_PUBLIC = {
    "train": ("toolkit.training", ("torch", "open_clip")),
    "export_bundle": ("export.exporting", ("torch", "onnxscript")),
    "teach": ("teaching.teaching", ()),
    "suggest": ("teaching.suggesting", ()),
    "review": ("reviewing.running", ()),
    "calibrate": ("teaching.calibrating", ()),
    "undo": ("bundle.revisions", ()),
    "serve_batch": ("serving.serving", ()),
    "serve": ("serving.http.running", ()),
    "Detector": ("teaching.detector", ()),
    "Result": ("runtime.results", ()),
    "evaluate": ("analysis.evaluation", ()),
    "explain": ("analysis.explanation", ()),
    "report_results": ("analysis.report", ()),
    "bench": ("analysis.speed", ()),
    "info": ("analysis.inventory", ()),
    "run_demo": ("analysis.demo", ("torch", "skimage")),
}
__all__ = ["FoborError", *_PUBLIC]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'fobor' has no attribute '{name}'")
    module, needs = _PUBLIC[name]
    require("train", *needs)
    if "torch" in needs and "OMP_WAIT_POLICY" not in os.environ:
        # torch's idle threads spin 300,000 times before they sleep, which starves its busy ones where cores are shared.
        # OpenMP reads this as torch loads.
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    return getattr(import_module(f"fobor.{module}"), name)
