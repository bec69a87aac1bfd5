"""Run the GPU tests, then time every engine beside timm's ViT-B/16. Needs no weights, photos or network.

With no GPU it runs the same steps on the CPU, on fewer photos.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import fobor
from bench.seeded import VIT_B16, class_photo, seeded_model
from fobor.runtime.engines import ENGINES, why_unavailable
from fobor.runtime.engines.base import Engine
from fobor.runtime.machine import gpus, usable_cores
from fobor.runtime.streams import threaded_map

DISTINCT_PHOTOS = 256
KERNELS_SHOWN = 16


def write_photos(folder: Path, count: int) -> list[Path]:
    """500x375 JPEGs, about ImageNet's size."""
    folder.mkdir()
    paths = [folder / f"{number:06}.jpg" for number in range(count)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: class_photo(n % 40, n).save(paths[n], quality=90), range(min(count, DISTINCT_PHOTOS))))
    for number in range(DISTINCT_PHOTOS, count):
        os.link(paths[number % DISTINCT_PHOTOS], paths[number])
    return paths


def best_rate(work: Callable[[], object], photos: int, repeats: int) -> float:
    rates = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        rates.append(photos / (time.perf_counter() - started))
    return max(rates)


class Photos(Dataset):
    def __init__(self, paths: list[Path], to_tensor: Callable) -> None:
        self.paths = paths
        self.transform = transforms.Compose(
            [transforms.Resize(224, Image.BICUBIC), transforms.CenterCrop(224), to_tensor]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


@torch.no_grad()
def time_peer(paths: list[Path], device: str, batch: int, batches: int, repeats: int) -> float:
    """Prints each way of running timm, and returns the best rate from files."""
    dtype = torch.float16 if device == "cuda" else torch.float32
    eager = timm.create_model("vit_base_patch16_clip_quickgelu_224", num_classes=512).eval().to(device, dtype)
    usual = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.45, 0.27)])
    loaders = {
        name: DataLoader(
            Photos(paths, to_tensor),
            batch,
            num_workers=usable_cores(),
            pin_memory=device == "cuda",
            persistent_workers=True,
        )
        for name, to_tensor in (("float", usual), ("uint8", transforms.PILToTensor()))
    }
    best = 0.0
    for name, model in (("eager", eager), ("compiled", torch.compile(eager, dynamic=False))):
        images = torch.randn(batch, 3, 224, 224, device=device, dtype=dtype)
        model(images)
        alone = best_rate(
            lambda model=model, images=images: [model(images) for _ in range(batches)], batch * batches, repeats
        )
        for kind, loader in loaders.items():

            def from_files(model: Callable = model, loader: DataLoader = loader) -> None:
                labels = []
                for photos in loader:
                    x = photos.to(device, non_blocking=True).to(dtype)
                    labels.append(model(x if photos.is_floating_point() else (x / 255 - 0.45) / 0.27).argmax(1))
                torch.cat(labels).tolist()

            best = max(best, rate := best_rate(from_files, len(paths), repeats))
            print(f"| timm {name}, DataLoader of {kind} | {alone:.1f} | {rate:.1f} | | |", flush=True)
    return best


def graph_rate(detector: fobor.Detector, batches: int, repeats: int) -> float:
    """From framed pixels in host memory to scores in host memory."""
    detector.warm_up()
    engine = detector.engines[0]
    batch = noise(engine, engine.batch_size)
    return best_rate(
        lambda: list(threaded_map(engine.run, [batch] * batches, engine.lanes, batches)), len(batch) * batches, repeats
    )


def noise(engine: Engine, count: int) -> list[np.ndarray]:
    side = engine.graph.side
    return list(np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8))


def kernel_table(engine: Engine) -> str:
    """Where the GPU's time goes in one full batch."""
    batch = noise(engine, engine.batch_size)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        engine.run(batch)
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    rows = [f"| {kernel.key[:90]} | {kernel.count} | {kernel.self_device_time_total / 1e3:.2f} |" for kernel in kernels]
    total = f"| all | | {sum(kernel.self_device_time_total for kernel in kernels) / 1e3:.2f} |"
    return "\n".join([f"\n| {engine.name}'s kernels | calls | ms |\n|---|---|---|", *rows[:KERNELS_SHOWN], total])


def time_engine(
    bundles: list[Path], photos: Path, name: str, device: str, batches: int, repeats: int
) -> tuple[float, Engine]:
    """Prints a row for each decoder that the engine has. Returns its rate from files as it is loaded, and itself."""
    detector, augmented = (fobor.Detector.load(path, engine=name, device=device, throughput=True) for path in bundles)
    with detector, augmented:
        plain, tta = (graph_rate(each, batches, repeats) for each in (detector, augmented))
        engine, count = detector.engines[0], len(os.listdir(photos))
        latency = 1000 / best_rate(partial(engine.run, noise(engine, 1)), 1, 5 * repeats)
        serve = partial(fobor.serve_batch, detector, photos, photos.with_suffix(".csv"), overwrite=True)

        def row(decoder: str) -> float:
            rate = best_rate(serve, count, repeats)
            figures = f"{plain:.1f} | {rate:.1f} | {plain / tta:.2f} | {latency:.2f}"
            print(f"| fobor {name}, {engine.precision}, decoding on the {decoder} | {figures} |", flush=True)
            return rate

        rate = row("GPU" if detector.loader.decoder else "CPU")
        if detector.loader.decoder:
            detector.loader.decoder = None
            row("CPU")
    return rate, engine


@click.command(help=__doc__)
@click.option("--photos", type=int, help="Default: 24,576 on a GPU, 16 on a CPU.")
@click.option("--skip-tests", is_flag=True)
def main(photos: int | None, skip_tests: bool) -> None:
    device = "cuda" if gpus() else "cpu"
    batch, batches, repeats, classes, count = (256, 40, 2, 20, 24_576) if gpus() else (4, 2, 1, 2, 16)
    tests = [sys.executable, "-m", "pytest", "-q", "tests/runtime/engines"]
    failed = not skip_tests and subprocess.run(tests, cwd=Path(__file__).parents[1]).returncode
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        paths = write_photos(folder / "photos", photos or count)
        model = seeded_model(folder / "model", VIT_B16, classes, 16 if gpus() else 4)
        bundles = [fobor.export_bundle(model, folder / f"bundle-{tta}", tta=tta).folder for tta in (False, True)]
        card = gpus()[0].name if gpus() else "No GPU"
        print(f"\n{card}, {usable_cores()} cores, torch {torch.__version__}, {len(paths)} photos\n")
        print("| | graph alone, photos/s | files to rows, photos/s | TTA's cost | one photo's graph, ms |")
        print("|---|---|---|---|---|")
        usable = [name for name, row in ENGINES.items() if not why_unavailable(row, device)]
        timed = (time_engine(bundles, folder / "photos", name, device, batches, repeats) for name in usable)
        ours, best = max(timed, key=lambda pair: pair[0])
        peer = time_peer(paths, device, batch, batches, repeats)
    print(f"\nFiles to rows: {ours / peer:.2f} times the peer's best.")
    if gpus():
        print(kernel_table(best))
    sys.exit(failed)


if __name__ == "__main__":
    main()
