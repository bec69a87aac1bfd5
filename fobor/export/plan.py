"""What an export will make, settled and checked before any slow work."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from fobor.bundle.precisions import EXACT
from fobor.errors import check, choose, require
from fobor.export.options import ExportOptions
from fobor.head.forward import Head
from fobor.head.scores import SCORES, constants_of, reads
from fobor.head.spec import Arrays, HeadSpec
from fobor.head.terms import TERMS
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.network.backbones import MERGING_FAMILIES
from fobor.network.encoder import EncoderSpec
from fobor.network.scout import SCOUT_OUTPUTS
from fobor.network.summaries import SUMMARIES
from fobor.network.views import draw_views
from fobor.runtime.engines.tensorrt import build as tensorrt
from fobor.system.machine import gpus
from fobor.system.progress import log
from fobor.toolkit.model import Model

HOW_TO_GET = {
    "text": "a model with a text tower, such as the default",
    "background": "a model trained with --method mambo",
    "negatives": "a model trained with --set negative_labels=10000",
}
TUNED_TERMS = ("prompt", "patches")


@dataclass(frozen=True)
class Plan:
    """`precisions` are tried in order. `heads` are not yet fitted, and the first is used unless unknowns choose.

    `fold_texts` are the text features of prompts that have each not seen one fold of the photos. Without them, tuned
    prompts `flatter` the training photos.
    """

    target: Literal["cpu", "gpu"]
    precisions: tuple[str, ...]
    merging: Literal["none", "free", "fast"]
    preprocessing: Preprocessing
    encoder: EncoderSpec
    weights: dict[str, Tensor]
    heads: tuple[Head, ...]
    fold_texts: np.ndarray | None
    flatter: bool

    @property
    def views(self) -> int:
        return 1 + len(self.encoder.views)


def make_plan(model: Model, options: ExportOptions, inspects: bool = False) -> Plan:
    require("cpu", "onnxruntime")
    manifest, weights = model.manifest, model.weights()
    on_gpu = options.trt or options.target == "gpu" or (options.target is None and bool(gpus()))
    if options.trt:
        trt = tensorrt.import_tensorrt(next(iter(gpus()), None), options.compute_capability)
        if options.compute_capability and tensorrt.is_rtx(trt):
            tensorrt.compute_capability(trt, options.compute_capability)

    tensors = model_tensors(weights, model.texts())
    force = manifest.settings["force"] if manifest.method == "fa" else 0.0
    spec = HeadSpec("", len(manifest.classes), (), options.temperature, manifest.logit_scale, force=force)
    if options.ash is not None and (final := tensors.get("projection", tensors.get("text"))) is not None:
        width = final.shape[1]
        spec = replace(spec, ash=max(1, width - round(width * options.ash / 100)))
    outputs = (*shipped_outputs(manifest.encoder), *(["tokens"] if inspects else []))
    scores = _scores(options, tensors, outputs, spec.classes)
    # On a GPU a whole batch takes hardly longer than a part of one, and a map of defects needs the large encoder.
    scout = manifest.scout if SCORES[scores[0]].weighted and not (on_gpu or inspects) else None
    check(bool(scout) or not options.no_scout, "this bundle has no scout in any case. Leave out --no-scout.")
    scout = None if options.no_scout else scout
    heads = tuple(unfitted_head(score, spec, tensors, outputs + (SCOUT_OUTPUTS if scout else ())) for score in scores)
    _check_effects(options, heads[0], manifest.encoder.family, manifest.backbone)

    # The default score keeps the patches even where no term reads them, for `explain`.
    wanted = {"pooled", "offset"}.union(*(reads(SCORES[score].terms) for score in scores))
    preprocessing = manifest.preprocessing if options.tta else replace(manifest.preprocessing, margin=0)
    encoder = replace(
        manifest.encoder,
        outputs=tuple(name for name in outputs if name in wanted),
        margin=preprocessing.margin,
        views=draw_views(manifest.seed) if options.tta else (),
    )
    if scout:
        encoder, weights = with_scout(encoder, weights, scout, model.scout_weights())
    # Only a weighted score is refitted to merged features, and fp32 is the model that the others are compared with.
    may_merge = (
        encoder.family in MERGING_FAMILIES
        and heads[0].learns
        and options.precision != EXACT
        and not options.all_patches
    )
    return Plan(
        "gpu" if on_gpu else "cpu",
        _precisions(options, on_gpu, weights),
        "fast" if options.fast else "free" if may_merge and not inspects else "none",
        preprocessing,
        encoder,
        weights,
        heads,
        tensors.get("fold_text"),
        _flatters(tensors),
    )


def with_scout(
    encoder: EncoderSpec, weights: dict[str, Tensor], options: dict[str, Any], own: dict[str, Tensor]
) -> tuple[EncoderSpec, dict[str, Tensor]]:
    """The encoder and its weights, with a scout that has these `options` and its `own` weights."""
    outputs = encoder.outputs + SCOUT_OUTPUTS
    return replace(encoder, scout=options, outputs=outputs), weights | {f"scout.{name}": x for name, x in own.items()}


def shipped_outputs(encoder: EncoderSpec) -> tuple[str, ...]:
    """What a bundle's encoder can give. A plain ViT's summaries of its patches serve better than its `layers`."""
    if encoder.family not in MERGING_FAMILIES:
        return encoder.outputs
    return (*(name for name in encoder.outputs if name != "layers"), *SUMMARIES)


def model_tensors(weights: dict[str, Tensor], texts: dict[str, Tensor]) -> Arrays:
    """All that a head may take from a model: the backbone's final layer, and the text features."""
    tensors = {name: tensor.float().numpy().copy() for name, tensor in texts.items()}
    if (projection := weights.get("projection.weight")) is not None:
        tensors["projection"] = projection.float().numpy().copy()
        bias = weights.get("projection.bias")
        tensors["bias"] = np.zeros(len(projection), np.float32) if bias is None else bias.float().numpy().copy()
    return tensors


