"""Less work a photo for ViTs: token merging in the later blocks, and with --fast a reduced input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fobor.export.plan import Plan
from fobor.inputs.photos.preprocessing import inside_margin
from fobor.network.backbones import MERGING_FAMILIES
from fobor.network.encoder import Encoder, EncoderSpec
from fobor.network.merging import SHARPNESS
from fobor.network.transformer import unit
from fobor.system.progress import log
from fobor.teaching.augment import augment


class Merging(NamedTuple):
    """`schedule` maps twelfths of the depth to the share of the patches that is left from there on.

    It is free while it moves features by less than `free_change` of their variance over the known photos. On the
    hardest of the benchmark's tasks, that much costs under a point of AUROC.
    """

    schedule: dict[int, float]
    free_change: float


# Merging sooner or harder loses what tells crowded photos apart.
MERGING = {
    "vit": Merging({6: 0.816, 7: 0.653, 9: 0.408}, 0.04),
    "siglip": Merging({6: 0.816, 7: 0.612, 9: 0.367}, 0.15),
    "plain-vit": Merging({6: 0.72, 7: 0.56, 9: 0.33}, 0.15),
}
FEWEST_GROUPS = 24
# --fast keeps this share of the patches a side: 10 of 14.
FAST_GRID_SHARE = 0.72
# And of the groups that the schedule would leave, this share.
FAST_GROUP_SHARE = 0.82
MEASURED_PHOTOS = 16


def with_token_merging(plan: Plan, known: Sequence[np.ndarray]) -> Plan:
    """The plan with its `merging` done, unless that was to be free and is not on the `known` photos."""
    if plan.merging == "none":
        return plan
    fast = plan.merging == "fast"
    light = _smaller(plan) if fast else plan
    light = replace(light, encoder=merged(light.encoder, FAST_GROUP_SHARE if fast else 1))
    if (work := _tokens(light) / _tokens(plan)) == 1:
        return plan
    photos = np.stack(
        [augment(known[n % len(known)], f"merging {n}", int(n >= len(known))) for n in range(MEASURED_PHOTOS)]
    )
    whole = _pooled(plan, photos)
    # A shift common to all photos does no harm, since the head is fitted on the shifted features.
    change = float((_pooled(light, photos) - whole).var(0).sum() / whole.var(0).sum().clamp(min=1e-12))
    cost = f"moves features by {change:.0%} of their variance over the known photos"
    if not (fast or change <= MERGING[plan.encoder.family].free_change):
        log.info("Keeping all patches, since merging them %s.", cost)
        return plan
    log.info("%s leaves %.0f%% of the work, and %s.", "--fast" if fast else "Merging patches", 100 * work, cost)
    return light


def merged(encoder: EncoderSpec, kept: float = 1) -> EncoderSpec:
    """With its family's schedule of merges, and the share `kept` of the groups that the schedule would leave.

    A scout has its own family's schedule.
    """
    scout = encoder.scout and _scheduled(encoder.scout, "plain-vit", 1)
    return replace(encoder, options=_scheduled(encoder.options, encoder.family, kept), scout=scout)


def _scheduled(options: dict[str, Any], family: str, kept: float) -> dict[str, Any]:
    patches = left = options["grid"] ** 2
    merges = {}
    for twelfths, share in MERGING[family].schedule.items():
        block, groups = options["depth"] * twelfths // 12, max(FEWEST_GROUPS, round(kept * share * patches))
        if groups < left and block < options["depth"] - 1:
            merges[block] = left = groups
    return {**options, "merges": list(merges.items()), "merge_sharpness": SHARPNESS}


def _smaller(plan: Plan) -> Plan:
    options = plan.encoder.options
    grid = max(1, round(FAST_GRID_SHARE * options["grid"]))
    return replace(
        plan,
        encoder=replace(plan.encoder, options={**options, "grid": grid}, reduced=grid * options["patch"]),
        weights={
            **plan.weights,
            "positions": MERGING_FAMILIES[plan.encoder.family].regrid(plan.weights["positions"], grid),
        },
    )


def _tokens(plan: Plan) -> int:
    """Summed over the blocks. The work is nearly in proportion."""
    options = plan.encoder.options
    return sum(
        1 + min([options["grid"] ** 2, *(groups for at, groups in options.get("merges", ()) if at <= block)])
        for block in range(options["depth"])
    )


@torch.no_grad()
def _pooled(plan: Plan, photos: np.ndarray) -> Tensor:
    """Of the plain view."""
    encoder = Encoder(replace(plan.encoder, outputs=("pooled",), margin=0, views=()), plan.weights)
    inner = inside_margin(plan.encoder.size, plan.encoder.margin)
    batches = torch.from_numpy(photos)[:, inner, inner].split(4)
    return unit(torch.cat([encoder(batch)["pooled"][:, 0] for batch in batches]))
