"""Class names as prompts: plain sentences, and those with a learned context, as in CoOp (Zhou et al., 2022)."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice

import torch
from torch import Tensor

from fobor.errors import check
from fobor.network.precision import fast_dtype, in_dtype, narrowed
from fobor.runtime.feature_store import FeatureStore
from fobor.system.files import digest
from fobor.toolkit.methods import TEMPLATE_WORDS
from fobor.toolkit.padded_text import PaddedTextEncoder
from fobor.toolkit.pretrained import Pretrained
from fobor.toolkit.settings import Settings
from fobor.toolkit.text import Prompt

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
        # 16 bits are used only where the text is slow to encode, and never on a GPU, where float16 loses gradients.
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

    def _learned(self, index: int, name: list[int]) -> Prompt:
        first = index * self.count if self.settings.per_class else 0
        context = [-1 - vector for vector in range(first, first + self.count)]
        cut = {"end": self.count, "middle": self.count // 2, "front": 0}[self.settings.name_position]
        return self._sentence(context[:cut], name, context[cut:])

    def _sentence(self, before: list[int], name: list[int], after: Sequence[int] = ()) -> Prompt:
        start, end = self.vocabulary.start, self.vocabulary.end
        return (*start, *before, *name[: self.length - len([*start, *before, *after, *end])], *after, *end)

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

    def tuned(self, contexts: Tensor, start: Tensor | None = None, classes: Iterable[int] | None = None) -> Tensor:
        """The features of these classes, or of all, under each context. [..., vectors, width] -> [..., C, D].

        `start` is the context that the tuning began from, if it was done here.
        """
        prompts = self.learned if classes is None else [self.learned[label] for label in classes]
        vectors = contexts.flatten(0, -2)
        shifted = [
            tuple(token if token >= 0 else token - offset for token in prompt)
            for offset in range(0, len(vectors), contexts.shape[-2])
            for prompt in prompts
        ]
        return self._encode(shifted, vectors, start).unflatten(0, (*contexts.shape[:-2], len(prompts)))

    def _encode(self, prompts: Sequence[Prompt], vectors: Tensor | None = None, start: Tensor | None = None) -> Tensor:
        with in_dtype(self.device, self.dtype):
            return self.text(prompts, vectors, start)

    def frozen(self) -> Tensor:
        """The features of "a photo of a {name}.". [C, D]."""
        return self._templated(self.names)

    def generic(self) -> Tensor:
        """The mean feature of that sentence over common words, which stands for a name that says nothing. [D].

        It is the same for every task, so it is cached. The words' vectors and one feature tell the encoders apart.
        """
        words = [*islice(self.vocabulary.words(), 0, COMMON_WORDS, math.ceil(COMMON_WORDS / self.text.GENERIC_WORDS))]
        names = [[token] for token in words]
        encoder = digest(self.text.tokens[words].tolist(), self._templated(names[:1]).tolist())
        store = FeatureStore(encoder, lambda _: [{"pooled": self._templated(names).mean(0, True).cpu().numpy()}])
        return torch.from_numpy(store([("common words", "mean")])["pooled"][0]).to(self.device)

    def negatives(self, count: int) -> Tensor:
        """NegLabel's words: the half of the commonest that lie furthest from every class name. [groups, words, D]."""
        features = self._templated([[token] for token in islice(self.vocabulary.words(), 2 * count)])
        furthest = (features @ self.frozen().T).amax(1).argsort()[:count]
        groups = min(NEGATIVE_GROUPS, count)
        return features[furthest[: count // groups * groups]].unflatten(0, (-1, groups)).transpose(0, 1)

    def _templated(self, names: list[list[int]]) -> Tensor:
        template = self.vocabulary.encode(TEMPLATE_WORDS)
        return self._encode([self._sentence(template, name) for name in names])

    def background(self, generator: torch.Generator, context: Tensor | None = None) -> Tensor:
        """Mambo's background feature, from `context` or else from random vectors. [D]."""
        if context is None:
            context = self._random(min(BACKGROUND_VECTORS, self.length - 3), generator)
        prompt = self._sentence([-1 - vector for vector in range(len(context))], [])
        return self._encode([prompt], context.to(self.device))[0]
