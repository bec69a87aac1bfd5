"""The text features of class names, for classes that are added to a bundle after its training."""

from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np

from fobor.inputs.datasets.naming import words_of


def name_features(backbone: str, names: Sequence[str]) -> np.ndarray | None:
    """The unit features of "a photo of a {name}.", as training stores them in `frozen`. float32 [names, D].

    `backbone` is the manifest's, such as "ViT-B-16-SigLIP2/webli". Nothing is downloaded. The result is None if the
    train extra is not installed, if the backbone has no text encoder, or if its weights are not in the Hugging Face
    cache, as those from a file or a folder never are.
    """
    name, _, tag = backbone.partition("/")
    if not tag or name == "timm" or not all(map(find_spec, ("torch", "open_clip", "tokenizers"))):
        return None
    import torch

    from fobor.toolkit.pretrained_clip import is_cached, load_clip
    from fobor.toolkit.prompts import Prompts
    from fobor.toolkit.settings import Settings

    if not is_cached(name, tag):
        return None
    prompts = Prompts(load_clip(name, tag), [*map(words_of, names)], Settings(context=1), torch.device("cpu"))
    return prompts.frozen().numpy()
