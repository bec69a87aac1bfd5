"""A bundle: the graph, its weights, its preprocessing and its threshold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fobor.errors import check
from fobor.runtime.photos.preprocessing import Preprocessing
from fobor.storage import PathLike, Store, digest

GRAPH = "graph.onnx"
ENCODER_WEIGHTS = "encoder.safetensors"
HEAD_WEIGHTS = "head.safetensors"
PROBE = "probe.safetensors"
TRT_ENGINE = "graph.engine"

INPUT = "pixels"
SERVED = ("score", "probabilities")
EXPLAINED = ("terms", "patch_map")


@dataclass(frozen=True)
class Calibration:
    """The threshold, and the scores of known photos that it came from.

    `margins` are those photos' log odds of the best class over the second. `expected` is the share of new known
    photos that should pass, between `low` and `high` with 90% confidence.
    """

    accept: float
    threshold: float
    scores: tuple[float, ...]
    margins: tuple[float, ...]
    source: str
    photos: int
    expected: float
    low: float
    high: float
    class_thresholds: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check(bool(self.scores) and len(self.scores) == len(self.margins), "the calibration scores are incomplete")
        check(all(map(math.isfinite, (self.threshold, *self.scores))), "the calibration scores are not finite")


@dataclass(frozen=True)
class Manifest:
    """`encoder` and `head` describe the torch modules that the graph was exported from."""

    classes: tuple[str, ...]
    preprocessing: Preprocessing
    backbone: str
    method: str
    score: str
    terms: tuple[str, ...]
    target: Literal["cpu", "gpu"]
    precision: str
    views: int
    encoder: dict[str, Any]
    head: dict[str, Any]
    calibration: Calibration
    probe_tolerance: float
    engine_built_for: str | None = None

    def __post_init__(self) -> None:
        check(bool(self.classes) and self.views >= 1, "it has no class or no view")


BUNDLES = Store("bundle", Manifest)


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    files: dict[str, str]

    @classmethod
    def open(cls, path: PathLike) -> "Bundle":
        """Refuses a bundle that is damaged, or whose graph could reach outside it."""
        folder = Path(path)
        manifest, files = BUNDLES.read(folder)
        for name in (GRAPH, ENCODER_WEIGHTS, HEAD_WEIGHTS, PROBE):
            if name not in files:
                raise BUNDLES.damaged(folder, f"{name} is missing")
        for fault in _graph_faults(folder / GRAPH):
            raise BUNDLES.damaged(folder, fault)
        return cls(folder.absolute(), manifest, files)

    @property
    def graph_id(self) -> str:
        """Names what is computed, whatever the threshold."""
        return digest([self.files[name] for name in (GRAPH, ENCODER_WEIGHTS, HEAD_WEIGHTS)])

    @property
    def size(self) -> int:
        return sum((self.folder / name).stat().st_size for name in self.files)


def _graph_faults(path: Path) -> Iterator[str]:
    """Vendor operators can load files and code, and a tensor can name any file as its data."""
    import onnx
    from google.protobuf.message import DecodeError, Message

    try:
        waiting: list[Message] = [onnx.load(path, format="protobuf", load_external_data=False)]
    except DecodeError:
        yield f"{GRAPH} is not ONNX"
        return
    while waiting:
        part = waiting.pop()
        if isinstance(part, onnx.NodeProto) and (part.domain or not onnx.defs.has(part.op_type)):
            yield f"its graph uses the operator {part.domain}:{part.op_type}, which is not standard ONNX"
        if isinstance(part, onnx.TensorProto):
            for entry in part.external_data:
                if entry.key == "location" and entry.value not in (ENCODER_WEIGHTS, HEAD_WEIGHTS):
                    yield f"its graph reads {entry.value}, which is not one of its weight files"
        elif not isinstance(part, onnx.ValueInfoProto):
            for descriptor, value in part.ListFields():
                if descriptor.message_type:
                    waiting.extend([value] if isinstance(value, Message) else value)
