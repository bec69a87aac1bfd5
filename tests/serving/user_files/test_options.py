"""serve_batch's options reach the detector, or are refused."""

import os

import pytest

from fobor import Detector, FoborError, serve_batch
from tests.helpers import read_csv
from tests.serving.user_files.helpers import ROWS
from tests.stored import BUNDLE


def test_a_cluster_gets_the_detectors_top_and_review(serve, monkeypatch):
    from fobor.serving import cluster

    monkeypatch.setattr(cluster, "connect", lambda path, _, loading: Detector.load(path, device="cpu", **loading))
    serve_batch(Detector.load(BUNDLE, device="cpu", top=2, review=0.1), "in", ROWS, ray="local")
    assert [read_csv(ROWS)[2][name] for name in ("verdict", "label_2")] == ["review", "class 1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sort_mode": "link"}, "Add --sort-into"),
        ({"sort_into": ""}, "is empty"),
        ({"output": "-", "overwrite": True}, "--overwrite needs a result file"),
        ({"threads": 2, "device": "cuda"}, "--threads is for"),
        ({"threads": 2, "engine": "tensorrt"}, "--threads is for"),
        ({"trust_engine": True, "device": "cpu"}, "--trust-engine is for"),
        ({"trust_engine": True, "engine": "pytorch"}, "--trust-engine is for"),
        ({"trust_engine": True}, "holds no TensorRT engine"),
        ({"ray": "local", "device": "cuda:1"}, "with no number"),
    ],
)
def test_an_option_with_no_effect_is_refused(serve, options, message):
    with pytest.raises(FoborError, match=message):
        serve_batch(BUNDLE, "in", **{"output": ROWS, **options})
    assert os.listdir() == ["in"]
