"""timm's ViT with a DataLoader, which is how most people would score a folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from bench.gpu.workload import Workload, best_rate
from fobor.system.machine import usable_cores

TO_TENSOR = {
    "float": transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.45, 0.27)]),
    "uint8": transforms.PILToTensor(),
}


class Photos(Dataset):
    def __init__(self, folder: Path, to_tensor: Callable) -> None:
        self.paths = sorted(folder.iterdir())
        self.transform = transforms.Compose(
            [transforms.Resize(224, Image.BICUBIC), transforms.CenterCrop(224), to_tensor]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


@torch.no_grad()
def time_peer(vit: dict[str, Any], folders: dict[str, Path], work: Workload) -> dict[str, dict[str, float]]:
    """For each way of running it, photos a second: of the model alone as "graph", and from the files of each size."""
    on_gpu = work.device == "cuda"
    dtype = torch.float16 if on_gpu else torch.float32
    shape = {"num_classes": work.classes, "embed_dim": vit["width"], "depth": vit["depth"], "num_heads": vit["heads"]}
    eager = timm.create_model("vit_base_patch16_siglip_224", **shape).eval().to(work.device, dtype)

    def label(model: Callable, batches: Any) -> None:
        labels = []
        for photos in batches:
            x = photos.to(work.device, non_blocking=True).to(dtype)
            labels.append(model(x if photos.is_floating_point() else (x / 255 - 0.45) / 0.27).argmax(1))
        torch.cat(labels).tolist()

    rates = {}
    for name, model in (("eager", eager), ("compiled", torch.compile(eager, dynamic=False))):
        images = torch.randn(work.batch, 3, 224, 224, device=work.device, dtype=dtype)
        label(model, [images])
        alone = best_rate(partial(label, model, [images] * work.batches), work.batch * work.batches, work.repeats)
        for kind, to_tensor in TO_TENSOR.items():
            rates[f"timm {name}, DataLoader of {kind}"] = row = {"graph": alone}
            for size, folder in folders.items():
                photos = Photos(folder, to_tensor)
                # A worker makes a whole batch, so with few photos a large batch would leave most workers idle.
                batch = min(work.batch, max(1, len(photos) // (4 * usable_cores()))) if on_gpu else work.batch
                label(model, [images[:batch].clone()])
                loader = DataLoader(
                    photos, batch, num_workers=usable_cores(), pin_memory=on_gpu, persistent_workers=True
                )
                row[size] = best_rate(partial(label, model, loader), len(photos), work.repeats)
    return rates
