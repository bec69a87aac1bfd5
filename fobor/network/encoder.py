"""The encoder: uint8 pixels in, features out."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fobor.errors import choose
from fobor.network.backbones import FAMILIES
from fobor.network.backbones.base import Features
from fobor.network.normalising import Normalise
from fobor.network.precision import to_half, to_int8
from fobor.network.scout import SCOUT_OUTPUTS, Scout
from fobor.network.transformer import unit
from fobor.network.views import Augmentation, Views


@dataclass(frozen=True)
class EncoderSpec:
    """All that is needed, besides its weights, to build an encoder again.

    `size` is the plain view's side. The backbone sees that, or `reduced` pixels a side if given. `quantised` names the
    int8 layers, made for `target`, and `folded` those whose input the layer before rescales. `scout` has the options of
    a `Scout`, whose weights are kept among the backbone's.
    """

    family: str
    options: dict[str, Any]
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    outputs: tuple[str, ...] = ("pooled",)
    margin: int = 0
    views: tuple[Augmentation, ...] = ()
    reduced: int | None = None
    half: bool = False
    quantised: tuple[str, ...] = ()
    folded: tuple[str, ...] = ()
    target: str = "cpu"
    scout: dict[str, Any] | None = None


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules built in here spend no time or memory on initial weights. Buffers that they work out stay real."""

    def emptied(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(emptied):
        yield


class Encoder(nn.Module):
    """uint8 [B, side, side, 3] -> the spec's outputs in float32, each [B, views, ...]."""

    def __init__(self, spec: EncoderSpec, weights: dict[str, Tensor]) -> None:
        """`weights` are the backbone's."""
        super().__init__()
        self.spec = spec
        # Some timm models, such as Swin V2, work their buffers out wherever their parameters are.
        with nullcontext() if spec.family in ("classifier", "timm") else empty_parameters():
            self.backbone = choose(FAMILIES, spec.family, "backbone family")(**spec.options)
            if spec.scout:
                self.backbone.scout = Scout(spec.size, **spec.scout)
        to_int8(self.backbone, spec.quantised, spec.folded, spec.target)
        self.backbone.load_state_dict(weights, assign=True)
        if spec.half:
            to_half(self.backbone)
        self.views = Views(spec.views, spec.size, spec.margin) if spec.views else None
        self.normalise = Normalise(spec.size, spec.reduced or spec.size, spec.mean, spec.std)
        self.requires_grad_(False).eval()

    def forward(self, pixels: Tensor) -> Features:
        images = pixels.float().permute(0, 3, 1, 2)  # TensorRT takes uint8 only into a cast
        if self.views:
            images = self.views(images)
        features = self.backbone.scout.features(images) if SCOUT_OUTPUTS[0] in self.spec.outputs else {}
        images = self.normalise(images)
        features |= self.backbone(images.half() if self.spec.half else images, self.spec.outputs)
        features = {name: features[name].float() for name in self.spec.outputs}
        features |= {name: unit(features[name]) for name in ("patches", "tokens") if name in features}
        return {name: value.unflatten(0, (-1, 1 + len(self.spec.views))) for name, value in features.items()}
