"""A bundle's own encoder, turning new photos into rows of its support set."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import add

import numpy as np

from fobor.bundle.bundle import Bundle
from fobor.calib.support import Row, Support
from fobor.runtime.engines import Candidates
from fobor.runtime.engines.base import Engine, EngineOptions, Graph, Outputs
from fobor.runtime.engines.pool import EnginePool
from fobor.runtime.feature_store import check_finite
from fobor.runtime.self_test import SelfTest
from fobor.system.streams import batched
from fobor.teaching.augment import augment, with_views
from fobor.teaching.encode import support_of

# This many photos' pixels are held at a time.
PHOTOS_AT_ONCE = 128


class BundleEncoder:
    """The keywords are those of `Detector.load` that choose an engine. It is tried on the bundle's probe first."""

    def __init__(
        self,
        bundle: Bundle,
        support: Support,
        device: str = "auto",
        engine: str = "auto",
        batch_size: int | None = None,
        threads: int | None = None,
        trust_engine: bool = False,
    ) -> None:
        self.head, self.terms, self.probe = bundle.head(), tuple(support.measured), SelfTest(bundle)
        self.probe_features: Outputs = {}
        options = EngineOptions(batch_size, True, threads, trust_engine)
        self.engines = EnginePool(Candidates(Graph.encoder_of(bundle), device, engine).open_next(options, self._verify))

    def _verify(self, engine: Engine) -> None:
        self.probe_features = engine.run(list(self.probe.pixels))
        self.probe.compare(engine, self.head(self.probe_features))

    def encode(self, photos: Iterable[tuple[Row, np.ndarray]], sizes: Counter[int] | None = None) -> Support | None:
        """The rows of those photos and their views, or None if none. `sizes` counts each class's earlier photos."""
        sizes, parts = Counter(sizes), []
        for batch in batched(photos, PHOTOS_AT_ONCE):
            pixels = {row.key: values for row, values in batch}
            rows = with_views([row for row, _ in batch], sizes)
            views = (augment(pixels[row.key], row.key, row.view) for row in rows)
            parts.append(support_of(rows, self._features(views), self.head, self.terms).with_light(pixels.__getitem__))
            sizes.update(row.label for row, _ in batch)
        return reduce(add, parts) if parts else None

    def _features(self, views: Iterable[np.ndarray]) -> Iterator[Outputs]:
        for features in self.engines.map(views):
            check_finite(features)
            yield features
