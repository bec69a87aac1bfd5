"""The one cache of features. Training, export and the study keep an encoder's outputs here, a file for each view."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fobor.bundle.storage import digest
from fobor.errors import FoborError
from fobor.runtime.engines.base import Outputs
from fobor.system import cache
from fobor.system.progress import progress

SECTION = "features"

# A photo's key, and the name of a view of it.
View = tuple[str, str]


class NotFiniteError(FoborError):
    """The encoder overflowed."""


@dataclass(frozen=True)
class FeatureStore:
    """`id` names all that the features depend on but the photo. `encode` gives the outputs of some views, in batches.

    The cache may be pruned, damaged or deleted at any time. What can't be read is encoded again.
    """

    id: str
    encode: Callable[[Sequence[View]], Iterable[Outputs]]
    section: str = SECTION

    def fill(self, views: Sequence[View]) -> int:
        """Encode the views that the cache lacks, showing the progress. Returns how many those were."""
        missing = self._missing(views)
        for _ in progress(self._encoded(missing), "Encoding", "views", len(missing)):
            pass
        with suppress(FoborError):
            cache.prune(self.section)
        return len(missing)

    def __call__(self, views: Sequence[View]) -> Outputs:
        """Each output of those views, stacked, in float32."""
        found = {view: outputs for view in views if (outputs := self._read(view))}
        missing = [view for view in dict.fromkeys(views) if view not in found]
        found |= zip(missing, self._encoded(missing), strict=True)
        return {name: np.stack([found[view][name] for view in views], dtype=np.float32) for name in found[views[0]]}

    def _missing(self, views: Sequence[View]) -> list[View]:
        missing = []
        for view in dict.fromkeys(views):
            try:
                os.utime(self._path(view))  # so that it counts as in use
            except OSError, FoborError:
                missing.append(view)
        return missing

    def _encoded(self, views: Sequence[View]) -> Iterator[Outputs]:
        waiting = iter(views)
        for batch in self.encode(views) if views else ():
            check_finite(batch)
            for row in range(len(batch["pooled"])):
                # Patch features are hundreds of times larger than the rest, and of unit length.
                outputs = {
                    name: x[row].astype(np.float16 if name in ("patches", "tokens") else x.dtype)
                    for name, x in batch.items()
                }
                self._write(next(waiting), outputs)
                yield outputs

    def _read(self, view: View) -> Outputs | None:
        try:
            return load(self._path(view).read_bytes())
        except OSError, SafetensorError, FoborError:
            return None

    def _write(self, view: View, outputs: Outputs) -> None:
        with suppress(OSError, FoborError):  # with no room in the cache, the view is encoded again when it is needed
            partial = self._path(view).with_suffix(f".{uuid4().hex}")
            try:
                partial.write_bytes(save(outputs))
                partial.replace(self._path(view))
            finally:
                partial.unlink(missing_ok=True)

    def _path(self, view: View) -> Path:
        return cache.section(self.section) / f"{digest(self.id, *view)[:40]}.safetensors"


def check_finite(features: Outputs) -> None:
    for name, values in features.items():
        if not np.isfinite(values).all():
            raise NotFiniteError(f"the encoder's {name} features are not finite")
