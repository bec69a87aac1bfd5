"""How much better a class's text fits the photo than text in general does: cos(photo, text) - cos(photo, generic).

`name` asks the sentence "a photo of a {name}.", as zero-shot CLIP does (Radford et al., 2021). `prompt` asks the tuned
prompt (CoOp: Zhou et al., 2022).
"""

from functools import partial

from fobor.head.ops import Array
from fobor.head.spec import Evidence, Term


def _contrast(text: str, evidence: Evidence) -> Array:
    return evidence.embedding @ (evidence.fitted[text] - evidence.fitted["generic"]).T


NAME = Term(partial(_contrast, "frozen"), needs=("frozen", "generic"), prior=2.5, tempered=False)
PROMPT = Term(partial(_contrast, "text"), needs=("text", "generic"), prior=0.7, discriminates=True, tempered=False)
