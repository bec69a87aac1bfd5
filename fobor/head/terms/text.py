"""How much better a class's text fits the photo than text in general does: cos(photo, text) - cos(photo, generic).

`name` asks the sentence "a photo of a {name}.", as zero-shot CLIP does (Radford et al., 2021). `prompt` asks the tuned
prompt (CoOp: Zhou et al., 2022).
"""

from fobor.head.ops import Array
from fobor.head.spec import Term, TermInputs


def _name(inputs: TermInputs) -> Array:
    return inputs.embedding @ (inputs.model.frozen - inputs.model.generic).T


def _prompt(inputs: TermInputs) -> Array:
    return inputs.embedding @ (inputs.model.text - inputs.model.generic).T


NAME = Term(_name, needs=("frozen", "generic"), prior=2.5, tempered=False)
PROMPT = Term(_prompt, needs=("text", "generic"), prior=0.7, discriminates=True, tempered=False)
