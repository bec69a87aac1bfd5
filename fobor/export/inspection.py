"""Whether a bundle should look at each patch, as inspecting parts for small defects needs."""

import numpy as np
import torch

from fobor.errors import check
from fobor.export.options import ExportOptions
from fobor.head.ops import NUMPY
from fobor.head.scores import SCORES
from fobor.network.backbones import MERGING_FAMILIES
from fobor.runtime.engines.base import joined
from fobor.system.progress import log
from fobor.toolkit.features import ViewEncoder
from fobor.toolkit.model import Model, Shot

MOST_CLASSES = 16
# The support set keeps every patch of each photo, so it takes fewer photos.
MOST_PHOTOS = 256
JUDGED_PHOTOS = 16
# Photos show one kind of part where their unit features vary by less than this in all. Things that vary more, in pose
# or background, have odd patches in every photo, and the term would only add noise. Each family has its own scale.
ALIKE = {"siglip": 0.085, "vit": 0.1, "plain-vit": 0.14}


def inspects(model: Model, options: ExportOptions) -> bool:
    """As `options.inspect` says, or else for one class whose photos are alike."""
    manifest = model.manifest
    can = manifest.encoder.family in MERGING_FAMILIES and (
        options.score not in SCORES or SCORES[options.score].weighted
    )
    if options.inspect is not None:
        option = "--inspect" if options.inspect else "--no-inspect"
        check(can, f"{option} is for the default score on a plain ViT backbone. Leave it out.")
        check(not (options.inspect and options.fast), "--fast merges the patches that --inspect looks at. Pass one.")
        check(not (options.inspect and options.all_patches), "--inspect keeps all patches. Leave out --all-patches.")
        check(
            not options.inspect or len(manifest.classes) <= MOST_CLASSES,
            f"--inspect takes up to {MOST_CLASSES} classes. Leave it out, or train a model for each few parts.",
        )
        return options.inspect
    shots = sorted((shot for shot in manifest.shots if not shot.unknown), key=lambda shot: shot.key)[:JUDGED_PHOTOS]
    if not can or options.fast or len(manifest.classes) > 1 or len(shots) < 2:
        return False
    alike = _variance(model, shots) < ALIKE[manifest.encoder.family]
    log.info(
        "The photos are of one class and alike, so each patch is checked for small defects. --no-inspect is faster."
        if alike
        else "The photos vary too much to check each patch for small defects. --inspect does so anyway."
    )
    return alike


def _variance(model: Model, shots: list[Shot]) -> float:
    """A photo far from the rest, which may be a bad one, counts for no more than a few usual ones."""
    encoder = ViewEncoder(model.manifest.encoder, model.weights(), torch.device("cpu"))
    pooled = NUMPY.unit(joined(encoder.map(model.pixels(shot, 0) for shot in shots))["pooled"][:, 0])
    squares = np.square(pooled - pooled.mean(0)).sum(1)
    return float(np.minimum(squares, 3 * np.median(squares)).sum() / (len(shots) - 1))
