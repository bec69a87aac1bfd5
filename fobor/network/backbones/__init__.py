"""The table of backbone families."""

from collections.abc import Callable

from fobor.network.backbones.base import Backbone
from fobor.network.backbones.classifier import Classifier
from fobor.network.backbones.eva import Eva
from fobor.network.backbones.features import PlainVit, TimmFeatures
from fobor.network.backbones.patch_transformer import PatchTransformer
from fobor.network.backbones.resnet import ResNet
from fobor.network.backbones.siglip import Siglip
from fobor.network.backbones.vit import VisionTransformer

FAMILIES: dict[str, Callable[..., Backbone]] = {
    "vit": VisionTransformer,
    "siglip": Siglip,
    "eva": Eva,
    "resnet": ResNet,
    "classifier": Classifier,
    "plain-vit": PlainVit,
    "timm": TimmFeatures,
}
# Those whose blocks are written out here, so that they can merge patches and take another input size.
MERGING_FAMILIES = {
    name: row for name, row in FAMILIES.items() if isinstance(row, type) and issubclass(row, PatchTransformer)
}
