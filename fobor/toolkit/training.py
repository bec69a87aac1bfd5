"""`fobor train`: class folders in, a model out."""

from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fobor.errors import check
from fobor.inputs.datasets import dataset as datasets
from fobor.inputs.datasets.crops import origin_of
from fobor.inputs.datasets.words import read_words
from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.text_files import read_lines
from fobor.inputs.video.sources import is_video_name
from fobor.network.weights import save_weights
from fobor.runtime.engines import parse_device
from fobor.runtime.feature_store import FeatureStore
from fobor.system.files import PathLike, digest, file_digest
from fobor.system.machine import limit_torch
from fobor.system.progress import log
from fobor.system.wording import counted
from fobor.toolkit.features import FeatureFeed, ViewEncoder
from fobor.toolkit.methods import METHODS, Method
from fobor.toolkit.model import BACKBONE_WEIGHTS, MODELS, SCOUT_WEIGHTS, TEXTS, Model, ModelManifest, Shot
from fobor.toolkit.options import TrainOptions
from fobor.toolkit.pretrained import Pretrained
from fobor.toolkit.pretrained_clip import load_clip
from fobor.toolkit.pretrained_timm import load_classifier, load_encoder, load_scout
from fobor.toolkit.prompts import Prompts
from fobor.toolkit.recipes import settings_for
from fobor.toolkit.shots import ShotFiles, collect, with_folds, with_levels
from fobor.toolkit.tuning import Feed, Texts, Tuner
from fobor.toolkit.weight_files import read_prompts

# An encoder that was published for larger photos than this gets the usual size, which is several times as fast.
LARGEST_OWN_SIZE, USUAL_SIZE = 384, 224


def train(data: PathLike, output: PathLike, **keywords: Any) -> Model:
    """Tune prompts on the class folders in `data`, and write a model. The keywords are `TrainOptions`' fields."""
    options = TrainOptions(**keywords)
    method, device, changes = METHODS[options.method], _device(options.device), options.changes()
    is_classifier = options.method == "classifier"
    MODELS.check_replaceable(Path(output))
    limit_torch()
    read = datasets.read_unlabelled if is_classifier else datasets.read_classes
    with datasets.with_clips(options.items):
        dataset = read(data, options.val, options.shots, options.seed)
    has_clips = any(is_video_name(photo.path) for photo in dataset.photos)
    check(has_clips or not options.items, f"--items is for clips, and {data} has none. Leave it out.")
    words = () if is_classifier else read_words(dataset.classes, options.class_names)
    if imported := read_prompts(options.prompts) if options.prompts else None:
        changes |= {"context": imported[0].shape[-2], "per_class": imported[0].ndim == 3}
    pretrained = _pretrained(options)
    classes = _labels(pretrained, options.class_names) if is_classifier else dataset.classes
    # The scout's bar is set by the other classes.
    check(len(classes) > 1 or not options.scout, "a scout needs two classes or more. Leave out --scout.")
    scout, scout_weights = load_scout() if options.wants_scout and len(classes) > 1 else (None, {})
    # One class is often a part to inspect, whose ends a crop would cut off. So would it those of a box or an item.
    fills_frame = len(dataset.classes) == 1 or has_clips or any(photo.box for photo in dataset.photos)
    frame = options.frame or ("whole" if fills_frame else pretrained.preprocessing.frame)
    preprocessing = replace(pretrained.preprocessing, frame=frame, region=options.region).with_margin()

    with MODELS.staging(Path(output)) as folder, DecodePool() as pool:
        preprocessing = with_levels(preprocessing, dataset, pool)
        photos = collect(dataset.cropped(preprocessing), preprocessing, pool, folder)
        shots = [shot for shot in photos.shots if shot.trains]
        log.info(f"{counted(len(classes), 'class', 'classes')}; {options.method} with {pretrained.name}, on {device}.")
        settings = settings_for(method, options.recipe, changes)
        save_weights(pretrained.weights, folder / BACKBONE_WEIGHTS)
        if scout:
            save_weights(scout_weights, folder / SCOUT_WEIGHTS)
        texts: dict[str, Tensor] = {}
        if pretrained.text:
            prompts = Prompts(pretrained, words, settings, device)
            texts = fixed_texts(prompts, method, options.seed, imported)
            if method.class_loss and len(classes) > 1 and not imported:
                fixed = Texts(texts["frozen"], texts.get("background"), pretrained.logit_scale)
                tuner = Tuner(prompts, fixed, method, settings, options.seed)
                sample = tuning_sample(shots, settings.shots)
                feed = _feed(pretrained, photos, sample, tuner)
                sample = with_folds(sample, feed.fill(), settings.folds)
                job = digest(feed.store.id, sample, words, options.method, settings, options.seed)
                texts |= tuned_texts(tuner, feed, sample, job)
                folds = {origin_of(shot.name, shot.key): shot.fold for shot in sample}
                shots = [replace(shot, fold=folds.get(origin_of(shot.name, shot.key), -1)) for shot in shots]
        save_weights(texts, folder / TEXTS)
        manifest = ModelManifest(
            classes,
            words,
            pretrained.name,
            options.method,
            options.seed,
            asdict(settings),
            photos.preprocessing,
            pretrained.spec,
            pretrained.logit_scale,
            (*shots, *(shot for shot in photos.shots if not shot.trains)),
            scout,
        )
        MODELS.seal(folder, manifest)
    return Model.open(output)


