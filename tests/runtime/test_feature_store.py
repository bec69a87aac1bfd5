import shutil

import numpy as np
import pytest

from fobor.runtime.feature_store import FeatureStore, NotFiniteError
from fobor.system import cache

VIEWS = [(str(number), "0") for number in range(5)]


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    monkeypatch.setenv("FOBOR_CACHE", str(tmp_path / "cache"))
    return []


@pytest.fixture
def store(encoded):
    def encode(views):
        encoded.extend(views)
        yield {"pooled": np.array([[[float(key)]] for key, _ in views], np.float32)}

    return FeatureStore("encoder", encode)


@pytest.mark.parametrize(
    ("harm", "again"),
    [
        (lambda folder: None, 0),
        (lambda folder: next(folder.iterdir()).write_bytes(b""), 1),
        (lambda folder: (path := next(folder.iterdir())).write_bytes(path.read_bytes()[:-2]), 1),
        (lambda folder: shutil.rmtree(folder.parent), 5),
    ],
    ids=["none", "emptied", "cut", "deleted"],
)
def test_what_the_cache_loses_is_encoded_again(store, encoded, harm, again):
    assert store.fill(VIEWS) == 5
    harm(cache.section("features"))
    assert store(VIEWS[::-1])["pooled"].ravel().tolist() == [4, 3, 2, 1, 0]
    assert len(encoded) == 5 + again


def test_it_works_with_no_cache_at_all(store, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    store.fill(VIEWS)
    assert store(VIEWS)["pooled"].ravel().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("name", "files"), [("encoder", 70), (None, 0)])
def test_many_views_come_in_order_and_in_bounded_batches_whether_cached_or_not(store, encoded, name, files):
    views = [(str(number), "0") for number in range(70)]
    batches = [batch["pooled"].ravel().tolist() for batch in FeatureStore(name, store.encode).batches(views)]
    assert batches == [list(range(32)), list(range(32, 64)), list(range(64, 70))]
    assert encoded == views
    assert len(list(cache.section("features").iterdir())) == files


def test_features_that_overflowed_are_refused_and_not_cached(store):
    with pytest.raises(NotFiniteError):
        store([("inf", "0")])
    assert not list(cache.section("features").iterdir())
