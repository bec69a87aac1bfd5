"""A pretrained backbone, in the form that training takes whichever library it came from."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from huggingface_hub import constants as hub
from huggingface_hub import try_to_load_from_cache
from torch import Tensor

from fobor.errors import FoborError, check
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.network.backbones import MERGING_FAMILIES
from fobor.network.encoder import EncoderSpec
from fobor.system.progress import log
from fobor.toolkit.text import TextEncoder
from fobor.toolkit.vocabulary import Vocabulary

MAX_SIZE = 1024
LONGEST_TIMEOUT = 24 * 3600


@dataclass(frozen=True)
class Pretrained:
    """A CLIP model has `text`, `vocabulary` and `logit_scale`. A classifier has `labels`, if it came with them."""

    name: str
    spec: EncoderSpec
    weights: dict[str, Tensor]
    preprocessing: Preprocessing
    text: TextEncoder | None = None
    vocabulary: Vocabulary | None = None
    logit_scale: float = 1.0
    labels: tuple[str, ...] = ()

    def resized(self, size: int) -> Pretrained:
        """The same backbone for photos of another size, which is rounded to whole patches."""
        spec, options = self.spec, self.spec.options
        check(spec.family in MERGING_FAMILIES, f"--size works on plain ViTs, not on {self.name}. Leave it out.")
        check(options["patch"] <= size <= MAX_SIZE, f"the size is {size}. Use {options['patch']} to {MAX_SIZE} pixels.")
        grid = round(size / options["patch"])
        size, before = grid * options["patch"], self.preprocessing
        positions = MERGING_FAMILIES[spec.family].regrid(self.weights["positions"], grid)
        return replace(
            self,
            spec=replace(spec, options=options | {"grid": grid}, size=size),
            weights=self.weights | {"positions": positions},
            preprocessing=replace(before, size=size, resize=before.resize * size // before.size),
        )


def cached_file(repository: str, file: str) -> str | None:
    """Its path in the Hugging Face cache, if it is there. No request is made."""
    path = try_to_load_from_cache(repository, file)
    return path if isinstance(path, str) else None


def warn_of_guess(published: Mapping[str, Mapping[str, Any]], taken: Mapping[str, Any]) -> None:
    """For a weights file that states no preprocessing: warn if some `published` weights' differs from that `taken`."""
    if others := [tag for tag, cfg in published.items() if (cfg["mean"], cfg["std"]) != (taken["mean"], taken["std"])]:
        log.warning(
            f"The weights file does not say how to normalise photos, so a mean of {taken['mean']} is assumed. If it "
            f"comes from {' or '.join(others)}, put that model's config file from huggingface.co beside it."
        )


@contextmanager
def fetching(name: str, weights: str | None = None) -> Iterator[None]:
    """Turn the libraries' errors into one that names the fix, and hide their log lines."""
    # People set a huge timeout to mean none, and the hub's client fails to connect with one of over 24 days.
    hub.HF_HUB_ETAG_TIMEOUT = min(hub.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT)
    levels = {logger: logger.level for logger in map(logging.getLogger, ("open_clip", "timm", "huggingface_hub"))}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    except FoborError:
        raise
    except Exception as error:  # the hub, pickle, safetensors and torch each raise their own
        cause = " ".join(str(error).split())[:200]
        if weights and os.path.isfile(weights):
            raise FoborError(f"{weights} does not load as weights of {name} ({cause}). Check --backbone.") from None
        raise FoborError(
            f"the weights of {name} could not be fetched ({cause}). Offline, download the model's files from "
            "huggingface.co on another machine, and pass --backbone NAME --weights FILE. With no home folder to "
            "download into, set HF_HOME."
        ) from None
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