def unfitted_head(score: str, spec: HeadSpec, tensors: Arrays, outputs: tuple[str, ...]) -> Head:
    """The head of `score`, with the terms that the model can give and the tensors that they need."""
    terms = SCORES[score].terms_for(tensors, outputs)
    if SCORES[score].weighted and "text" in tensors:
        if _flatters(tensors):
            log.warning(
                "The tuned prompts are left out of the score, because no photo was held out from them to weigh them "
                "by. That takes two distinct photos in a class, and --set folds above 0."
            )
            terms = tuple(name for name in terms if name not in TUNED_TERMS)
        elif np.array_equal(tensors["text"], tensors["frozen"]):  # nothing was tuned, so it would repeat `name`
            terms = tuple(name for name in terms if name != "prompt")
    needed = {"projection", "bias", "text", "generic", *(need for name in terms for need in TERMS[name].needs)}
    kept = {name: x for name, x in tensors.items() if name in needed or (name == "frozen" and spec.force)}
    return Head.of(replace(spec, score=score, terms=terms, constants=constants_of(terms)), kept)


def _flatters(tensors: Arrays) -> bool:
    return "context" in tensors and "fold_text" not in tensors


def _scores(options: ExportOptions, tensors: Arrays, outputs: tuple[str, ...], classes: int) -> tuple[str, ...]:
    def usable(name: str) -> bool:
        return bool(SCORES[name].terms_for(tensors, outputs)) and (classes > 1 or not SCORES[name].needs_other_classes)

    if options.score == "auto":
        names = tuple(filter(usable, SCORES))
        # A weighted score learns from examples of unknowns. Among plain ones, they can only choose.
        return names if options.unknown and not SCORES[names[0]].weighted else names[:1]
    choose({"auto": None, **SCORES}, options.score, "score")
    if not SCORES[options.score].terms_for(tensors, outputs):
        needs = (need for name in SCORES[options.score].terms for need in TERMS[name].needs if need not in tensors)
        need = next(needs, "text")
        check(False, f"--score {options.score} needs {HOW_TO_GET.get(need, HOW_TO_GET['text'])}. Use --score auto.")
    check(
        usable(options.score),
        f"--score {options.score} is a softmax over classes, so with one it is always 1. Use --score auto.",
    )
    return (options.score,)


def _check_effects(options: ExportOptions, head: Head, family: str, backbone: str) -> None:
    """An option that would change nothing is an error."""
    spec, weighted = head.spec, head.learns
    merges = family in MERGING_FAMILIES
    check(merges or not options.fast, f"--fast works on plain ViT backbones, not on {backbone}. Leave it out.")
    check(
        merges or not options.all_patches,
        f"--all-patches stops plain ViT backbones from merging patches, which {backbone} never does. Leave it out.",
    )
    check(
        head.model.has_logits or not options.shapes,
        f"--react, --bats and --ash act on what enters a final layer or meets text, and {backbone} is used with "
        "neither. Leave them out.",
    )
    check(
        spec.temperature == 1 or any(TERMS[name].tempered for name in spec.terms if spec.classes > 1 or not weighted),
        f"--temperature changes no term of the {spec.score} score for this model. Leave it out.",
    )
    check(
        weighted or not options.keep_suspects, f"--score {spec.score} sets no photo aside. Leave out --keep-suspects."
    )
    check(spec.classes > 1 or not options.per_class, "--per-class changes nothing for one class. Leave it out.")


def _precisions(options: ExportOptions, on_gpu: bool, weights: dict[str, Tensor]) -> tuple[str, ...]:
    """int8 covers linear layers, so it gains a convolutional network nothing."""
    if options.precision != "auto":
        return (options.precision,)
    linear, convolutional = (sum(w.numel() for w in weights.values() if w.ndim == rank) for rank in (2, 4))
    if on_gpu:
        return ("fp16", EXACT)
    return ("int8", EXACT) if linear > 2 * convolutional else (EXACT,)
