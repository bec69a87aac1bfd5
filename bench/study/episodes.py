"""One draw of a task, put through the product's own tuning, fitting and threshold."""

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
from fobor import cache
from fobor.calib.folds import find_bursts
from fobor.calib.metrics import auroc, fpr95
from fobor.calib.threshold import fit_threshold
from fobor.export.fitting import HeadFitter
from fobor.export.known import Rows, view_counts
from fobor.export.options import ExportOptions
from fobor.export.recording import Recording
from fobor.network.scores.base import HeadSpec
from fobor.network.transformer import unit
from fobor.network.weights import save_weights
from fobor.runtime.photos.jobs import thumbnail
from fobor.storage import digest
from fobor.toolkit.methods import METHODS
from fobor.toolkit.model import Shot
from fobor.toolkit.prompts import Prompts, words_of
from fobor.toolkit.recipes import settings_for
from fobor.toolkit.shots import with_folds
from fobor.toolkit.training import fixed_texts, tuned_texts
from fobor.toolkit.tuning import Texts, Tuner


@dataclass(frozen=True)
class Training:
    method: str = "locoop"
    recipe: str = "auto"
    changes: Mapping[str, Any] = field(default_factory=dict)
    relevance: str = "attention"


WITHOUT_FOBOR = {"abs": False, "cfr": False}


@dataclass(frozen=True)
class Episode:
    """`classes` of the task's with `shots` photos each, drawn by `seed`. `numbered` hides the classes' names."""

    features: Features
    task: Task
    seed: int = 0
    classes: int | None = None
    shots: int = 16
    numbered: bool = False

    @cached_property
    def names(self) -> list[str]:
        every = self.task.classes
        return sorted(random.Random(self.seed).sample(every, min(len(every), self.classes or len(every))))

    @cached_property
    def known(self) -> list[Shot]:
        """A shot's key is its file."""
        by_class = [[photo for photo in self.task.photos("train") if class_of(photo) == name] for name in self.names]
        drawn = [
            (photo, label)
            for label, photos in enumerate(by_class)
            for photo in sorted(random.Random(self.seed).sample(photos, self.shots))
        ]
        thumbnails = np.stack([thumbnail(self.features.clip.preprocessing.load(photo)) for photo, _ in drawn])
        groups = find_bursts(thumbnails, np.array([label for _, label in drawn]))
        return with_folds(
            [Shot(photo, photo, label, int(group)) for (photo, label), group in zip(drawn, groups, strict=True)]
        )

    @cached_property
    def tests(self) -> dict[str, list[str]]:
        known = [photo for photo in self.task.photos("test/known") if class_of(photo) in self.names]
        return {"known": known, "near": self.task.photos("test/near"), "far": self.task.photos("test/far")}

    def texts(self, training: Training) -> dict[str, Tensor]:
        """The model's text features. They are cached by all that they depend on."""
        method, clip = METHODS[training.method], self.features.clip
        words = [str(label) if self.numbered else words_of(name) for label, name in enumerate(self.names)]
        settings = settings_for(method, training.recipe, len(words), len(self.known), training.changes)
        key = digest(words, self.known, training.method, settings, self.seed)[:32]
        path = cache.section("study") / f"{key}.{training.relevance}.texts"
        if not path.exists():
            prompts = Prompts(clip, words, settings, torch.device("cpu"))
            texts = fixed_texts(prompts, method, self.seed)
            if method.class_loss and len(words) > 1:
                relevance = None if training.relevance == "attention" else self.relevances()[training.relevance]

                def feed(photos: list[int], epoch: int) -> dict[str, Tensor]:
                    views = [
                        "plain" if settings.crop == 1 else f"crop {(photo + epoch) % settings.views}"
                        for photo in photos
                    ]
                    found = self.features(
                        [(self.known[photo].key, view) for photo, view in zip(photos, views, strict=True)]
                    )
                    found = {name: values[:, 0].float() for name, values in found.items()}
                    if relevance is not None:
                        found["relevance"] = relevance[photos]
                    return {**found, "features": self.embed(found["pooled"])}

                fixed = Texts(texts["frozen"], texts.get("background"), clip.logit_scale)
                texts |= tuned_texts(Tuner(prompts, fixed, method, settings, self.seed), feed, self.known)
            save_weights(texts, path)
        return load_file(path)

    def relevances(self) -> dict[str, Tensor]:
        """Of the known photos. The true class's logit is taken with prompts tuned without FoBoR, by the first seed."""
        text = replace(self, seed=0).texts(Training(changes={"folds": 0, **WITHOUT_FOBOR}))["text"]
        return relevances(self.features, [shot.key for shot in self.known], text[[shot.label for shot in self.known]])

    def embed(self, pooled: Tensor) -> Tensor:
        return unit(pooled @ self.features.clip.weights["projection.weight"].T)

    def measure(
        self, training: Training, score: str = "fused", terms: tuple[str, ...] | None = None, **options: Any
    ) -> dict[str, float]:
        """The figures that `fobor eval` would give for a float32 bundle."""
        counts = view_counts(self.known) if score == "fused" and options.pop("views", True) else [0] * len(self.known)
        shown = [(shot, view) for shot, count in zip(self.known, counts, strict=True) for view in range(count + 1)]
        tested = [(photo, "plain") for photos in self.tests.values() for photo in photos]
        found = self.features([(shot.key, f"mild {view}" if view else "plain") for shot, view in shown] + tested)
        recording, rows = (
            Recording([{name: found[name].numpy() for name in ("pooled", "patches", "layers")}]),
            Rows.of(shown),
        )

        clip, projection = self.features.clip, self.features.clip.weights["projection.weight"]
        tensors = {"projection": projection, "bias": torch.zeros(len(projection)), **self.texts(training)}
        force = settings_for(METHODS["fa"], "paper", 2, 2, {}).force if training.method == "fa" else 0.0
        spec = HeadSpec("", len(self.names), (), logit_scale=clip.logit_scale, force=force)
        fit = HeadFitter(recording, rows, tensors, spec, ExportOptions(**options)).fit(score, terms)
        outputs = recording.apply(lambda features: fit.head(**features), np.arange(len(shown), len(recording)))
        threshold = fit_threshold(fit.scores, 0.95, len(np.unique(rows.groups[fit.rows]))).value
        return self.figures(outputs["score"], outputs["probabilities"].argmax(1), threshold)

    def figures(self, scores: np.ndarray, labels: np.ndarray, threshold: float = np.nan) -> dict[str, float]:
        """In percent, from the test photos' scores and labels in the order of `tests`."""
        known, near, far = np.split(scores, np.cumsum([len(photos) for photos in self.tests.values()])[:-1])
        truth = [self.names.index(class_of(photo)) for photo in self.tests["known"]]
        shares = {
            "fpr95": fpr95(known, near),
            "auroc": auroc(known, near),
            "accuracy": np.mean(labels[: len(known)] == truth),
            "accepted": np.nan if np.isnan(threshold) else np.mean(known >= threshold),
            "far": fpr95(known, far) if len(far) else np.nan,
        }
        return {name: 100 * float(share) for name, share in shares.items()}

    def baseline(self, name: str) -> dict[str, float]:
        """The "nearest" training photo, or the "mahalanobis" distance under a covariance shrunk halfway to a sphere."""
        train, test = (
            self.embed(self.features([(photo, "plain") for photo in photos])["pooled"][:, 0]).double()
            for photos in (
                [shot.key for shot in self.known],
                [photo for photos in self.tests.values() for photo in photos],
            )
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
