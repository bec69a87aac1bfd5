"""A bundle: the graph, its weights, its preprocessing and its threshold."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import msgspec
from safetensors.numpy import load_file

from fobor.bundle.precisions import PRECISIONS
from fobor.bundle.storage import Store
from fobor.calib.calibration import Calibration
from fobor.calib.support import Support
from fobor.errors import FoborError, check
from fobor.head.forward import Head
from fobor.head.spec import HeadSpec
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.system.files import PathLike, digest
from fobor.system.progress import log
from fobor.system.scratch import ScratchPath

GRAPH = "graph.onnx"
ENCODER_GRAPH = "encoder.onnx"
HEAD_GRAPH = "head.onnx"
SUPPORT = "support.safetensors"
ENCODER_WEIGHTS = "encoder.safetensors"
HEAD_WEIGHTS = "head.safetensors"
SELF_TEST = "probe.safetensors"
TRT_ENGINE = "graph.engine"
FILES = (GRAPH, ENCODER_GRAPH, HEAD_GRAPH, SUPPORT, ENCODER_WEIGHTS, HEAD_WEIGHTS, SELF_TEST, TRT_ENGINE)
# For `fobor undo`, each file that the last change replaced is kept as "previous.NAME", beside the earlier manifest.
PREVIOUS = "previous."
PREVIOUS_MANIFEST = f"{PREVIOUS}json"

INPUT = "pixels"
SERVED = ("score", "probabilities")
EXPLAINED = ("terms", "patch_map")
# Of a bundle that inspects each patch.
UNFAMILIAR = "unfamiliar"
# Where export has spelled an operator out, the last node's name is one of these, any epsilon, and the operator's input.
SPELLED_NORM, SPELLED_SOFTMAX = "spelled-norm", "spelled-softmax"

# Format 1 stored none of the constants that its scores depend on. These were their values.
FORMAT_1_CONSTANTS = {
    "best_patches": 10,
    "kernel_sharpness": 3.0,
    "least_distance": 1e-4,
    "r_mcm_top": 10,
    "neglabel_sharpness": 100.0,
}
FORMAT_1_MERGE_SHARPNESS = 400
# Formats 1 and 2 did not store this one, which only a fit needs.
FORMAT_2_CONSTANTS = {"shrinkage": 0.85}


@dataclass(frozen=True)
class Manifest:
    """The content of bundle.json. `encoder` and `head` describe what the graph was made from.

    `model` names the model, and `origin` all that the support set's features depend on. `changes` are the commands
    that have changed the bundle since its export, in order. `light` is each class's usual range of light.
    `probe_tolerance` is how far an engine's scores may miss the self-test, and `keep_suspects` keeps outliers in a fit.
    """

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
    model: str = ""
    origin: str = ""
    changes: tuple[str, ...] = ()
    keep_suspects: bool = False
    light: tuple[tuple[float, ...], ...] = ()

    def __post_init__(self) -> None:
        check(bool(self.classes) and self.views >= 1, "it has no class or no view")
        check(
            not self.light or [*map(len, self.light)] == [6] * len(self.classes), "its light does not fit its classes"
        )
        check(self.precision in PRECISIONS, f'its precision is "{self.precision}"')


BUNDLES = Store("bundle", Manifest, (*FILES, *(PREVIOUS + name for name in FILES), PREVIOUS_MANIFEST))


@dataclass(frozen=True)
class Bundle:
    """A bundle as it was when it was opened. No later change to `folder` reaches it.

    `files` has each file's checksum, and `checksum` covers those and the manifest.
    """

    folder: Path
    manifest: Manifest
    files: dict[str, str]
    checksum: str
    _copy: Path = field(compare=False, repr=False)

    @classmethod
    def open(cls, path: PathLike) -> Bundle:
        """Refuses a bundle that is damaged, or whose graph could reach outside it."""
        folder = Path(path)
        with ThreadPoolExecutor(1) as thread:  # copying and hashing take about as long as this import
            copying = thread.submit(_verified_copy, folder)
            import_module("onnx")
        manifest, files, checksum, copy = copying.result()
        needed = (GRAPH, ENCODER_WEIGHTS, HEAD_WEIGHTS, SELF_TEST, *([HEAD_GRAPH] if ENCODER_GRAPH in files else []))
        for name in needed:
            if name not in files:
                raise BUNDLES.damaged(folder, f"{name} is missing")
        for name in {GRAPH, ENCODER_GRAPH, HEAD_GRAPH} & set(files):
            for fault in _graph_faults(copy / name):
                raise BUNDLES.damaged(folder, fault)
        return cls(folder.absolute(), _upgraded(manifest), files, checksum, copy)

    @classmethod
    def replaced_at(cls, folder: Path) -> Bundle | None:
        """The bundle that an export to `folder` would replace. None if there is none that has anything to lose.

        A damaged bundle is an error, unless its manifest shows that it was never taught or calibrated.
        """
        if BUNDLES.is_vacant(folder):
            return None
        try:
            return cls.open(folder)
        except FoborError as error:
            with suppress(FoborError):
                manifest = BUNDLES.described(folder)
                was_calibrated = manifest.calibration.source == "site"  # format 1 lists no changes
                if not (manifest.changes or was_calibrated or (folder / PREVIOUS_MANIFEST).exists()):
                    return None
            raise FoborError(
                f"{error} Exporting over it would lose whatever `fobor teach` and `fobor calibrate` have added. "
                "Restore it from a copy, export to another folder, or pass --fresh to drop that."
            ) from None

    def path(self, name: str) -> Path:
        """The verified, private copy of one of its files, which lasts as long as this path or the bundle does."""
        return self._copy / name

    @property
    def revision(self) -> str:
        """A short name for exactly this state of the bundle, the same wherever it is copied."""
        return self.checksum[:12]

    @property
    def has_support(self) -> bool:
        """Format 1 has no support set, and nor has a bundle with one of the papers' scores."""
        return {SUPPORT, ENCODER_GRAPH} <= set(self.files)

    @property
    def inspects(self) -> bool:
        return "local" in self.manifest.terms

    def support(self) -> Support:
        return Support.load(self.path(SUPPORT))

    def head(self) -> Head:
        return Head.of(msgspec.convert(self.manifest.head, HeadSpec), load_file(self.path(HEAD_WEIGHTS)))

    @property
    def graph_id(self) -> str:
        """Names what is computed, whatever the threshold."""
        return digest([self.files[name] for name in (GRAPH, ENCODER_WEIGHTS, HEAD_WEIGHTS)])

    @property
    def size(self) -> int:
        return sum(self.path(name).stat().st_size for name in self.files)


