"""Time fobor beside stock runtimes, from files to rows. Contenders take turns within one run; each keeps its best.

FOLDER holds train/ with class folders, test/known/ and test/near/. Run nothing else meanwhile.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import click
import pillow_heif
import psutil
from PIL import Image

import fobor
from bench import peers
from fobor.runtime.batch.scoring import score_rows
from fobor.runtime.photos.walk import Walk

FOBOR = [sys.executable, "-m", "fobor", "-q"]
RECIPE_EPOCHS = 30


def race(contenders: Mapping[str, tuple[Callable[[list[str]], object], list[str]]], rounds: int) -> dict[str, float]:
    """The best photos a second of each."""
    best = dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        for name, (work, paths) in contenders.items():
            started = time.perf_counter()
            work(paths)
            best[name] = max(best[name], len(paths) / (time.perf_counter() - started))
    return best


def command(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak resident megabytes of the process and its children together."""
    started, sizes, ended = time.perf_counter(), [0], threading.Event()
    run = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL)

    def sample() -> None:
        while not ended.wait(0.25):
            with suppress(psutil.Error):
                parent = psutil.Process(run.pid)
                sizes.append(sum(process.memory_info().rss for process in (parent, *parent.children(recursive=True))))

    threading.Thread(target=sample, daemon=True).start()
    failed = run.wait()
    ended.set()
    if failed:
        raise click.ClickException(f"{arguments} failed")
    return time.perf_counter() - started, max(sizes) / 1e6


def converted(paths: list[str], folder: Path, suffix: str, size: tuple[int, int] | None) -> list[str]:
    """Four of the photos in another format or size, repeated to the same count."""
    pillow_heif.register_heif_opener()
    made = [str(folder / f"{number}-{size}{suffix}") for number in range(4)]
    for source, target in zip(paths, made, strict=False):
        with Image.open(source) as image:
            image.resize(size or image.size, Image.Resampling.BICUBIC).save(target, quality=90)
    return list(islice(cycle(made), len(paths)))


def show(what: str, ours: float, theirs: float, unit: str) -> None:
    print(f"| {what} | {ours:.3g} {unit} | {theirs:.3g} {unit} | {ours / theirs:.2f} |", flush=True)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--photos", default=64, show_default=True, help="Photos a turn.")
@click.option("--rounds", default=3, show_default=True)
def main(folder: Path, photos: int, rounds: int) -> None:
    paths = list(islice(cycle(Walk([folder / "test"])), photos))
    print("| | fobor | beside | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["FOBOR_CACHE"] = str(scratch / "cache")
        model, bundle = scratch / "model", scratch / "bundle"
        training, _ = command(*FOBOR, "train", folder / "train", "-o", model)
        exporting, _ = command(*FOBOR, "export", model, "-o", bundle, "--target", "cpu")
        fast = fobor.export_bundle(model, scratch / "fast", target="cpu", fast=True).folder

        def serving(source: Path, engine: str = "auto") -> Callable[[list[str]], object]:
            detector = fobor.Detector.load(source, device="cpu", engine=engine, throughput=True)
            detector.warm_up()
            return lambda some: sum(map(len, score_rows(detector, some)))

        stock, default = peers.Peers(scratch, paths), serving(bundle)
        few = paths[: max(4, photos // 16)]  # bf16 is very slow on a CPU that lacks it
        contenders = {
            "default": (default, paths),
            "fast": (serving(fast), paths),
            "onnxruntime": (serving(bundle, "onnxruntime"), paths),
            "12 MP": (default, converted(paths, scratch, ".jpg", (4000, 3000))),
            "PNG": (default, converted(paths, scratch, ".png", None)),
            "HEIC": (default, converted(paths, scratch, ".heic", None)),
            "open_clip bf16": (stock.open_clip("bf16"), paths if peers.has_bf16() else few),
            "open_clip fp32": (stock.open_clip("fp32"), paths),
            "stock ONNX Runtime fp32": (stock.onnxruntime(), paths),
            "stock OpenVINO bf16": (stock.openvino(int8=False), paths),
            "stock OpenVINO int8": (stock.openvino(int8=True), paths),
        }
        rates = race(contenders, rounds)
        for peer in ("open_clip bf16", "open_clip fp32", "stock OpenVINO bf16", "stock OpenVINO int8"):
            show(f"default bundle; {peer}", rates["default"], rates[peer], "photos/s")
        show("--fast; stock OpenVINO int8", rates["fast"], rates["stock OpenVINO int8"], "photos/s")
        show("ONNX Runtime alone; its stock fp32", rates["onnxruntime"], rates["stock ONNX Runtime fp32"], "photos/s")
        for kind in ("12 MP", "PNG", "HEIC"):
            show(f"{kind} files; small JPEGs", rates[kind], rates["default"], "photos/s")

        fastest = max(("bf16", "fp32"), key=lambda kind: rates[f"open_clip {kind}"])
        single = fobor.Detector.load(bundle, device="cpu").predict
        alone = race(
            {"ours": (single, paths[:1]), "theirs": (contenders[f"open_clip {fastest}"][0], paths[:1])}, 3 * rounds
        )
        show(
            f"one photo through Detector.predict; open_clip {fastest}",
            1000 / alone["ours"],
            1000 / alone["theirs"],
            "ms",
        )
        passes = RECIPE_EPOCHS * len(list(Walk([folder / "train"])))
        for kind in dict.fromkeys(("bf16", fastest)):
            show(f"train; {passes} passes of open_clip {kind}", training, passes / rates[f"open_clip {kind}"], "s")
            show(
                f"train and export; {passes} passes of open_clip {kind}",
                training + exporting,
                passes / rates[f"open_clip {kind}"],
                "s",
            )

        serve = partial(command, *FOBOR, "serve-batch", bundle, "-o", "-", "--device", "cpu")
        cold = min(serve(paths[0])[0] for _ in range(rounds))
        show(
            f"a cold serve-batch of one photo; an open_clip {fastest} script",
            cold,
            command(sys.executable, "-m", "bench.peers", fastest, paths[0])[0],
            "s",
        )
        helping, bare = (
            min(command(sys.executable, *how)[0] for _ in range(10))
            for how in (["-m", "fobor", "--help"], ["-c", "import click"])
        )
        show("fobor --help; import click", 1000 * helping, 1000 * bare, "ms")
        seconds, memory = serve(*dict.fromkeys(paths))
        print(f"\nserve-batch, start-up included: {len(set(paths)) / seconds:.1f} photos/s in {memory:.0f} MB.")
        print(f"--fast:\n{fobor.evaluate(fast, folder / 'test' / 'known', folder / 'test' / 'near', device='cpu')}")
        print(f"The bundle is {fobor.info(bundle)['bundle']['megabytes']} MB.")


if __name__ == "__main__":
    main()
