"""What an export will make, settled and checked before any slow work."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fobor.errors import check, choose, require
from fobor.export.options import ExportOptions
from fobor.network.encoder import EncoderSpec
from fobor.network.scores import SCORES
from fobor.network.scores.base import HeadSpec
from fobor.network.views import draw_views
from fobor.runtime.engines.tensorrt import build as tensorrt
from fobor.runtime.machine import gpus
from fobor.runtime.photos.preprocessing import Preprocessing
from fobor.toolkit.model import Model

HOW_TO_GET = {
    "text": "a CLIP model",
    "background": "a model trained with --method mambo",
    "negatives": "a model trained with --set negative_labels=10000",
}


@dataclass(frozen=True)
class Plan:
    """`precisions` are tried in order. `scores` are the candidates, and the first is used unless unknowns choose."""

    target: Literal["cpu", "gpu"]
    precisions: tuple[str, ...]
    scores: tuple[str, ...]
    lightening: Literal["none", "free", "fast"]
    preprocessing: Preprocessing
    encoder: EncoderSpec
    weights: dict[str, Tensor]
    head: HeadSpec
    tensors: dict[str, Tensor]

    @property
    def views(self) -> int:
        return 1 + len(self.encoder.views)


def make_plan(model: Model, options: ExportOptions) -> Plan:
    require("cpu", "onnxruntime")
    known, weights = model.manifest, model.weights()
    on_gpu = options.trt or options.target == "gpu" or (options.target is None and bool(gpus()))
    if options.trt:
        trt = tensorrt.import_tensorrt(next(iter(gpus()), None), options.compute_capability)
        if options.compute_capability and tensorrt.is_rtx(trt):
            tensorrt.compute_capability(trt, options.compute_capability)

    projection = weights["projection.weight"]
    tensors = {
        "projection": projection.clone(),
        "bias": weights.get("projection.bias", torch.zeros(len(projection))).clone(),
        **model.texts(),
    }
    scores = _scores(options, tensors, len(known.classes))
    reads = {"pooled", "offset", *(name for score in scores for name in SCORES[score].reads)}
    preprocessing = known.preprocessing if options.tta else replace(known.preprocessing, margin=0)
    encoder = replace(
        known.encoder,
        outputs=tuple(name for name in known.encoder.outputs if name in reads),
        margin=preprocessing.margin,
        views=draw_views(known.seed) if options.tta else (),
    )
    check(
        encoder.family == "vit" or not options.fast,
        f"--fast works on CLIP's ViT backbones, not on {known.backbone}. Leave it out.",
    )
    # Only the fused score is refitted to merged features, and fp32 is the model that the others are compared with.
    may_merge = encoder.family == "vit" and scores[0] == "fused" and options.precision != "fp32"
    width = projection.shape[1]
    kept = 0 if options.ash is None else max(1, width - round(width * options.ash / 100))
    force = known.settings["force"] if known.method == "fa" else 0.0
    head = HeadSpec("", len(known.classes), (), options.temperature, known.logit_scale, kept, force)
    return Plan(
        "gpu" if on_gpu else "cpu",
        _precisions(options, on_gpu, weights),
        scores,
        "fast" if options.fast else "free" if may_merge and not options.all_patches else "none",
        preprocessing,
        encoder,
        weights,
        head,
        tensors,
    )


def _scores(options: ExportOptions, tensors: dict[str, Tensor], classes: int) -> tuple[str, ...]:
    def usable(name: str) -> bool:
        return set(SCORES[name].needs) <= set(tensors) and (classes > 1 or not SCORES[name].compares_classes)

    if options.score == "auto":
        names = tuple(filter(usable, SCORES))
        return names if options.unknown else names[:1]
    choose({"auto": None, **SCORES}, options.score, "score")
    for need in SCORES[options.score].needs:
        check(need in tensors, f"--score {options.score} needs {HOW_TO_GET.get(need)}. Use --score auto.")
    check(
        usable(options.score),
        f"--score {options.score} is a softmax over classes, so with one it is always 1. Use --score auto.",
    )
    return (options.score,)


def _precisions(options: ExportOptions, on_gpu: bool, weights: dict[str, Tensor]) -> tuple[str, ...]:
    """int8 covers linear layers, so it gains a convolutional network nothing."""
    if options.precision != "auto":
        return (options.precision,)
    linear, convolutional = (sum(w.numel() for w in weights.values() if w.ndim == rank) for rank in (2, 4))
    if on_gpu:
        return ("fp16", "fp32")
    return ("int8", "fp32") if linear > 2 * convolutional else ("fp32",)
