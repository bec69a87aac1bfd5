"""The encode stage: from an encoder's features of some photos to their rows of the support set."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fobor.calib.support import Row, Support
from fobor.head.forward import Head, term_inputs
from fobor.head.ops import NUMPY
from fobor.head.spaces import SPACES, space_input
from fobor.head.spec import Arrays
from fobor.head.terms import TERMS
from fobor.runtime.engines.base import joined
from fobor.runtime.feature_store import FeatureStore, View
from fobor.system.streams import batched

ROWS_AT_ONCE = 32


def view_of(row: Row) -> View:
    return row.key, str(row.view)


def stored_features(store: FeatureStore, rows: Sequence[Row]) -> Iterator[Arrays]:
    return (store(part) for part in batched(map(view_of, rows), ROWS_AT_ONCE))


def support_of(rows: Sequence[Row], batches: Iterable[Arrays], head: Head, terms: Iterable[str]) -> Support:
    """`batches` are the rows' features. Those `terms` that need no fitting are measured with `head`'s tensors."""
    fixed = [name for name in terms if name in TERMS and not TERMS[name].space]
    spaces, measured = [], []
    for features in batches:
        present = [space for space, output in SPACES.items() if output in features]
        # Rounded as a bundle stores them, so that fitting again from the bundle gives the same head.
        spaces.append({space: space_input(NUMPY, features, space).astype(np.float16) for space in present})
        inputs = term_inputs(NUMPY, head, features)
        logits = {} if head.learns else {"logits": inputs.logits}
        measured.append({name: TERMS[name].measure(inputs) for name in fixed} | logits)
    return Support.of(rows, {name: x.astype(np.float32) for name, x in joined(spaces).items()}, joined(measured))
