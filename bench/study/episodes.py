"""One draw of a task, put through the product's own tuning and its `fit`."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from bench.study.features import Features, Task, class_of
from bench.study.relevances import relevances
from fobor.calib.calibration import Goal
from fobor.calib.fit import Fit, scores_of
from fobor.calib.metrics import auroc, fpr95
from fobor.calib.support import Entry, Role
from fobor.export.options import ExportOptions
from fobor.export.plan import model_tensors, unfitted_head
from fobor.export.sources import Sources, entry_of
from fobor.head.forward import Head
from fobor.head.spec import HeadSpec
from fobor.inputs.datasets.words import read_words
from fobor.network.weights import save_weights
from fobor.system import cache
from fobor.system.files import digest
from fobor.teaching.refit import refit
from fobor.toolkit.features import PLAIN
from fobor.toolkit.methods import METHODS
from fobor.toolkit.model import Shot
from fobor.toolkit.prompts import Prompts
from fobor.toolkit.recipes import settings_for
from fobor.toolkit.settings import Settings
from fobor.toolkit.shots import with_folds
from fobor.toolkit.training import fixed_texts, tuned_texts, tuning_sample
from fobor.toolkit.tuning import Texts, Tuner

FIGURES = ("fpr95", "auroc", "accuracy", "known pass", "unknown pass", "waste", "far")


@dataclass(frozen=True)
class Training:
    method: str = "locoop"
    recipe: str = "auto"
    changes: Mapping[str, Any] = field(default_factory=dict)
    relevance: str = "attention"


WITHOUT_FOBOR = {"abs": False, "cfr": False}


@dataclass(frozen=True)
class Episode:
    """`classes` of the task's with `shots` photos each, drawn by `seed`. `numbered` hides the classes' names.

    Some of the near unknowns can be taken out of the test: `misfiled` into the classes, and `examples` to learn from.
    If it is `pooled`, the shots are drawn from the training and known test photos together, and the rest are the test.
    """

    features: Features
    task: Task
    seed: int = 0
    classes: int | None = None
    shots: int = 16
    numbered: bool = False
    misfiled: int = 0
    examples: int = 0
    pooled: bool = False

    @cached_property
    def names(self) -> list[str]:
        every = self.task.classes
        return sorted(random.Random(self.seed).sample(every, min(len(every), self.classes or len(every))))

    @cached_property
    def taken(self) -> list[str]:
        return random.Random(self.seed).sample(
            self.task.photos(f"test/{self.task.unknown}"), self.misfiled + self.examples
        )

    @cached_property
    def known(self) -> list[Shot]:
        """A shot's name is its file."""
        pool = self.task.photos("train") + (self.task.photos("test/known") if self.pooled else [])
        by_class = [[photo for photo in pool if class_of(photo) == name] for name in self.names]
        drawn = [
            (photo, label)
            for label, photos in enumerate(by_class)
            for photo in random.Random(self.seed).sample(photos, min(self.shots, len(photos)))
        ]
        drawn += [(photo, number % len(self.names)) for number, photo in enumerate(self.taken[: self.misfiled])]
        return sorted((Shot(self.features.key(photo), photo, label) for photo, label in drawn), key=lambda s: s.key)

    @cached_property
    def tests(self) -> dict[str, list[str]]:
        pool = self.task.photos("test/known") + (self.task.photos("train") if self.pooled else [])
        shots = {shot.name for shot in self.known}
        known = [photo for photo in pool if class_of(photo) in self.names and photo not in shots]
        near = [photo for photo in self.task.photos(f"test/{self.task.unknown}") if photo not in self.taken]
        return {
            "known": known,
            "near": near,
            "far": self.task.photos("test/far") if self.task.unknown == "near" else [],
        }

    @property
    def tested(self) -> list[Entry]:
        return [Entry(self.features.key(photo), photo) for photos in self.tests.values() for photo in photos]

    def settings(self, training: Training) -> Settings:
        method = METHODS[training.method]
        return settings_for(method, training.recipe, training.changes)

    def folded(self, training: Training) -> list[Shot]:
        """The shots that prompts are tuned on."""
        if not METHODS[training.method].class_loss:
            return self.known
        sample = tuning_sample(self.known, (settings := self.settings(training)).shots)
        layers = self.features.store([(shot.key, PLAIN) for shot in sample])["layers"]
        return with_folds(sample, layers, settings.folds)

    def texts(self, training: Training) -> dict[str, Tensor]:
        """The model's text features. They are cached by all that they depend on."""
        method, clip, settings = METHODS[training.method], self.features.clip, self.settings(training)
        if not clip.text:
            return {}
        words = read_words(tuple(map(str, range(len(self.names))) if self.numbered else self.names), self.task.names)
        tunes = bool(method.class_loss) and len(words) > 1
        if self.classes and not tunes and not self.numbered:  # plain prompts owe nothing to the other classes
            every, rows = replace(self, classes=None).texts(training), list(map(self.task.classes.index, self.names))
            return every | {name: every[name][rows] for name in ("text", "frozen")}
        shots = self.folded(training) if tunes else []
        job = ([(shot.key, shot.label, shot.fold) for shot in shots], settings, self.seed) if tunes else ()
        path = cache.section("study") / f"{digest(clip.name, words, training.method, job)[:32]}.{training.relevance}"
        if not path.exists():
            prompts = Prompts(clip, words, settings, torch.device("cpu"))
            texts = fixed_texts(prompts, method, self.seed)
            if tunes:
                relevance = None if training.relevance == "attention" else self.relevances()[training.relevance]
                places = np.searchsorted([shot.key for shot in self.known], [shot.key for shot in shots])

                def feed(photos: list[int], epoch: int) -> dict[str, Tensor]:
                    views = [
                        (shots[photo].key, PLAIN if settings.crop == 1 else f"crop {(photo + epoch) % settings.views}")
                        for photo in photos
                    ]
                    found = self.features.encoder.for_losses(self.features.store(views))
                    return found if relevance is None else found | {"relevance": relevance[places[photos]]}

                fixed = Texts(texts["frozen"], texts.get("background"), clip.logit_scale)
                texts |= tuned_texts(Tuner(prompts, fixed, method, settings, self.seed), feed, shots)
            save_weights(texts, path)
        return load_file(path)

    def relevances(self) -> dict[str, Tensor]:
        """Of the known photos. The true class's logit is taken with prompts tuned without FoBoR, by the first seed."""
        text = replace(self, seed=0).texts(Training(changes={"folds": 0, **WITHOUT_FOBOR}))["text"]
        return relevances(self.features, [shot.name for shot in self.known], text[[shot.label for shot in self.known]])

    def fitted(
        self, training: Training, score: str = "fused", without: tuple[str, ...] = (), **options: Any
    ) -> tuple[Fit, Head, Sources]:
        """The fit that export would make on these features, the head that it started from, and its photos."""
        clip, store = self.features.clip, self.features.store
        tensors = model_tensors(clip.weights, self.texts(training))
        force = self.settings(training).force if training.method == "fa" else 0.0
        spec = HeadSpec("", len(self.names), (), logit_scale=clip.logit_scale, force=force)
        head = unfitted_head(score, spec, tensors, self.features.spec.outputs)
        head = replace(head, spec=replace(head.spec, terms=tuple(t for t in head.spec.terms if t not in without)))
        shots = self.folded(training)
        examples = [Entry(self.features.key(photo), photo, role=Role.UNKNOWN) for photo in self.taken[self.misfiled :]]
        sources = Sources(
            [*map(entry_of, self.known), *examples, *self.features.synthetic],
            self.features.pixels,
            {shot.key: shot.fold for shot in shots},
        )
        head = sources.clipped(head, store, ExportOptions(**options))
        support = sources.support(head, store, tensors.get("fold_text"))
        return refit(support, head, tuple(self.names), Goal()).fit, head, sources

    def measure(self, training: Training, score: str = "fused", **options: Any) -> dict[str, float]:
        """The figures that `fobor eval` would give for a bundle that rounds nothing."""
        fitted, head, sources = self.fitted(training, score, **options)
        scores = scores_of(fitted.head, sources.measured(head, self.features.store, None, self.tested))
        return self.figures(scores.values, scores.labels, fitted.calibration.threshold)

    def figures(self, scores: np.ndarray, labels: np.ndarray, threshold: float = np.nan) -> dict[str, float]:
        """In percent, from the test photos' scores and labels in the order of `tests`.

        The waste is how much more of the near unknowns the threshold passes than the test photos' own best one would.
        """
        known, near, far = np.split(scores, np.cumsum([len(photos) for photos in self.tests.values()])[:-1])
        truth = [self.names.index(class_of(photo)) for photo in self.tests["known"]]
        passing = [np.nan if np.isnan(threshold) else np.mean(side >= threshold) for side in (known, near)]
        shares = (
            fpr95(known, near),
            auroc(known, near),
            np.mean(labels[: len(known)] == truth),
            *passing,
            np.maximum(0, passing[1] - fpr95(known, near)),
            fpr95(known, far) if len(far) else np.nan,
        )
        return {name: 100 * float(share) for name, share in zip(FIGURES, shares, strict=True)}

    def baseline(self, name: str) -> dict[str, float]:
        """The "nearest" training photo, or the "mahalanobis" distance under a covariance shrunk halfway to a sphere."""
        encoder, store = self.features.encoder, self.features.store
        train, test = (
            encoder.for_losses(store([(photo.key, PLAIN) for photo in photos]))["features"].double()
            for photos in (self.known, self.tested)
        )
        labels = torch.tensor([shot.label for shot in self.known])
        if name == "nearest":
            best = (test @ train.T).max(1)
            return self.figures(best.values.numpy(), labels[best.indices].numpy())
        means = torch.stack([train[labels == label].mean(0) for label in labels.unique()])
        covariance = (train - means[labels]).T.cov()
        whitening = torch.linalg.cholesky(
            torch.linalg.inv(covariance + covariance.diag().mean() * torch.eye(len(covariance)))
        )
        best = torch.cdist(test @ whitening, means @ whitening).min(1)
        return self.figures(-best.values.numpy(), best.indices.numpy())
