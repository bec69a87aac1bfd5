"""The table of backbone families."""

from collections.abc import Callable

from fobor.network.backbones.base import Backbone
from fobor.network.backbones.classifier import Classifier
from fobor.network.backbones.eva import Eva
from fobor.network.backbones.resnet import ResNet
from fobor.network.backbones.vit import VisionTransformer

FAMILIES: dict[str, Callable[..., Backbone]] = {
    "vit": VisionTransformer,
    "eva": Eva,
    "resnet": ResNet,
    "classifier": Classifier,
}
