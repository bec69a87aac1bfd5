"""Class names as prompts: fixed sentences, and CoOp's learned ones."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fobor.errors import check
from fobor.network.precision import fast_dtype, in_dtype, narrowed
from fobor.toolkit.methods import TEMPLATE_WORDS
from fobor.toolkit.padded_text import PaddedTextEncoder
from fobor.toolkit.pretrained import Pretrained
from fobor.toolkit.settings import Settings

BACKGROUND_VECTORS = 64
COMMON_WORDS = 500
MANY_CLASSES = 100
NEGATIVE_GROUPS = 100
INITIAL_DEVIATION = 0.02


class Prompts:
    """The prompts of some classes. A name that would overrun the text tower's length is cut."""

    def __init__(self, clip: Pretrained, words: Sequence[str], settings: Settings, device: torch.device) -> None:
        assert clip.text and clip.vocabulary
        self.text, self.vocabulary, self.settings, self.device = clip.text.to(device), clip.vocabulary, settings, device
        # The few words of a small task take little time, so they keep their precision. A GPU's 16 bits lose gradients.
        is_slow = isinstance(self.text, PaddedTextEncoder) or len(words) > MANY_CLASSES
        self.dtype = fast_dtype(device) if is_slow and device.type == "cpu" else None
        if self.dtype:
            self.text = narrowed(self.text, self.dtype)
        self.length = len(self.text.positions)
        self.names = [self.vocabulary.follow(name) for name in words]
        self.initial = self.vocabulary.encode(settings.initial_words)
        self.count = len(self.initial) or settings.context
        check(self.count <= self.length - 4, f"{self.count} context vectors leave no room for a name. Use fewer.")
        self.learned = [self._learned(index, name) for index, name in enumerate(self.names)]

    def _learned(self, index: int, name: list[int]) -> list[int]:
        first = index * self.count if self.settings.per_class else 0
        context = [-1 - vector for vector in range(first, first + self.count)]
        cut = {"end": self.count, "middle": self.count // 2, "front": 0}[self.settings.name_position]
        return self._sentence(context[:cut], name, context[cut:])

    def _sentence(self, before: list[int], name: list[int], after: Sequence[int] = ()) -> list[int]:
        start, end = self.vocabulary.start, self.vocabulary.end
        return [*start, *before, *name[: self.length - len([*start, *before, *after, *end])], *after, *end]

    def initial_context(self, generator: torch.Generator) -> Tensor:
        """[vectors, width]."""
        sets = len(self.names) if self.settings.per_class else 1
        if self.initial:
            return self.text.tokens[self.initial].repeat(sets, 1) / self.text.CONTEXT_GAIN
        return self._random(sets * self.count, generator)

    def _random(self, vectors: int, generator: torch.Generator) -> Tensor:
        return (INITIAL_DEVIATION * torch.randn(vectors, self.text.tokens.shape[1], generator=generator)).to(
            self.device
        )

    def tunable(self, start: Tensor | None, classes: Iterable[int] | None = None) -> Callable[[Tensor], Tensor]:
        """From a context to the features of these classes, or of all. `start` is where its tuning began. [C, D]."""
        packed = self.text.pack(self.learned if classes is None else [self.learned[label] for label in classes], start)
        return partial(self._encode, packed)

    def tuned(self, context: Tensor) -> Tensor:
        """The class features for a context that was tuned elsewhere. [C, D]."""
        return self.tunable(None)(context)

    def _encode(self, packed: Any, context: Tensor | None = None) -> Tensor:
        with in_dtype(self.device, self.dtype):
            return self.text(packed, context)

    def frozen(self) -> Tensor:
        """The features of "a photo of a {name}.". [C, D]."""
        return self._templated(self.names)

    def generic(self) -> Tensor:
        """The mean feature of that sentence over the vocabulary's commonest words: text about nothing. [D]."""
        words = self.vocabulary.words()[: COMMON_WORDS : -(-COMMON_WORDS // self.text.GENERIC_WORDS)]
        return self._templated([[token] for token in words]).mean(0)

    def negatives(self, count: int) -> Tensor:
        """NegLabel's words: the half of the commonest that lie furthest from every class name. [groups, words, D]."""
        features = self._templated([[token] for token in self.vocabulary.words()[: 2 * count]])
        furthest = (features @ self.frozen().T).amax(1).argsort()[:count]
        groups = min(NEGATIVE_GROUPS, count)
        return features[furthest[: count // groups * groups]].unflatten(0, (-1, groups)).transpose(0, 1)

    def _templated(self, names: list[list[int]]) -> Tensor:
        template = self.vocabulary.encode(TEMPLATE_WORDS)
        return self._encode(self.text.pack([self._sentence(template, name) for name in names]))

    def background(self, generator: torch.Generator, context: Tensor | None = None) -> Tensor:
        """Mambo's background feature, from `context` or else from random vectors. [D]."""
        if context is None:
            context = self._random(min(BACKGROUND_VECTORS, self.length - 3), generator)
        prompt = self._sentence([-1 - vector for vector in range(len(context))], [])
        return self._encode(self.text.pack([prompt]), context.to(self.device))[0]
