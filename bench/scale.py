"""How time and memory grow: with the number of files, with the number of classes, and with the backbone's size."""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import click

import fobor
from bench.seeded import TINY_VIT, class_photo, seeded_model
from bench.speed import FOBOR, command

EVA = {
    "EVA02-B": ("eva02_base_patch16_clip_224", 512, 224),
    "EVA-giant": ("eva_giant_patch14_336", 1024, 336),
}


@click.group(help=__doc__)
@click.pass_context
def main(context: click.Context) -> None:
    context.obj = Path(context.with_resource(tempfile.TemporaryDirectory()))
    os.environ["FOBOR_CACHE"] = str(context.obj / "cache")


@main.command()
@click.pass_obj
def files(scratch: Path) -> None:
    """serve-batch with a tiny model on one flat folder of 20,000 files, then of 200,000."""
    bundle = fobor.export_bundle(
        seeded_model(scratch / "model", TINY_VIT, 3, 8), scratch / "bundle", target="cpu"
    ).folder
    (folder := scratch / "photos").mkdir()
    for count in (20_000, 200_000):
        for number in range(len(os.listdir(folder)), count):
            path = folder / f"IMG_{number:07}.jpg"
            if number < 50:
                class_photo(number, 0, 48, 36).save(path)
            else:
                os.link(folder / f"IMG_{number % 50:07}.jpg", path)
        output, first = scratch / f"{count}.jsonl", []

        def await_first_row(output: Path = output, first: list[float] = first) -> None:
            started = time.perf_counter()
            while not (output.exists() and output.stat().st_size):
                time.sleep(0.02)
            first.append(time.perf_counter() - started)

        threading.Thread(target=await_first_row, daemon=True).start()
        seconds, memory = command(sys.executable, "-m", "fobor", "serve-batch", bundle, folder, "-o", output)
        print(f"{count} files: {seconds:.1f} s, {memory:.0f} MB, the first row after {first[0]:.1f} s")


@main.command()
@click.argument("name", type=click.Choice(list(EVA)))
@click.pass_obj
def backbone(scratch: Path, name: str) -> None:
    """Export a full-size backbone with seeded weights, check it against PyTorch, and build a TensorRT engine."""
    architecture, out, size = EVA[name]
    model = seeded_model(scratch / "model", {"name": architecture, "out": out, "options": {}}, 2, 2, "eva", size)
    options = ["--score", "gl-mcm", "--precision", "fp32", "--trt", "--compute-capability", "8.9"]
    seconds, memory = command(*FOBOR[:-1], "export", model, "-o", scratch / "bundle", *options)
    print(f"{name}: {seconds:.0f} s, {memory / 1000:.1f} GB at the peak")


if __name__ == "__main__":
    main()
