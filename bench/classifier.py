"""The challenge paper's ablation on a timm classifier, and with pytorch-ood installed, a check against that library.

FOLDER holds train/, test/known/ and test/near/.
"""

import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np
import timm
import torch

import fobor
from fobor.inputs.photos.walk import Walk
from fobor.toolkit.model import Model

ABLATION = {
    "the classifier alone": {},
    "+ temperature 1.1": {"temperature": 1.1},
    "+ ReAct at 90": {"temperature": 1.1, "react": 90},
    "+ TTA": {"temperature": 1.1, "react": 90, "tta": True},
}
REACT_LEVEL = 1.0


def library_scores(name: str, photos: list[np.ndarray]) -> list[tuple[dict[str, object], np.ndarray]]:
    """Export options, and pytorch-ood's scores of the framed photos, turned so that higher is more known."""
    from pytorch_ood.detector import ASH, EnergyBased, MaxSoftmax, ReAct

    model = timm.create_model(name, pretrained=True).eval().requires_grad_(False)
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    images = ((torch.from_numpy(np.stack(photos)) / 255 - mean) / deviation).permute(0, 3, 1, 2)
    pooled = model.global_pool(model.forward_features(images))
    maps, head = pooled[..., None, None], torch.nn.Sequential(torch.nn.Flatten(), model.fc)
    same = torch.nn.Identity()
    pairs = [
        ({"score": "msp", "temperature": 1.1}, MaxSoftmax(head, t=1.1)),
        ({"score": "energy"}, EnergyBased(head)),
        ({"score": "energy", "react_level": REACT_LEVEL}, ReAct(same, head, threshold=REACT_LEVEL)),
        ({"score": "energy", "ash": 90}, ASH(same, head, variant="ash-s", percentile=0.9)),
    ]
    return [(options, -detector(maps.clone()).numpy()) for options, detector in pairs]


def compare(model: Model, bundle: Path, paths: list[str]) -> None:
    """Both get the same pixels, since resizing differs from torchvision's by rounding."""
    photos = [replace(model.manifest.preprocessing, margin=0).load(path) for path in paths]
    for options, expected in library_scores(model.manifest.backbone.removeprefix("timm/"), photos):
        fobor.export_bundle(model.folder, bundle, precision="fp32", **options)
        got = np.array([result.score for result in fobor.Detector.load(bundle).predict(paths)])
        error = np.abs(got - expected).max() / expected.std()
        print(f"{options}: off pytorch-ood by at most {error:.3%} of its spread, on {len(paths)} photos")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--backbone", default="resnet50.a1_in1k", show_default=True)
def main(folder: Path, backbone: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model, bundle = Path(scratch) / "model", Path(scratch) / "bundle"
        trained = fobor.train(folder / "train", model, method="classifier", backbone=f"timm/{backbone}", shots=4)
        if find_spec("pytorch_ood"):
            compare(trained, bundle, list(Walk([folder / "test"]))[::20])
        sets = [path for path in sorted((folder / "test").iterdir()) if path.name != "known"]
        print(f"\n| FPR95 / AUROC | {' | '.join(path.name for path in sets)} |\n{'|---' * (1 + len(sets))}|")
        for name, options in ABLATION.items():
            fobor.export_bundle(model, bundle, score="msp", **options)
            rows = fobor.evaluate(bundle, folder / "test" / "known", sets).sets.values()
            print(f"| {name} | {' | '.join(f'{row.fpr95:.1f} / {row.auroc:.1f}' for row in rows)} |", flush=True)


if __name__ == "__main__":
    main()
