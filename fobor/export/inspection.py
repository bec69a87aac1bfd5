"""Whether a bundle should look at each patch, as inspecting parts for small defects needs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fobor.errors import check
from fobor.export.options import ExportOptions
from fobor.export.parity import run_encoder
from fobor.head.scores import SCORES
from fobor.network.backbones import MERGING_FAMILIES
from fobor.network.encoder import Encoder
from fobor.progress import log
from fobor.runtime.engines.base import joined
from fobor.toolkit.model import Model

MOST_CLASSES = 16
# The support set keeps every patch of each photo, so it takes fewer photos.
MOST_PHOTOS = 256
JUDGED_PHOTOS = 8
# Photos show one kind of part where a photo's oddest patches lie within this share of the usual distance between
# patches from some patch of another photo. Varied things, and things on varied backgrounds, lie further.
ALIKE = 0.63


def inspects(model: Model, options: ExportOptions) -> bool:
    """As `options.inspect` says, or else for one class whose photos are alike patch by patch."""
    manifest = model.manifest
    can = manifest.encoder.family in MERGING_FAMILIES and (
        options.score not in SCORES or SCORES[options.score].weighted
    )
    if options.inspect is not None:
        option = "--inspect" if options.inspect else "--no-inspect"
        check(can, f"{option} is for the default score on a plain ViT backbone. Leave it out.")
        check(not (options.inspect and options.fast), "--fast merges the patches that --inspect looks at. Pass one.")
        check(
            not options.inspect or len(manifest.classes) <= MOST_CLASSES,
            f"--inspect takes up to {MOST_CLASSES} classes. Leave it out, or train a model for each few parts.",
        )
        return options.inspect
    shots = sorted((shot for shot in manifest.shots if not shot.unknown), key=lambda shot: shot.key)[:JUDGED_PHOTOS]
    if not can or options.fast or len(manifest.classes) > 1 or len(shots) < 2:
        return False
    alike = oddness(model, [model.pixels(shot, 0) for shot in shots]) < ALIKE
    log.info(
        "The photos are of one class and alike, so each patch is checked for small defects. --no-inspect is faster."
        if alike
        else "The photos vary too much to check each patch for small defects. --inspect does so anyway."
    )
    return alike


def oddness(model: Model, photos: Sequence[np.ndarray]) -> float:
    """The median photo's worst patches' distance from the other photos, over the mean distance between patches."""
    encoder = Encoder(replace(model.manifest.encoder, outputs=("tokens",)), model.weights())
    tokens = joined(run_encoder(encoder, photos))["tokens"][:, 0]
    every = tokens.reshape(-1, tokens.shape[2])
    nearest = 1 - (tokens @ every.T).reshape(*tokens.shape[:2], *tokens.shape[:2]).max(3)
    nearest[np.arange(len(tokens)), :, np.arange(len(tokens))] = np.inf
    return float(np.median(np.quantile(nearest.min(2), 0.99, axis=1)) / (1 - np.square(every.mean(0)).sum() + 1e-12))
