"""Time fobor beside stock runtimes, from files to rows. Contenders take turns within one run; each keeps its best.

FOLDER holds train/ with class folders, test/known/ and test/near/. Run nothing else meanwhile.
"""

import logging
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import pillow_heif
from PIL import Image

import fobor
from bench import peers
from bench.seeded import seeded_model
from bench.timing import FOBOR, Cost, Loop, command, race, show
from fobor.bundle.bundle import Bundle
from fobor.export import token_merging
from fobor.inputs.photos.walk import Walk
from fobor.serving.captures import Capture
from fobor.serving.scoring import score
from fobor.serving.stamps import stamp_of
from fobor.toolkit.model import Model

RECIPE_EPOCHS = 30
MANY_PHOTOS = 5000
# name -> suffix, and size if it is not the photo's own
FILES = {
    "200-pixel JPEGs": (".jpg", (200, 150)),
    "12-megapixel JPEGs": (".jpg", (4000, 3000)),
    "PNG": (".png", None),
    "HEIC": (".heic", None),
}


def run(*arguments: object) -> Cost:
    return command(*FOBOR, "-q", *arguments)


def serving(bundle: Path, engine: str = "auto") -> Loop:
    detector = fobor.Detector.load(bundle, device="cpu", engine=engine, throughput=True)
    detector.warm_up()
    return lambda some: sum(
        len(batch.outcomes) for batch in score(detector, (Capture(path, stamp_of(path)) for path in some))
    )


@dataclass
class Suite:
    """Making one trains and exports the task, which all the parts share."""

    task: Path
    scratch: Path
    paths: list[str]
    rounds: int

    def __post_init__(self) -> None:
        self.model, self.bundle = self.scratch / "model", self.scratch / "bundle"
        self.training = run("train", self.task / "train", "-o", self.model, "--device", "cpu")
        self.exporting = run("export", self.model, "-o", self.bundle, "--target", "cpu")
        self.default = serving(self.bundle)

    @cached_property
    def stock(self) -> peers.Peers:
        return peers.Peers(self.scratch, list(Walk([self.task / "train"]))[::10])

    @cached_property
    def pair(self) -> Path:
        """A model of two of the classes, which exports in a tenth of the time."""
        for folder in sorted((self.task / "train").iterdir())[:2]:
            shutil.copytree(folder, self.scratch / "two" / folder.name)
        return fobor.train(self.scratch / "two", self.scratch / "pair", device="cpu").folder

    def variant(self, model: Path, **options: Any) -> Loop:
        """It merges patches if the task's own bundle does, so that only the thing asked about differs."""
        encoder = Bundle.open(self.bundle).manifest.encoder
        limit = math.inf if "merges" in encoder["options"] else 0
        forced = {encoder["family"]: token_merging.MERGING[encoder["family"]]._replace(free_change=limit)}
        with patch.dict(token_merging.MERGING, forced):
            bundle = fobor.export_bundle(model, tempfile.mkdtemp(dir=self.scratch), target="cpu", **options)
        return serving(bundle.folder)

    def race(self, loops: dict[str, Loop], **others: tuple[Loop, list[str]]) -> dict[str, float]:
        return race({name: (loop, self.paths) for name, loop in loops.items()} | others, self.rounds)

    def open_clip(self, precision: str) -> tuple[Loop, list[str]]:
        """bf16 is very slow on a CPU that lacks it, so there it gets few photos."""
        return self.stock.open_clip(precision), self.paths[: None if precision == "fp32" or peers.has_bf16() else 4]

    def serve(self, *photos: object) -> Cost:
        return run("serve-batch", self.bundle, *photos, "-o", "-", "--device", "cpu")


def runtimes(suite: Suite) -> None:
    """Beside each stock runtime; and training beside the published recipe's passes."""
    loops = {
        "default": suite.default,
        "--fast": suite.variant(suite.pair, fast=True),
        "--all-patches": suite.variant(suite.pair, all_patches=True),
        "ONNX Runtime alone": serving(suite.bundle, "onnxruntime"),
        "stock ONNX Runtime fp32": suite.stock.onnxruntime(),
        "stock OpenVINO bf16": suite.stock.openvino(int8=False),
        "stock OpenVINO int8": suite.stock.openvino(int8=True),
    }
    rates = suite.race(loops, **{f"open_clip {kind}": suite.open_clip(kind) for kind in peers.PRECISIONS})
    for ours, theirs in (
        ("default", "stock OpenVINO bf16"),
        ("default", "open_clip bf16"),
        ("default", "open_clip fp32"),
        ("default", "--all-patches"),
        ("--fast", "stock OpenVINO int8"),
        ("ONNX Runtime alone", "stock ONNX Runtime fp32"),
    ):
        show(f"{ours}; {theirs}", rates[ours], rates[theirs], "photos/s")
    passes, seconds = RECIPE_EPOCHS * len(list(Walk([suite.task / "train"]))), suite.training.seconds
    for kind in peers.PRECISIONS:
        budget = passes / rates[f"open_clip {kind}"]
        show(f"train and export; {passes} passes of open_clip {kind}", seconds + suite.exporting.seconds, budget, "s")
    show("train; export", seconds, suite.exporting.seconds, "s")