def _verified_copy(folder: Path) -> tuple[Manifest, dict[str, str], str, Path]:
    """Engines map their weights from files, so they get a copy of their own that nothing else writes to."""
    try:
        copy = ScratchPath.create()
        return *BUNDLES.read(folder, copy), copy
    except OSError as error:  # a full or read-only disk should not stop a line
        log.warning(
            "%s can't be copied to a temporary folder (%s), so its own files are used, and must not be changed "
            "meanwhile. Set TMPDIR to a folder with room for it.",
            folder,
            error.strerror,
        )
    return *BUNDLES.read(folder), folder.absolute()


def _upgraded(manifest: Manifest) -> Manifest:
    """A manifest of any format, as the present one has it."""
    encoder, options = manifest.encoder, manifest.encoder.get("options")
    if "constants" not in manifest.head and isinstance(options, dict) and options.get("merges"):
        encoder = encoder | {"options": options | {"merge_sharpness": FORMAT_1_MERGE_SHARPNESS}}
    constants = FORMAT_2_CONSTANTS | manifest.head.get("constants", FORMAT_1_CONSTANTS)
    return replace(manifest, encoder=encoder, head=manifest.head | {"constants": constants})


def _graph_faults(path: Path) -> Iterator[str]:
    """Vendor operators can load files and code, and a tensor can name any file as its data."""
    import onnx
    from google.protobuf.message import DecodeError, Message

    try:
        waiting: list[Message] = [onnx.load(path, format="protobuf", load_external_data=False)]
    except DecodeError:
        yield f"{path.name} is not ONNX"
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
