"""What can be asked of training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fobor.errors import check
from fobor.runtime.photos.preprocessing import WHOLE_FRAME, Preprocessing
from fobor.storage import PathLike


@dataclass(frozen=True)
class TrainOptions:
    """`settings` change the recipe's by name. `prompts` is a research program's checkpoint, used in place of tuning."""

    method: str = "locoop"
    fobor: bool = True
    recipe: str = "auto"
    backbone: str = "ViT-B-16"
    weights: PathLike | None = None
    epochs: int | None = None
    seed: int = 0
    shots: int | None = None
    class_names: PathLike | None = None
    val: PathLike | None = None
    frame: str | None = None
    region: tuple[float, float, float, float] = WHOLE_FRAME
    prompts: PathLike | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    device: str = "auto"

    def __post_init__(self) -> None:
        check(0 <= self.seed < 2**32, f"the seed is {self.seed}. Use 0 to {2**32 - 1}.")
        check(self.shots is None or self.shots >= 1, f"shots is {self.shots}. Use 1 or more.")
        check(
            not (self.prompts and self.method in ("classifier", "zero-shot")),
            f"--method {self.method} takes no --prompts.",
        )
        Preprocessing(frame=self.frame or "crop", region=self.region)

    def changes(self) -> dict[str, Any]:
        """All that these options change in the recipe's settings."""
        without_fobor = {} if self.fobor else {"abs": False, "cfr": False}
        return {**without_fobor, **({} if self.epochs is None else {"epochs": self.epochs}), **self.settings}
