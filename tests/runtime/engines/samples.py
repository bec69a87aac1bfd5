"""What several of the engines' test files run."""

import numpy as np

from fobor.runtime.engines import open_engines
from fobor.runtime.engines.base import EngineOptions
from tests.helpers import ROOT

# A bundle made on a CPU machine, whose int8 is unsigned.
CPU_INT8 = ROOT / "tests" / "fixtures" / "format-1" / "bundle"


def noise(graph, count):
    return list(np.random.default_rng(0).integers(0, 256, (count, graph.side, graph.side, 3), np.uint8))


def cpu_scores(graph, photos):
    return open_engines(graph, "cpu", "onnxruntime", EngineOptions())[0].run(photos)["score"]
