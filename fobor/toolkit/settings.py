"""Every setting of prompt tuning. The defaults are the published ones; a method and a recipe change some."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from fobor.errors import FoborError, check, choose

Count = Annotated[int, Meta(ge=1, le=100_000)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Share = Annotated[float, Meta(ge=0, le=1)]


@dataclass(frozen=True)
class Settings:
    # The prompt. `initial_words`, if given, set the learned vectors and their number.
    context: Annotated[int, Meta(ge=1, le=64)] = 16
    initial_words: str = ""
    name_position: Literal["end", "middle", "front"] = "end"
    per_class: bool = False

    # The loss. Without ABS, the host method's own entropy term takes its place.
    abs: bool = True
    cfr: bool = True
    entropy_weight: Weight = 0.25
    alpha: Weight = 0.2
    beta: Weight = 3.0
    eta: Weight = 5.0
    blend: Share = 0.17
    kappa_share: Share = 0.2
    n_class: Count = 2
    n_patch: Count = 3
    force: Annotated[float, Meta(gt=0, le=1e6)] = 3.0

    # The optimiser. `steps`, if not 0, takes the place of `epochs`.
    optimiser: Literal["sgd", "adam"] = "sgd"
    rate: Annotated[float, Meta(gt=0, le=10)] = 0.002
    warm_up_rate: Weight = 1e-5
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.9
    weight_decay: Weight = 5e-4
    epochs: Count = 30
    steps: Annotated[int, Meta(ge=0, le=10**7)] = 0
    batch: Count = 32
    # With more classes than this, a step sees the batch's own, the most similar ones and a sample. 0 means all.
    step_classes: Annotated[int, Meta(ge=0, le=100_000)] = 0

    # The photos. Prompts are tuned on at most `shots` of a class, or with 0, on all.
    shots: Annotated[int, Meta(ge=0, le=100_000)] = 0
    # `views` random crops of each are encoded once, or with 0, fresh ones in every epoch.
    # `crop` is the smallest share of a photo that a crop keeps. With 1, photos are neither cropped nor flipped.
    views: Annotated[int, Meta(ge=0, le=64)] = 0
    crop: Annotated[float, Meta(gt=0, le=1)] = 0.08
    # For cross-fitting the threshold, one more set of prompts is tuned without each of this many folds of the photos.
    folds: Annotated[int, Meta(ge=0, le=8)] = 2
    # How many unrelated words to keep for the NegLabel score.
    negative_labels: Annotated[int, Meta(ge=0, le=10_000)] = 0

    def __post_init__(self) -> None:
        check(self.folds in (0, 2, 4, 8), f"folds is {self.folds}. Use 0, 2, 4 or 8.")

    @property
    def fobor(self) -> bool:
        return self.abs or self.cfr

    def kappa(self, classes: int) -> int:
        return max(1, round(self.kappa_share * classes))

    def step_count(self, photos: int) -> int:
        return self.steps or self.epochs * math.ceil(photos / self.batch)

    def changed(self, changes: Mapping[str, Any]) -> Settings:
        """With some settings replaced by values, or by their text. `epochs` clears `steps` and `shots`."""
        known = {field.name: field for field in fields(self)}
        for name in changes:
            choose(known, name, "setting")
        cleared = {"steps": 0, "shots": 0} if "epochs" in changes else {}
        try:
            return msgspec.convert({**asdict(self), **cleared, **changes}, Settings, strict=False)
        except msgspec.ValidationError as error:
            raise FoborError(f"a setting is impossible: {str(error).replace('$.', '')}.") from None
