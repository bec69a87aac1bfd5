"""The table of scores. Every one is higher for known photos."""

from fobor.network.scores import fused, logits, mcm, neglabel
from fobor.network.scores.base import Score

SCORES = {
    "fused": Score(
        fused.fused, fused.TERMS, ("text", "frozen", "generic"), ("patches", "layers"), compares_classes=False
    ),
    "mcm": Score(mcm.mcm, ("mcm",), ("text",)),
    "gl-mcm": Score(mcm.gl_mcm, ("mcm", "best_patch"), ("text",), ("patches",)),
    "r-mcm": Score(mcm.r_mcm, ("mcm", "best_patches"), ("text", "background"), ("patches",)),
    "neglabel": Score(neglabel.neglabel, ("neglabel",), ("text", "negatives"), compares_classes=False),
    "msp": Score(logits.msp, ("msp",)),
    "energy": Score(logits.energy, ("energy",), compares_classes=False),
    "max-logit": Score(logits.max_logit, ("max_logit",), compares_classes=False),
}
