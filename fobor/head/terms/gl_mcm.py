"""The local half of global-local MCM (GL-MCM; Miyai et al., 2023): the MCM of the best patch."""

from fobor.head.ops import Array
from fobor.head.spec import Evidence, Term
from fobor.head.terms.mcm import top_probability


def _best_patch(evidence: Evidence) -> Array:
    """Each view finds its own."""
    return evidence.ops.mean(evidence.ops.max(top_probability(evidence.features["patches"], evidence)))


TERM = Term(_best_patch, needs=("text",), reads=("patches",), discriminates=True)
