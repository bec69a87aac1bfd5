"""The defect tasks' bundles from `bench.verdicts`, beside anomalib's PatchCore on the same photos.

It needs `pip install anomalib`. Each task also gets marks of 1% of the area pasted onto its good test photos.
"""

import random
import time
from itertools import batched
from pathlib import Path

import click
import numpy as np
import torch
from anomalib.models import Patchcore
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

import fobor
from bench.verdicts import print_row
from fobor.calib.metrics import auroc
from fobor.inputs.photos.walk import Walk
from fobor.system.streams import threaded_map

TASKS = ("defect-bottle", "defect-solar_mono", "defect-magnetic_tile")
MARK_SIDE = 0.1


def patchcore(training: list[str], photos: list[str], backbone: str) -> tuple[np.ndarray, float]:
    """With anomalib's default layers, coreset and preprocessing. Gives the scores, and photos a second."""
    model, transform = PatchcoreModel(["layer2", "layer3"], backbone), Patchcore.configure_pre_processor().transform

    def load(paths: list[str]) -> torch.Tensor:
        return torch.stack([transform(pil_to_tensor(Image.open(path).convert("RGB")) / 255) for path in paths])

    with torch.no_grad():
        model.train()(load(training))
        model.subsample_embedding(0.1)
        model.eval()
        started = time.perf_counter()
        scores = torch.cat(
            [model(batch).pred_score for batch in threaded_map(load, batched(photos, 8, strict=False), 2, 2)]
        )
    return -scores.flatten().numpy(), len(photos) / (time.perf_counter() - started)


def peaks_on_marks(detector: fobor.Detector, photos: list[str]) -> float:
    """The percentage of photos whose oddest patch overlaps the mark, a flat dark, light or coloured rectangle."""
    draw, hits = random.Random(0), []
    for path in photos:
        picture, corner = Image.open(path).convert("RGB"), np.array([draw.uniform(0, 1 - MARK_SIDE) for _ in "xy"])
        box = np.r_[corner, corner + MARK_SIDE] * np.tile(picture.size, 2)
        colour = draw.choice([(0, 0, 0), (255, 255, 255), (160, 40, 30)])
        # A mark of the colour that is there already would be no mark.
        if np.abs(np.asarray(picture.crop(box.tolist()), int) - colour).mean() < 30:
            colour = (160, 40, 30)
        picture.paste(colour, box.round().astype(int).tolist())
        grid = np.array(detector.predict(picture)[0].map)
        cell = np.array(np.unravel_index(grid.argmax(), grid.shape))[::-1] / len(grid)
        hits.append(((cell < corner + MARK_SIDE) & (cell + 1 / len(grid) > corner)).all())
    return 100 * float(np.mean(hits))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("bundles", type=click.Path(exists=True, path_type=Path))
@click.option("--backbone", default="wide_resnet50_2", show_default=True, help="PatchCore's.")
def main(folder: Path, bundles: Path, backbone: str) -> None:
    print("| task | AUROC | PatchCore's | photos/s | PatchCore's | peak on the mark |\n" + "|---" * 6 + "|")
    rows = []
    for name in TASKS:
        training, good, bad = (list(Walk(folder / name / part)) for part in ("train", "test/known", "test/near"))
        with fobor.Detector.load(bundles / f"{name}.bundle", throughput=True, where=True) as detector:
            detector.warm_up()
            started = time.perf_counter()
            ours = np.array([result.score for result in detector.predict(good + bad)])
            rate, marks = len(ours) / (time.perf_counter() - started), peaks_on_marks(detector, good)
        theirs, their_rate = patchcore(training, good + bad, backbone)
        rows.append(
            [*(100 * auroc(*np.split(scores, [len(good)])) for scores in (ours, theirs)), rate, their_rate, marks]
        )
        print_row(name, rows[-1])
    print_row("mean", np.mean(rows, 0).tolist())


if __name__ == "__main__":
    main()
