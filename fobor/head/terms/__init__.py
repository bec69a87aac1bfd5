"""The table of terms. Each file holds one kind: what it reads, how it is fitted, its formula and its source."""

from fobor.head.spec import Term
from fobor.head.terms import gl_mcm, kernel_ridge, local, logits, mahalanobis, mcm, neglabel, patches, r_mcm, text

TERMS: dict[str, Term] = {
    "name": text.NAME,
    "prompt": text.PROMPT,
    "patches": patches.TERM,
    "global_match": kernel_ridge.term("global"),
    "global_distance": mahalanobis.term("global"),
    "layers_match": kernel_ridge.term("layers"),
    "layers_distance": mahalanobis.term("layers"),
    "local": local.TERM,
    "mcm": mcm.TERM,
    "best_patch": gl_mcm.TERM,
    "best_patches": r_mcm.TERM,
    "neglabel": neglabel.TERM,
    "msp": logits.MSP,
    "energy": logits.ENERGY,
    "max_logit": logits.MAX_LOGIT,
}
