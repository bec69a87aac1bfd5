"""The one way from photos to an encoder's features, which training, export, teaching and the study all take."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from uuid import uuid4

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fobor.errors import FoborError
from fobor.runtime.engines.base import Outputs
from fobor.system import cache
from fobor.system.files import digest
from fobor.system.progress import progress

SECTION = "features"
# The features of this many views are in memory at a time.
VIEWS_AT_ONCE = 32
# These outputs are hundreds of times larger than the others, and of unit length, so they are kept in 16 bits.
PER_PATCH = ("patches", "tokens")

# A photo's key, and the name of a view of it, such as a crop.
type View = tuple[str, str]


class NotFiniteError(FoborError):
    """The encoder overflowed."""


@dataclass(frozen=True)
class FeatureStore:
    """Encodes views of photos, and keeps each view's features in a file in the user's cache.

    `encode` gives the encoder's outputs for some views, in batches of any size. `id` must name everything that the
    features depend on besides the view. If it is None, nothing is cached.

    The cache may be pruned, damaged or deleted at any time. A view that can't be read is encoded again.
    """

    id: str | None
    encode: Callable[[Sequence[View]], Iterable[Outputs]]
    section: str = SECTION

    def __call__(self, views: Sequence[View]) -> Outputs:
        """The features of a few views, with a row for each, in float32."""
        found = {view: outputs for view in views if self.id and (outputs := self._read(view))}
        missing = [view for view in dict.fromkeys(views) if view not in found]
        found |= zip(missing, self._encoded(missing), strict=True)
        return _stacked([found[view] for view in views])

    def batches(self, views: Sequence[View]) -> Iterator[Outputs]:
        """The features of any number of views, in their order, a few rows at a time."""
        if not self.id:
            return map(_stacked, batched(self._encoded(views), VIEWS_AT_ONCE, strict=False))
        self.fill(views)
        return map(self, batched(views, VIEWS_AT_ONCE, strict=False))

    def fill(self, views: Sequence[View]) -> int:
        """Encode the views that the cache lacks, showing the progress. Returns how many those were."""
        missing = [view for view in dict.fromkeys(views) if not self._touch(view)]
        for _ in progress(self._encoded(missing), "Encoding", "views", len(missing)):
            pass
        with suppress(FoborError):
            cache.prune(self.section)
        return len(missing)

    def _encoded(self, views: Sequence[View]) -> Iterator[Outputs]:
        waiting = iter(views)
        for batch in self.encode(views) if views else ():
            check_finite(batch)
            for row in range(len(batch["pooled"])):
                outputs = {name: x[row].astype("f2" if name in PER_PATCH else x.dtype) for name, x in batch.items()}
                if self.id:
                    self._write(next(waiting), outputs)
                yield outputs

    def _touch(self, view: View) -> bool:
        """Whether the view is cached. If so it is marked as in use, which spares it from pruning."""
        with suppress(OSError, FoborError):
            os.utime(self._path(view))
            return True
        return False

    def _read(self, view: View) -> Outputs | None:
        with suppress(OSError, SafetensorError, FoborError):
            return load(self._path(view).read_bytes())
        return None

    def _write(self, view: View, outputs: Outputs) -> None:
        with suppress(OSError, FoborError):  # With no room in the cache, the view is encoded again when it is needed.
            partial = self._path(view).with_suffix(f".{uuid4().hex}")
            try:
                partial.write_bytes(save(outputs))
                partial.replace(self._path(view))
            finally:
                partial.unlink(missing_ok=True)

    def _path(self, view: View) -> Path:
        return cache.section(self.section) / f"{digest(self.id, *view)[:40]}.safetensors"


def _stacked(rows: Sequence[Outputs]) -> Outputs:
    return {name: np.stack([row[name] for row in rows], dtype=np.float32) for name in rows[0]}


def check_finite(features: Outputs) -> None:
    for name, values in features.items():
        if not np.isfinite(values).all():
            raise NotFiniteError(f"the encoder's {name} features are not finite")
