"""Building a timm architecture from a name that may come from a stranger's bundle."""

from typing import Any

from fobor.errors import check, require


def build_timm(name: str, options: dict[str, Any]) -> Any:
    """Only registered architectures and harmless options are allowed, so nothing is fetched and no file is read."""
    require("train", "timm")
    import timm

    check(timm.is_model(name) and "." not in name, f'this timm has no architecture "{name}". Upgrade timm.')
    check(not any(option.startswith(("pretrained", "cache", "checkpoint")) for option in options), "bad timm options.")
    model = timm.models.model_entrypoint(name)(pretrained=False, **options)
    for module in model.modules():
        if hasattr(module, "qkv_bias_separate"):
            module.qkv_bias_separate = True  # or timm reads the layer's weight without calling the layer
    return model