def tuning_sample(shots: list[Shot], most: int) -> list[Shot]:
    """The first `most` shots of each class that differ in origin, or with 0, all. Keys order them, so at random."""
    by_class: defaultdict[int, dict[str, Shot]] = defaultdict(dict)
    for shot in shots:
        by_class[shot.label].setdefault(origin_of(shot.name, shot.key), shot)
    chosen = {shot for members in by_class.values() for shot in [*members.values()][:most]}
    return [shot for shot in shots if shot in chosen or not most]


def _feed(pretrained: Pretrained, photos: ShotFiles, sample: list[Shot], tuner: Tuner) -> FeatureFeed:
    encoder = ViewEncoder(pretrained.spec, pretrained.weights, tuner.prompts.device)
    name = digest(file_digest(photos.folder / BACKBONE_WEIGHTS), encoder.id, photos.preprocessing)
    store = FeatureStore(name, lambda views: encoder.map(photos.pixels(views, tuner.settings.crop)))
    return FeatureFeed(encoder, store, [shot.key for shot in sample], tuner.settings, tuner.seed)


def _pretrained(options: TrainOptions) -> Pretrained:
    load = {"classifier": load_classifier, "features": load_encoder}.get(options.method, load_clip)
    pretrained = load(options.backbone, str(options.weights) if options.weights else None)
    is_large = pretrained.spec.family == "plain-vit" and pretrained.spec.size > LARGEST_OWN_SIZE
    size = USUAL_SIZE if is_large and options.size is None else options.size
    return pretrained if size is None else pretrained.resized(size)


def fixed_texts(
    prompts: Prompts, method: Method, seed: int, imported: tuple[Tensor, Tensor | None] | None = None
) -> dict[str, Tensor]:
    """The text features that need no tuning."""
    frozen = prompts.frozen()
    texts = {"text": frozen, "frozen": frozen, "generic": prompts.generic()}
    context, background = imported or (None, None)
    if context is not None:
        shape = (len(prompts.names), prompts.count, prompts.text.tokens.shape[1])[-context.ndim :]
        check(
            context.shape == shape,
            f"those prompts are {list(context.shape)}, where these classes and this backbone need {list(shape)}.",
        )
        texts["text"] = prompts.tuned(context.flatten(0, -2).to(prompts.device))
    if method.background_prompt or background is not None:
        texts["background"] = prompts.background(torch.Generator().manual_seed(seed + 1), background)
    if count := prompts.settings.negative_labels:
        texts["negatives"] = prompts.negatives(count)
    return texts


def tuned_texts(tuner: Tuner, feed: Feed, shots: list[Shot], job: str = "") -> dict[str, Tensor]:
    """The text features of prompts tuned on all the shots, and of those tuned without each fold."""
    labels, folds = np.array([(shot.label, shot.fold) for shot in shots]).T
    count = tuner.settings.folds if (folds >= 0).any() else 0
    members = np.stack([np.ones(len(shots), bool), *((folds < 0) | (folds % count != fold) for fold in range(count))])
    contexts = tuner.tune(feed, labels, members, job)
    text, *fold_texts = (tuner.prompts.tuned(context, tuner.start) for context in contexts)
    return {"context": contexts[0], "text": text} | ({"fold_text": torch.stack(fold_texts)} if fold_texts else {})


def _device(name: str) -> torch.device:
    gpus = parse_device(name)
    usable = bool(gpus) and torch.cuda.is_available()
    check(
        usable or not name.startswith("cuda"),
        "this build of torch can't use the GPU. Install a CUDA build, or use --device cpu.",
    )
    return torch.device("cuda", gpus[0].index) if usable else torch.device("cpu")


def _labels(classifier: Pretrained, path: PathLike | None) -> tuple[str, ...]:
    count = classifier.spec.options["out"]
    if not path:
        return classifier.labels if len(classifier.labels) == count else tuple(map(str, range(count)))
    names = tuple(read_lines(path))
    check(
        len(names) == count,
        f"{path} has {len(names)} names, and the classifier {count} outputs. Give one a line, in order.",
    )
    return names
