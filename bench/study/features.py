"""Float32 CLIP features of the tasks' photos, encoded once and kept, so that an idea takes seconds to try."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from fobor import cache
from fobor.export.known import mild_view
from fobor.network.encoder import Encoder
from fobor.progress import progress
from fobor.runtime.photos.jobs import random_crop
from fobor.runtime.photos.walk import Walk
from fobor.runtime.streams import batched
from fobor.storage import digest, file_digest
from fobor.toolkit.pretrained import Pretrained, choose_clip
from fobor.toolkit.settings import Settings

OUTPUTS = ("pooled", "patches", "layers", "relevance")

# A photo, with "plain", "mild N" as export makes them, or "crop N" as the paper's recipe does.
View = tuple[str, str]


@dataclass(frozen=True)
class Task:
    folder: Path

    def photos(self, split: str) -> list[str]:
        return list(Walk([self.folder / split], must_exist=False)) if (self.folder / split).exists() else []

    @cached_property
    def classes(self) -> list[str]:
        return sorted({class_of(photo) for photo in self.photos("train")})


def class_of(photo: str) -> str:
    return Path(photo).parent.name


class Features:
    def __init__(self) -> None:
        self.clip: Pretrained = choose_clip("ViT-B-16", "openai")()
        self.encoder = Encoder(replace(self.clip.spec, outputs=OUTPUTS), self.clip.weights)
        self._held: dict[View, dict[str, Tensor]] = {}

    def __call__(self, views: Sequence[View]) -> dict[str, Tensor]:
        """Each output as [N, 1, ...], with the patches in half precision."""
        unread = {view: self.path(view) for view in views if view not in self._held}
        missing = [view for view, path in unread.items() if not path.exists()]
        for batch in batched(progress(missing, "Encoding", "views"), 4):
            with torch.no_grad():
                outputs = self.encoder(torch.from_numpy(np.stack([self._pixels(view) for view in batch])))
            outputs["patches"] = outputs["patches"].half()
            for row, view in enumerate(batch):
                save_file({name: values[row].clone() for name, values in outputs.items()}, unread[view])
        self._held |= {
            view: {name: value.clone() for name, value in load_file(path).items()} for view, path in unread.items()
        }
        return {name: torch.stack([self._held[view][name] for view in views]) for name in OUTPUTS}

    @staticmethod
    def path(view: View) -> Path:
        return cache.section("study") / f"{digest(file_digest(Path(view[0])), view[1])[:32]}.safetensors"

    def _pixels(self, view: View) -> np.ndarray:
        photo, (kind, _, number) = view[0], view[1].partition(" ")
        if kind == "crop":
            return random_crop(self.clip.preprocessing, Settings().crop, number, photo)
        return mild_view(self.clip.preprocessing.load(photo), file_digest(Path(photo)), int(number or 0))
