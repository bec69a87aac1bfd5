"""The table of scores. A score is a list of terms, and is higher for known photos."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fobor.errors import choose
from fobor.head.spaces import SPACES
from fobor.head.terms import TERMS


@dataclass(frozen=True)
class Score:
    """A plain score is the sum of its terms, and leaves the label to the logits.

    A `weighted` one gives each class a weighted sum of terms, and the best class gives both the label and the score.
    Its weights are fitted, and it uses whichever of its terms a model can give.
    """

    terms: tuple[str, ...]
    weighted: bool = False

    def terms_for(self, tensors: Collection[str], outputs: Collection[str]) -> tuple[str, ...]:
        """The terms that a model with these tensors and encoder outputs can give. None if it can't give this score."""
        usable = tuple(
            name for name in self.terms if set(TERMS[name].needs) <= set(tensors) and reads([name]) <= set(outputs)
        )
        if self.weighted:
            return usable if len(spaces_of(usable)) > 1 else ()  # a classifier gives only its pooled feature
        return usable if usable == self.terms and {"projection", "text"} & set(tensors) else ()

    @property
    def needs_other_classes(self) -> bool:
        """Whether it is a softmax over classes, which with one class is always 1."""
        return all(TERMS[name].discriminates for name in self.terms)


SCORES = {
    "fused": Score(("name", "prompt", "patches", *(name for name, term in TERMS.items() if term.space)), weighted=True),
    "mcm": Score(("mcm",)),
    "gl-mcm": Score(("mcm", "best_patch")),
    "r-mcm": Score(("mcm", "best_patches")),
    "neglabel": Score(("neglabel",)),
    "msp": Score(("msp",)),
    "energy": Score(("energy",)),
    "max-logit": Score(("max_logit",)),
}


def spaces_of(terms: Iterable[str]) -> list[str]:
    """The feature spaces that these terms compare photos in."""
    return list(dict.fromkeys(space for name in terms if (space := choose(TERMS, name, "term").space)))


def reads(terms: Collection[str]) -> set[str]:
    """The encoder outputs that these terms read."""
    return {output for name in terms for output in TERMS[name].reads} | {SPACES[space] for space in spaces_of(terms)}


def constants_of(terms: Iterable[str]) -> dict[str, float]:
    return {name: value for term in terms for name, value in TERMS[term].constants.items()}
