"""timm's SigLIP ViT with a DataLoader, which is how most people would score a folder.

It is given every advantage that needs no other library: half precision, a worker for each core, pinned memory, and
pixels that stay uint8 until they are on the GPU. Decoding limits it, so compiling the model would gain nothing.

    python -m bench.gpu.peer PHOTOS ROWS.csv BATCH WIDTH DEPTH HEADS
"""

import os
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

TRANSFORM = transforms.Compose(
    [transforms.Resize(224, Image.BICUBIC), transforms.CenterCrop(224), transforms.PILToTensor()]
)


class Photos(Dataset):
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(map(str, folder.iterdir()))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[str, torch.Tensor]:
        return self.paths[index], TRANSFORM(Image.open(self.paths[index]).convert("RGB"))


@torch.no_grad()
def main(folder: Path, rows: Path, batch: int, width: int, depth: int, heads: int) -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)
    shape = {"num_classes": 20, "embed_dim": width, "depth": depth, "num_heads": heads}
    model = timm.create_model("vit_base_patch16_siglip_224", **shape).eval().to(device, dtype)
    workers = os.process_cpu_count()
    loader = DataLoader(Photos(folder), batch, num_workers=workers, pin_memory=on_gpu, multiprocessing_context="fork")
    with rows.open("w") as file:
        print("path,label", file=file)
        for paths, pixels in loader:
            labels = model(pixels.to(device, non_blocking=True).to(dtype) / 127.5 - 1).argmax(1).tolist()
            file.writelines(f"{path},{label}\n" for path, label in zip(paths, labels, strict=True))
            file.flush()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
