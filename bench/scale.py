"""How time and memory grow: with the number of files and of classes, the photos' size and the backbone's."""

import os
import tempfile
import threading
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image

import fobor
from bench.photos import class_photo
from bench.seeded import TINY_VIT, seeded_clip, seeded_model
from bench.timing import FOBOR, command
from fobor.calib.metrics import auroc
from fobor.inputs.photos.walk import Walk

EVA = {
    "EVA02-B": ("eva02_base_patch16_clip_224", 512, 224),
    "EVA-giant": ("eva_giant_patch14_336", 1024, 336),
}
# The patch features have ViT-B/16's shape, 196 by 512, which is what sets the memory. The towers are small for speed.
SHALLOW_CLIP = {
    "embed_dim": 512,
    "vision_cfg": {"image_size": 56, "patch_size": 4, "layers": 3, "width": 64, "head_width": 32},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 128, "heads": 2, "layers": 2},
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
        seconds, memory = command(*FOBOR, "serve-batch", bundle, folder, "-o", output)
        print(f"{count} files: {seconds:.1f} s, {memory:.0f} MB, the first row after {first[0]:.1f} s")


@main.command()
@click.pass_obj
def classes(scratch: Path) -> None:
    """train, export and serve-batch with 100 classes of 16 generated photos, then with 1,000."""
    backbone, data = seeded_clip(scratch / "clip", SHALLOW_CLIP)[0], scratch / "data"
    data.mkdir()
    for count in (100, 1000):
        for label in range(len(os.listdir(data)), count):
            (folder := data / f"kind {label}").mkdir()
            for number in range(16):
                class_photo(label, number, 74, 56).save(folder / f"{number}.jpg")
        model, bundle, served = scratch / f"{count}.model", scratch / f"{count}.bundle", sorted(data.iterdir())[:64]
        for arguments in (
            ["train", data, "-o", model, "--backbone", backbone],
            ["export", model, "-o", bundle],
            ["serve-batch", bundle, *served, "-o", "-"],
        ):
            seconds, memory = command(*FOBOR, "-q", *arguments)
            print(f"{count} classes, {arguments[0]}: {seconds:.0f} s, {memory:.0f} MB", flush=True)


@main.command()
@click.argument("bundle", type=click.Path(exists=True))
@click.argument("task", type=click.Path(exists=True, path_type=Path))
@click.option("--photos", default=50, show_default=True, help="Of known, and of unknown.")
@click.pass_obj
def draft(scratch: Path, bundle: str, task: Path, photos: int) -> None:
    """What decoding at reduced scale does to AUROC, on a task's test photos enlarged to 12 megapixels."""
    detector, scores = fobor.Detector.load(bundle, throughput=True), []
    for split in ("known", "near"):
        sources, paths = list(Walk([task / "test" / split])), []
        for source in sources[:: len(sources) // photos]:
            with Image.open(source) as image:
                zoom = (12e6 / image.width / image.height) ** 0.5
                paths.append(scratch / f"{split}-{len(paths)}.jpg")
                image.resize([round(zoom * side) for side in image.size], Image.Resampling.BILINEAR).save(paths[-1])
        # A PIL image is decoded whole.
        scores.append([np.array([r.score for r in detector.stream(form)]) for form in (paths, map(Image.open, paths))])
    reduced, whole = (100 * auroc(known, near) for known, near in zip(*scores, strict=True))
    print(f"AUROC {reduced:.2f} at reduced scale, {whole:.2f} decoded whole")


@main.command()
@click.argument("name", type=click.Choice(list(EVA)))
@click.pass_obj
def backbone(scratch: Path, name: str) -> None:
    """Export a full-size backbone with seeded weights, check it against PyTorch, and build a TensorRT engine."""
    architecture, out, size = EVA[name]
    model = seeded_model(scratch / "model", {"name": architecture, "out": out, "options": {}}, 2, 2, "eva", size)
    options = ["--score", "gl-mcm", "--precision", "fp32", "--trt", "--compute-capability", "8.9"]
    seconds, memory = command(*FOBOR, "export", model, "-o", scratch / "bundle", *options)
    print(f"{name}: {seconds:.0f} s, {memory / 1000:.1f} GB at the peak")


if __name__ == "__main__":
    main()