def inputs(suite: Suite) -> None:
    """Other sizes and formats, and TTA, beside the task's own photos. Four photos are converted, and repeated."""
    pillow_heif.register_heif_opener()
    others = {"TTA": (suite.variant(suite.pair, tta=True), suite.paths[: max(8, len(suite.paths) // 4)])}
    for name, (suffix, size) in FILES.items():
        made = [str(suite.scratch / f"{name} {number}{suffix}") for number in range(4)]
        for source, target in zip(suite.paths, made, strict=False):
            with Image.open(source) as image:
                image.resize(size or image.size, Image.Resampling.BICUBIC).save(target, quality=90)
        others[name] = suite.default, list(islice(cycle(made), len(suite.paths)))
    rates = suite.race({"default": suite.default}, **others)
    for name in others:
        show(f"{name}; the task's photos", rates[name], rates["default"], "photos/s")


def one_photo(suite: Suite) -> None:
    """From Python, warm, and from the command line, cold."""
    loops = {kind: suite.stock.open_clip(kind) for kind in peers.PRECISIONS}
    loops["ours"] = fobor.Detector.load(suite.bundle, device="cpu").predict
    rates = race({name: (loop, suite.paths[:1]) for name, loop in loops.items()}, 3 * suite.rounds)
    cold = min(suite.serve(suite.paths[0]).seconds for _ in range(suite.rounds))
    for kind in peers.PRECISIONS:
        show(f"one photo through Detector.predict; open_clip {kind}", 1000 / rates["ours"], 1000 / rates[kind], "ms")
        script = command(sys.executable, "-m", "bench.peers", kind, suite.paths[0]).seconds
        show(f"a cold serve-batch of one photo; an open_clip {kind} script", cold, script, "s")
    helping, bare = (
        min(command(*how).seconds for _ in range(10))
        for how in ([*FOBOR, "--help"], [sys.executable, "-c", "import click"])
    )
    show("fobor --help; import click", 1000 * helping, 1000 * bare, "ms")


def commands(suite: Suite) -> None:
    """Each command that scores photos, beside its Python call and `serve-batch` on the same photos."""
    known, unknown = min((suite.task / "test" / "known").iterdir()), suite.scratch / "unknown"
    shutil.copytree(known, suite.scratch / "known" / known.name)
    known = suite.scratch / "known"
    unknown.mkdir()
    for number, path in enumerate(islice(Walk([suite.task / "test" / "near"]), len(suite.paths))):
        shutil.copy(path, unknown / f"{number}{Path(path).suffix}")
    spare, photo, picture = (
        shutil.copytree(suite.bundle, suite.scratch / "spare"),
        suite.paths[0],
        suite.scratch / "why.png",
    )
    jobs: dict[str, tuple[list[object], Callable[[], object], list[object]]] = {
        "eval": (
            [spare, "--known", known, "--unknown", unknown, "--device", "cpu"],
            partial(fobor.evaluate, spare, known, unknown, device="cpu"),
            [known, unknown],
        ),
        "calibrate": (
            [spare, unknown, "--device", "cpu"],
            partial(fobor.calibrate, spare, unknown, device="cpu"),
            [unknown],
        ),
        "explain": ([spare, photo, "-o", picture], partial(fobor.explain, spare, photo, output=picture), [photo]),
    }
    for name, (arguments, call, photos) in jobs.items():
        served = suite.serve(*photos).seconds
        show(f"fobor {name}; serve-batch of the same photos", run(name, *arguments).seconds, served, "s")
        show("the same from Python", 1 / race({name: (lambda _, call=call: call(), [photo])}, 1)[name], served, "s")


def many_photos(suite: Suite) -> None:
    """A whole `serve-batch` command, start-up included. The peer's rate is from short turns before and after."""
    (folder := suite.scratch / "many").mkdir()
    for number, path in enumerate(islice(cycle(Walk([suite.task / "test"])), MANY_PHOTOS)):
        shutil.copy(path, folder / f"{number}{Path(path).suffix}")
    peer = {"peer": (suite.stock.openvino(int8=False), suite.paths)}
    before, cost, after = race(peer, 1), suite.serve(folder), race(peer, 1)
    theirs = max(before["peer"], after["peer"])
    show(f"serve-batch of {MANY_PHOTOS} photos; stock OpenVINO bf16", MANY_PHOTOS / cost.seconds, theirs, "photos/s")
    show("its memory; the aim", cost.megabytes, 700, "MB")
    show("the bundle; the aim", fobor.info(suite.bundle)["bundle"]["megabytes"], 110, "MB")


def classes(suite: Suite) -> None:
    """The 1,000 classes are generated, on the real backbone. A few have photos enough to keep every term."""
    trained = Model.open(suite.model)
    shots = [4] * 20 + [1] * 980
    encoder = trained.manifest.encoder
    wide = seeded_model(suite.scratch / "wide", encoder.options, 1000, shots, encoder.family, weights=trained.weights())
    rates = suite.race({"default": suite.default, "2": suite.variant(suite.pair), "1,000": suite.variant(wide)})
    for count in ("2", "1,000"):
        show(f"{count} classes; {len(trained.manifest.classes)}", rates[count], rates["default"], "photos/s")


PARTS = {
    part.__name__.replace("_", "-"): part for part in (runtimes, inputs, one_photo, commands, many_photos, classes)
}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("parts", type=click.Choice(list(PARTS)), nargs=-1)
@click.option("--photos", default=64, show_default=True, help="Photos a turn.")
@click.option("--rounds", default=3, show_default=True)
def main(folder: Path, parts: tuple[str, ...], photos: int, rounds: int) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fobor").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FOBOR_CACHE"] = str(Path(scratch) / "cache")
        suite = Suite(folder, Path(scratch), list(islice(cycle(Walk([folder / "test"])), photos)), rounds)
        print("| fobor; beside | fobor | beside | ratio |\n|---|---|---|---|")
        for name in parts or PARTS:
            PARTS[name](suite)


if __name__ == "__main__":
    main()
