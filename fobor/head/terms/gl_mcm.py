"""The local half of global-local MCM (GL-MCM; Miyai et al., 2023): the MCM of the best patch."""

from fobor.head.ops import Array
from fobor.head.spec import Term, TermInputs
from fobor.head.terms.mcm import top_probability


def _best_patch(inputs: TermInputs) -> Array:
    """Each view finds its own."""
    return inputs.ops.mean(inputs.ops.max(top_probability(inputs.features["patches"], inputs)))


TERM = Term(_best_patch, needs=("text",), reads=("patches",), discriminates=True)
