"""A stored bundle of format 2 can still be taught and calibrated, and is not lost to an export."""

import shutil

import pytest
from PIL import Image

import fobor
from fobor import Detector, FoborError
from fobor.bundle.bundle import Bundle
from tests.helpers import ROOT

FORMAT_2 = ROOT / "tests" / "fixtures" / "format-2"
PHOTOS = [FORMAT_2 / "photos" / f"{name}.png" for name in ("first", "second", "other")]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FORMAT_2 / "bundle", tmp_path / "bundle")


def answers(bundle):
    with Detector.load(bundle, device="cpu") as detector:
        return [result.label if result.verdict == "known" else None for result in detector.predict(PHOTOS)]


def test_it_is_taught_and_undone(stored):
    before = Bundle.open(stored)
    with Image.open(PHOTOS[2]) as other:
        result = fobor.teach(stored, {"other": [other.rotate(angle) for angle in range(0, 30, 5)]})
    assert "layers_distance" in result.bundle.manifest.terms
    assert answers(stored) == ["class 0", "class 1", "other"]
    assert fobor.undo(stored).graph_id == before.graph_id
    assert answers(stored) == ["class 0", "class 1", None]


def test_calibrating_it_keeps_its_head(stored):
    before = Bundle.open(stored)
    assert fobor.calibrate(stored, accept=0.6).threshold > before.manifest.calibration.threshold
    assert Bundle.open(stored).graph_id == before.graph_id


@pytest.mark.parametrize("damaged", [None, "support.safetensors", "head.safetensors", "bundle.json"])
def test_an_export_does_not_discard_what_it_was_taught(stored, damaged):
    pytest.importorskip("torch")
    if damaged:
        (stored / damaged).write_bytes(b"damaged")
    before = {path.name: path.read_bytes() for path in stored.iterdir()}
    with pytest.raises(FoborError, match=r"--fresh|bundle.json can.t be read"):
        fobor.export_bundle(FORMAT_2 / "model", stored, precision="fp32", target="cpu")
    assert {path.name: path.read_bytes() for path in stored.iterdir()} == before
