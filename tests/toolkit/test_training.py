import os
import re
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import fobor
from fobor import FoborError
from fobor.toolkit import tuning
from fobor.toolkit.features import ViewEncoder
from fobor.toolkit.methods import METHODS
from fobor.toolkit.model import Model
from fobor.toolkit.pretrained_clip import load_clip
from fobor.toolkit.prompts import Prompts
from fobor.toolkit.settings import Settings
from fobor.toolkit.training import tuned_texts
from tests.helpers import CLASSES, photo, write_classes, write_photos


@pytest.fixture
def train(tiny_clip, task, tmp_path):
    def run(data=task / "train", name="model", **options):
        return fobor.train(data, tmp_path / name, backbone=tiny_clip, device="cpu", **options)

    return run


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """Counts the views that go through the encoder, from an empty cache."""
    monkeypatch.setenv("FOBOR_CACHE", str(tmp_path / "cache"))
    counts, call = [], ViewEncoder._encode
    monkeypatch.setattr(ViewEncoder, "_encode", lambda self, pixels: counts.append(len(pixels)) or call(self, pixels))
    return counts


@pytest.mark.parametrize("options", [{}, {"recipe": "paper", "epochs": 2}], ids=["auto", "paper"])
def test_it_repeats_for_a_seed(train, options):
    first, again, other = (train(seed=seed, settings={"batch": 8}, **options).texts()["text"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_each_method_and_switch_gives_its_own_prompts(train):
    runs = [{"method": method, "fobor": on} for method in ("locoop", "sct", "mambo", "fa") for on in (True, False)]
    runs += [{"method": "coop"}, {"method": "zero-shot"}, {"settings": {"abs": "false"}}, {"settings": {"cfr": False}}]
    texts = [
        train(**options, **({} if options.get("method") == "zero-shot" else {"epochs": 3})).texts()["text"]
        for options in runs
    ]
    assert len({text.numpy().tobytes() for text in texts}) == len(runs)


def test_tuning_lowers_the_class_loss(model):
    opened = Model.open(model)
    known, texts = opened.manifest, opened.texts()
    features = ViewEncoder(known.encoder, opened.weights(), torch.device("cpu"))(
        [opened.pixels(shot, 0) for shot in known.shots]
    )
    labels = torch.tensor([shot.label for shot in known.shots])
    tuned, frozen = (
        torch.nn.functional.cross_entropy(known.logit_scale * features["features"] @ texts[name].T, labels)
        for name in ("text", "frozen")
    )
    assert tuned < frozen


def test_the_paper_recipe_encodes_fresh_views_and_the_default_only_what_is_new(train, encoded, tmp_path):
    train(recipe="paper", epochs=3)
    assert sum(encoded) == (3 + 1) * 24  # the plain views too, which near copies are found by
    train(data := write_classes(tmp_path / "data"))
    assert sum(encoded) == 4 * 24
    write_photos(data / "anchors", 7, range(5))
    assert train(data).manifest.classes == ("anchors", *CLASSES)
    assert sum(encoded) == 4 * 24 + 4  # prompts are tuned on four photos of a class


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_an_interrupted_training_keeps_the_old_model_and_resumes_to_the_same_prompts(
    train, recipe, monkeypatch, tmp_path
):
    run = partial(train, recipe=recipe, epochs=6)
    expected, steps, rate = run().texts()["text"], [], tuning.Tuner._rate

    def interrupted(self, step, *rest):
        steps.append(step)
        if steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return rate(self, step, *rest)

    monkeypatch.setattr(tuning, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(tuning.Tuner, "_rate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert os.listdir(tmp_path) == ["model"]
    Model.open(tmp_path / "model")
    assert torch.equal(run().texts()["text"], expected)
    assert steps == [0, 1, 2, 3, 3, 4, 5]


def test_copies_and_bursts_never_straddle_the_prompts_folds(train, tmp_path, caplog):
    data = write_classes(tmp_path / "data")
    shutil.copy(data / "bolts" / "000.png", data / "bolts" / "copy.png")
    (data / "nuts" / "broken.jpg").write_bytes(b"\xff\xd8")
    for lift in range(1, 4):
        Image.fromarray(np.asarray(photo(0, 0)) + lift).save(data / "bolts" / f"z-burst{lift}.png")
    shots = {shot.name: shot for shot in train(data, settings={"folds": 8}, epochs=1).manifest.shots}
    assert len({shots[f"bolts/{name}.png"].fold for name in ("000", "z-burst1", "z-burst2", "z-burst3")}) == 1
    assert len({shot.fold for shot in shots.values()}) == 8
    assert "bolts/copy.png" not in shots
    assert "broken.jpg" in caplog.text


def test_a_second_look_is_kept_and_the_counts_add_up(train, tmp_path, caplog):
    data = write_classes(tmp_path / "data")
    for number in (20, 21):
        Image.fromarray(np.asarray(photo(0, number))[..., ::-1]).save(data / "bolts" / f"other-colour{number}.png")
    write_photos(data / "unknown", 9, range(4))
    write_classes(tmp_path / "val", numbers=(0, 30))  # the first of each class is a copy
    (data / "nuts" / "broken.jpg").write_bytes(b"\xff\xd8")
    caplog.set_level("INFO", "fobor")
    shots = train(data, val=tmp_path / "val", epochs=1).manifest.shots
    assert [sum(getattr(shot, use) for shot in shots) for use in ("trains", "val", "unknown")] == [26, 3, 4]
    assert (
        "37 photos: 26 for training, 3 for the threshold, 4 of unknowns, 1 left out as unreadable, "
        "3 left out as exact copies."
    ) in caplog.messages


def test_it_trains_where_the_cache_can_not_be_written(train, model, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOBOR_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr(tuning, "CHECKPOINT_SECONDS", 0)
    torch.testing.assert_close(train().texts(), Model.open(model).texts())


def test_a_folds_prompts_owe_nothing_to_its_photos(model, tiny_clip):
    """Whatever the held-out photos' features are, the prompts that score them stay the same."""
    opened, feeds = Model.open(model), []
    shots, frozen = list(opened.manifest.shots), opened.texts()["frozen"]
    settings = Settings().changed(opened.manifest.settings | {"steps": 3})
    for seed in (1, 2):
        features = {"features": torch.ones(24, 16), "patches": torch.ones(24, 4, 16), "relevance": torch.ones(24, 4)}
        for values in features.values():
            values.copy_(torch.rand(values.shape, generator=torch.Generator().manual_seed(0)))
            values[[shot.fold == 0 for shot in shots]] *= seed
        feeds.append(lambda photos, epoch, features=features: {name: x[photos] for name, x in features.items()})
    prompts = Prompts(load_clip(tiny_clip), CLASSES, settings, torch.device("cpu"))
    tuner = tuning.Tuner(prompts, tuning.Texts(frozen, None, 1.0), METHODS["locoop"], settings, 0)
    first, second = (tuned_texts(tuner, feed, shots)["fold_text"] for feed in feeds)
    assert torch.equal(first[0], second[0])
    assert not torch.equal(first[1], second[1])


def test_the_names_and_order_of_the_files_change_nothing(train, model, task, tmp_path):
    for path in (task / "train").rglob("*.png"):
        (tmp_path / "data" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "data" / path.parent.name / f"{7 * int(path.stem) % 8}.png")
    assert torch.equal(train(tmp_path / "data").texts()["fold_text"], Model.open(model).texts()["fold_text"])


def test_one_photo_in_two_classes_is_named(train, tmp_path):
    data = write_classes(tmp_path / "data")
    photo(0, 0).save(data / "nuts" / "stray.bmp")
    with pytest.raises(FoborError, match=r"bolts/000.png and .*nuts/stray.bmp are the same photo"):
        train(data)


def test_odd_names_train(train, tmp_path):
    names = ["=1+1", "a,b\n'c'", "漢字 é", "x" * 250, os.fsdecode(b"caf\xe9")]
    assert set(train(write_classes(tmp_path / "data", names, range(2))).manifest.classes) == {*names[:4], "caf\\xe9"}


def test_a_mislabelled_photo_and_classes_that_are_alike_are_named_at_export(train, tmp_path, caplog):
    data = write_classes(tmp_path / "data", numbers=range(12))
    photo(1, 50).save(data / "bolts" / "misfiled.png")
    write_photos(data / "spacers", 2, range(20, 32))
    caplog.set_level("INFO", "fobor")
    fobor.export_bundle(train(data).folder, tmp_path / "bundle", precision="fp32", target="cpu")
    assert "do not look like their class: bolts/misfiled.png." in caplog.text
    mixed_up = {frozenset(pair) for pair in re.findall(r'"(\w+)" is mixed up with "(\w+)"', caplog.text)}
    assert mixed_up == {frozenset({"spacers", "washers"})}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("key", ["ctx", "prompt_learner.ctx", "module.prompt_learner.ctx"])
def test_research_checkpoints_import_without_running_their_code(train, key, tmp_path):
    tuned = train(name="tuned", recipe="paper", epochs=2).texts()
    context = torch.nn.Parameter(tuned["context"])
    optimiser = torch.optim.SGD([context], 0.1, momentum=0.9)
    optimiser.state[context]["momentum_buffer"] = torch.zeros(3)
    state = {key: context.data, "background_prompt_learner.ctx": torch.zeros(64, 16)}
    scheduler = {"successor": torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 30)}
    torch.save(
        {"state_dict": state, "scheduler": scheduler, "trap": Trap(tmp_path / "ran")}, tmp_path / "model.pth.tar-50"
    )
    imported = train(prompts=tmp_path / "model.pth.tar-50").texts()
    torch.testing.assert_close(imported["text"], tuned["text"])
    assert "background" in imported
    assert not (tmp_path / "ran").exists()


def test_weights_come_from_a_file_and_a_failed_download_says_what_to_do(task, tmp_path, monkeypatch):
    (tmp_path / "junk.pt").write_bytes(b"junk")
    with pytest.raises(FoborError, match="does not load as weights of RN50"):
        fobor.train(task / "train", tmp_path / "model", backbone="RN50", weights=tmp_path / "junk.pt")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    with pytest.raises(FoborError, match=r"Offline, download .* --weights FILE"):
        fobor.train(task / "train", tmp_path / "model", backbone="RN50")


def test_prompts_are_tuned_on_a_few_photos_of_each_class_and_the_model_keeps_all(train, tmp_path):
    data = write_classes(tmp_path / "data")
    whole = train(data)
    untuned = [shot for shot in whole.manifest.shots if shot.fold < 0]
    assert Counter(shot.label for shot in untuned) == {0: 4, 1: 4, 2: 4}
    every = train(data, settings={"shots": 0})
    assert min(shot.fold for shot in every.manifest.shots) == 0
    for shot in untuned:
        (data / shot.name).unlink()
    torch.testing.assert_close(train(data).texts()["text"], whole.texts()["text"])
