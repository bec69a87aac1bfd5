"""The table of terms. Each file holds one kind: what it reads, how it is fitted, its formula and its source."""

from dataclasses import replace

from fobor.head.spec import Term
from fobor.head.terms import gl_mcm, kernel_ridge, local, logits, mahalanobis, mcm, neglabel, patches, r_mcm, text

# The spaces that whole photos are compared in. `network.backbones.base.Backbone` describes their features.
WHOLE_PHOTO_SPACES: tuple[str, ...] = ("global", "layers", "texture", "middle", "middle_texture", "layout")
# The names of the scout's features, and of their spaces and terms, start with this.
SCOUT = "scout_"
WHOLE_PHOTO_SPACES += tuple(SCOUT + space for space in WHOLE_PHOTO_SPACES if space != "layers")
# The scout tells known classes apart better than it tells them from unknown ones, so beside the large encoder its terms
# count for this share of what they would.
SCOUT_PRIOR = 0.25

TERMS: dict[str, Term] = {
    "name": text.NAME,
    "prompt": text.PROMPT,
    "patches": patches.TERM,
    **{
        f"{space}_{name}": replace(kind.term(space), prior=SCOUT_PRIOR if space.startswith(SCOUT) else 1.0)
        for space in WHOLE_PHOTO_SPACES
        for name, kind in (("match", kernel_ridge), ("distance", mahalanobis))
    },
    "local": local.TERM,
    "mcm": mcm.TERM,
    "best_patch": gl_mcm.TERM,
    "best_patches": r_mcm.TERM,
    "neglabel": neglabel.TERM,
    "msp": logits.MSP,
    "energy": logits.ENERGY,
    "max_logit": logits.MAX_LOGIT,
}
