"""From photos to rows of a support set, by the encoder that ships."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import batched
from operator import add

import numpy as np

from fobor.bundle.bundle import Bundle
from fobor.calib.support import TURNS, Entry, Support
from fobor.errors import check
from fobor.head.forward import Head, term_inputs
from fobor.head.ops import NUMPY
from fobor.head.spaces import SPACES, space_input
from fobor.head.terms import TERMS
from fobor.inputs.photos.light import light_of
from fobor.runtime.engines import Candidates
from fobor.runtime.engines.base import Engine, EngineOptions, Graph, Outputs, joined
from fobor.runtime.engines.pool import EnginePool
from fobor.runtime.feature_store import FeatureStore, View
from fobor.runtime.self_test import SelfTest
from fobor.teaching.augment import augment, with_views

# This many photos' pixels are held at a time.
PHOTOS_AT_ONCE = 128

# Gives a photo's pixels by its key.
type Pixels = Callable[[str], np.ndarray]


def view_of(entry: Entry) -> View:
    return entry.key, str(entry.view)


def store_of(
    encoder_id: str | None, encode: Callable[[Iterable[np.ndarray]], Iterable[Outputs]], pixels: Pixels
) -> FeatureStore:
    """A store for the features of photos and their augmented views."""
    return FeatureStore(encoder_id, lambda views: encode(augment(pixels(key), key, int(view)) for key, view in views))


def support_of(entries: Sequence[Entry], store: FeatureStore, head: Head) -> Support:
    return rows_of(entries, store.batches([*map(view_of, entries)]), head)


def rows_of(entries: Sequence[Entry], batches: Iterable[Outputs], head: Head) -> Support:
    """The terms that need no fitting are measured here, since the patches that they read are too large to keep."""
    spaces, measured = [], []
    for features in batches:
        present = [space for space, output in SPACES.items() if output in features]
        # Rounded as a bundle stores them, so that fitting again from the bundle gives the same head.
        spaces.append({space: space_input(NUMPY, features, space).astype(np.float16) for space in present})
        inputs = term_inputs(NUMPY, head, features)
        fixed = {name: TERMS[name].measure(inputs) for name in head.spec.terms if not TERMS[name].space}
        measured.append(fixed if head.learns else fixed | {"logits": inputs.logits})
    return Support.of(entries, {name: x.astype(np.float32) for name, x in joined(spaces).items()}, joined(measured))


def with_light(support: Support, pixels: Pixels) -> Support:
    lights = {key: light_of(pixels(key)) for key in dict.fromkeys(support.keys.tolist())}
    return replace(support, measured=support.measured | {"light": np.stack([lights[key] for key in support.keys])})


class BundleEncoder:
    """Encodes new photos as a bundle's own were. The keywords are those of `Detector.load` that choose an engine."""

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
        graph, options = Graph.encoder_of(bundle), EngineOptions(batch_size, True, threads, trust_engine)
        self.id = graph.id
        self.take_up(bundle, support)
        self.self_test_features: Outputs = {}
        self.engines = EnginePool(Candidates(graph, device, engine).open_next(options, self._verify))

    def take_up(self, bundle: Bundle, support: Support) -> None:
        """Go on with another revision of the bundle, and keep the engines."""
        check(Graph.encoder_of(bundle).id == self.id, f"{bundle.folder} has been exported anew. Run the command again.")
        self.bundle, self.support, self.head, self.self_test = bundle, support, bundle.head(), SelfTest(bundle)
        self.offered, self.turns = support.offering(self.head), tuple(view for view in TURNS if view in support.views)

    def _verify(self, engine: Engine) -> None:
        self.self_test_features = engine.run(list(self.self_test.pixels))
        self.self_test.compare(engine, self.head(self.self_test_features))

    def encode(self, photos: Iterable[tuple[Entry, np.ndarray]], sizes: Counter[int] | None = None) -> Support | None:
        """The rows of those photos and their views, or None if none. `sizes` counts each class's earlier photos."""
        sizes, parts = Counter(sizes), []
        for batch in batched(photos, PHOTOS_AT_ONCE, strict=False):
            pixels = {entry.key: values for entry, values in batch}.__getitem__
            entries = with_views([entry for entry, _ in batch], self.turns, sizes)
            parts.append(
                with_light(support_of(entries, store_of(None, self.engines.map, pixels), self.offered), pixels)
            )
            sizes.update(entry.label for entry, _ in batch)
        return reduce(add, parts) if parts else None
