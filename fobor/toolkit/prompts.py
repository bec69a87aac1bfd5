"""Class names as prompts: fixed sentences, and CoOp's learned ones."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from fobor.errors import check
from fobor.toolkit.methods import TEMPLATE_WORDS
from fobor.toolkit.pretrained import Pretrained
from fobor.toolkit.settings import Settings
from fobor.toolkit.text import pack

BACKGROUND_VECTORS = 64
GENERIC_WORDS = 500
NEGATIVE_GROUPS = 100
INITIAL_DEVIATION = 0.02


class Prompts:
    """The prompts of some classes. A name that would overrun CLIP's context is cut."""

    def __init__(self, clip: Pretrained, words: Sequence[str], settings: Settings, device: torch.device) -> None:
        assert clip.text
        self.text, self.tokenise, self.settings, self.device = (
            clip.text.to(device),
            clip.tokeniser.encode,
            settings,
            device,
        )
        # The vocabulary's whole words, commonest first.
        self.dictionary = [
            token for word, token in clip.tokeniser.encoder.items() if re.fullmatch("[a-z]{3,}</w>", word)
        ]
        self.length = len(self.text.positions)
        self.start, self.end = len(self.text.tokens) - 2, len(self.text.tokens) - 1
        self.stop = self.tokenise(".")
        self.names = [self.tokenise(name) for name in words]
        self.initial = self.tokenise(settings.initial_words)
        self.count = len(self.initial) or settings.context
        check(self.count <= self.length - 4, f"{self.count} context vectors leave no room for a name. Use fewer.")
        self.trees = pack([self._learned(index, name) for index, name in enumerate(self.names)], device)

    def _learned(self, index: int, name: list[int]) -> list[int]:
        first = index * self.count if self.settings.per_class else 0
        context = [-1 - vector for vector in range(first, first + self.count)]
        cut = {"end": self.count, "middle": self.count // 2, "front": 0}[self.settings.name_position]
        return self._sentence(context[:cut], name, context[cut:])

    def _sentence(self, before: list[int], name: list[int], after: Sequence[int] = ()) -> list[int]:
        room = self.length - 2 - len(self.stop) - len(before) - len(after)
        return [self.start, *before, *name[:room], *after, *self.stop, self.end]

    def initial_context(self, generator: torch.Generator) -> Tensor:
        """[vectors, width]."""
        sets = len(self.names) if self.settings.per_class else 1
        if self.initial:
            return self.text.tokens[self.initial].repeat(sets, 1)
        return self._random(sets * self.count, generator)

    def _random(self, vectors: int, generator: torch.Generator) -> Tensor:
        return (INITIAL_DEVIATION * torch.randn(vectors, self.text.tokens.shape[1], generator=generator)).to(
            self.device
        )

    def tuned(self, context: Tensor) -> Tensor:
        """The class features for a context. [C, D]."""
        return self.text(self.trees, context)

    def frozen(self) -> Tensor:
        """The features of "a photo of a {name}.". [C, D]."""
        return self._templated(self.names)

    def generic(self) -> Tensor:
        """The mean feature of that sentence over the vocabulary's commonest words: text about nothing. [D]."""
        return self._templated([[token] for token in self.dictionary[:GENERIC_WORDS]]).mean(0)

    def negatives(self, count: int) -> Tensor:
        """NegLabel's words: the half of the commonest that lie furthest from every class name. [groups, words, D]."""
        features = self._templated([[token] for token in self.dictionary[: 2 * count]])
        furthest = (features @ self.frozen().T).amax(1).argsort()[:count]
        groups = min(NEGATIVE_GROUPS, count)
        return features[furthest[: count // groups * groups]].unflatten(0, (-1, groups)).transpose(0, 1)

    def _templated(self, names: list[list[int]]) -> Tensor:
        template = self.tokenise(TEMPLATE_WORDS)
        return self.text(pack([self._sentence(template, name) for name in names], self.device))

    def background(self, generator: torch.Generator, context: Tensor | None = None) -> Tensor:
        """Mambo's background feature, from `context` or else from random vectors. [D]."""
        if context is None:
            context = self._random(min(BACKGROUND_VECTORS, self.length - 3), generator)
        prompt = self._sentence([-1 - vector for vector in range(len(context))], [])
        return self.text(pack([prompt], self.device), context.to(self.device))[0]
