"""The training loop: it moves the prompts' context vectors and nothing else."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, count, islice
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from fobor.errors import FoborError, check
from fobor.runtime.feature_store import SECTION
from fobor.system import cache
from fobor.system.files import replacing
from fobor.system.progress import log, progress
from fobor.toolkit.losses import LossInputs
from fobor.toolkit.methods import Method
from fobor.toolkit.prompts import Prompts
from fobor.toolkit.settings import Settings

CHECKPOINT_SECONDS = 30
# With few classes the text encoder spends its time reading its weights, so several contexts share a pass.
PROMPTS_TOGETHER = 64

# Gives some photos' features for an epoch: "features" [B, D], "patches" [B, P, D] and "relevance" [B, P]
type Feed = Callable[[list[int], int], dict[str, Tensor]]


@dataclass(frozen=True)
class Texts:
    """The fixed text features that a loss may use, and CLIP's logit scale."""

    frozen: Tensor
    background: Tensor | None
    scale: float

    def batch(self, photos: dict[str, Tensor], labels: Tensor, text: Tensor) -> LossInputs:
        features, patches = photos["features"], photos["patches"]
        return LossInputs(
            labels,
            features @ (self.scale * text.T),
            patches @ (self.scale * text.T),
            photos["relevance"],
            self.scale * text[labels] @ text.T,
            None if self.background is None else patches @ (self.scale * self.background),
            features @ (self.scale * self.frozen.T),
        )


@dataclass(frozen=True)
class Tuner:
    """Tunes the prompts' context vectors by a method's loss."""

    prompts: Prompts
    texts: Texts
    method: Method
    settings: Settings
    seed: int

    @cached_property
    def start(self) -> Tensor:
        return self.prompts.initial_context(torch.Generator().manual_seed(self.seed))

    def tune(self, feed: Feed, labels: np.ndarray, members: np.ndarray, job: str = "") -> Tensor:
        """One context for each row of `members` [sets, photos], tuned on the photos that the row marks.

        All sets see one stream of batches, so a photo is encoded once for them all. If `job` names all that the result
        depends on, progress is saved in the cache, and an interrupted run resumes to the same result.
        """
        contexts = self.start.repeat(len(members), 1, 1).requires_grad_()
        optimiser = self._optimiser(contexts)
        first = _restore(job, contexts, optimiser) if job else 0
        steps, saved = self.settings.step_count(len(labels)), time.monotonic()
        batches = islice(enumerate(self._batches(labels)), first, steps)
        for step, (epoch, chosen) in progress(batches, "Tuning prompts", "steps", steps - first):
            optimiser.param_groups[0]["lr"] = self._rate(step, epoch, steps)
            optimiser.zero_grad()
            self._backward(contexts, feed(chosen.tolist(), epoch), labels[chosen], members[:, chosen], step)
            optimiser.step()
            if job and time.monotonic() - saved > CHECKPOINT_SECONDS:
                _save(job, step + 1, contexts, optimiser)
                saved = time.monotonic()
        with suppress(FoborError, OSError):
            _checkpoint(job).unlink()
        check(bool(contexts.isfinite().all()), "the prompts diverged. Lower the rate, as with --set rate=0.001.")
        return contexts.detach()

    def _backward(
        self, contexts: Tensor, photos: dict[str, Tensor], labels: np.ndarray, members: np.ndarray, step: int
    ) -> None:
        """Work out each context's gradient, from those photos of the batch that are its `members`."""
        classes = self._classes(labels, step)
        texts = replace(self.texts, frozen=self.texts.frozen[classes])
        targets = torch.from_numpy(np.searchsorted(classes, labels)).to(contexts.device)
        active, together = np.flatnonzero(members.any(1)).tolist(), max(1, PROMPTS_TOGETHER // len(classes))
        for sets in map(list, batched(active, together, strict=False)):
            losses, tuned = [], self.prompts.tuned(contexts[sets], self.start, classes)
            for member, text in zip(members[sets], tuned, strict=True):
                rows = slice(None) if member.all() else torch.from_numpy(member).to(contexts.device)
                batch = texts.batch({name: values[rows] for name, values in photos.items()}, targets[rows], text)
                losses.append(self.method.loss(batch, self.settings))
            torch.stack(losses).sum().backward()

    def _classes(self, labels: np.ndarray, step: int) -> list[int]:
        """The classes that a step sees: the batch's own, the most similar class to each, and a sample of the rest.

        This sampled softmax (Jean et al., 2015) keeps a step's cost from growing with the number of classes.
        """
        frozen, most = self.texts.frozen, self.settings.step_classes
        if not 0 < most < len(frozen):
            return list(range(len(frozen)))
        similar = (frozen[labels] @ frozen.T).topk(2).indices.flatten().tolist()
        others = np.random.default_rng([self.seed, step]).permutation(len(frozen)).tolist()
        return sorted(list(dict.fromkeys([*labels.tolist(), *similar, *others]))[: max(most, len(set(labels)) + 1)])

    def _optimiser(self, contexts: Tensor) -> torch.optim.Optimizer:
        settings = self.settings
        if settings.optimiser == "adam":
            return torch.optim.AdamW([contexts], betas=(settings.momentum, 0.99), weight_decay=settings.weight_decay)
        return torch.optim.SGD([contexts], momentum=settings.momentum, weight_decay=settings.weight_decay)

    def _rate(self, step: int, epoch: int, steps: int) -> float:
        """Cosine decay by the step. Training by epochs decays by the epoch, as published, after one of warm-up."""
        settings = self.settings
        if not settings.steps and epoch == 0 and settings.epochs > 1:
            return settings.warm_up_rate
        elapsed = step / steps if settings.steps else epoch / settings.epochs
        return settings.rate * (1 + math.cos(math.pi * elapsed)) / 2

    def _batches(self, labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each batch's epoch and photos, without end. Where classes differ in size, each is drawn equally often."""
        sizes = np.bincount(labels)[labels]
        for epoch in count():
            random = np.random.default_rng([self.seed, epoch])
            if sizes.min() == sizes.max():
                order = random.permutation(len(labels))
            else:
                order = random.choice(len(labels), len(labels), p=1 / sizes / (1 / sizes).sum())
            for chosen in np.array_split(order, math.ceil(len(order) / self.settings.batch)):
                yield epoch, chosen


def _checkpoint(job: str) -> Path:
    return cache.section(SECTION) / f"{job}.checkpoint"


def _save(job: str, step: int, contexts: Tensor, optimiser: torch.optim.Optimizer) -> None:
    """Training goes on without a checkpoint if the cache can't be written."""
    with suppress(FoborError, OSError), replacing(_checkpoint(job)) as file:
        file.write(save({"next": torch.tensor(step), "contexts": contexts.detach(), **optimiser.state[contexts]}))


def _restore(job: str, contexts: Tensor, optimiser: torch.optim.Optimizer) -> int:
    """The step to go on from, which is 0 if there is no checkpoint that can be read."""
    try:
        state = load_file(_checkpoint(job))
    except FoborError, OSError, SafetensorError:
        return 0
    step = int(state.pop("next"))
    contexts.data.copy_(state.pop("contexts"))
    optimiser.load_state_dict({**optimiser.state_dict(), "state": {0: state}})
    log.info("Resuming the interrupted training at step %d.", step)
    return step
