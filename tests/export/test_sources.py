"""The way of an export's photos into a support set."""

from collections import Counter

import numpy as np

from fobor.calib.support import Entry
from fobor.export.sources import Sources
from fobor.head.forward import Head
from fobor.head.ops import NUMPY
from fobor.head.spec import HeadSpec
from fobor.head.tensors import ModelTensors
from fobor.runtime.feature_store import FeatureStore


def test_a_photo_that_is_alone_in_its_fold_is_still_measured_by_prompts_that_never_saw_it():
    rng, reads = np.random.default_rng(0), Counter()
    photos, text, fold_texts = (NUMPY.unit(rng.normal(size=shape)) for shape in ((4, 8), (2, 8), (4, 2, 8)))
    rows = [Entry(str(number), str(number), number % 2) for number in range(4)]

    class Store(FeatureStore):
        def batches(self, views):
            reads.update(views)
            yield {"pooled": photos[[int(key) for key, _ in views], None]}

    head = Head(HeadSpec("fused", 2, terms=("prompt",)), ModelTensors(text=text, generic=np.zeros(8)))
    sources = Sources(rows, None, {row.key: int(row.key) for row in rows})
    measured = sources.measured(head, Store(None, lambda _: ()), fold_texts, rows).measured["prompt"]
    for photo, own, values in zip(photos, fold_texts, measured, strict=True):
        assert np.allclose(values, own @ photo + (photos @ (text - own).T).mean(0), atol=1e-6)
    assert set(reads.values()) == {1}
