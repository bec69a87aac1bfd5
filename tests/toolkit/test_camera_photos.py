"""What training makes of a camera's files: the range of deep frames, and copies."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fobor
from fobor.bundle.bundle import BUNDLES, Bundle
from fobor.inputs.datasets.dataset import read_classes
from fobor.inputs.photos.pool import DecodePool
from fobor.toolkit.shots import with_levels
from tests.helpers import write_classes
from tests.stored import BUNDLE, frames


@pytest.mark.parametrize("deepen", [lambda grey: grey * 4095 // 255, lambda grey: 29_300 + grey])
def test_a_bundle_carries_the_range_and_gives_the_scores_of_the_8_bit_twins(deepen, tmp_path):
    twins = [np.array(frame.convert("L")) for frame in frames(6)]
    (tmp_path / "data" / "parts").mkdir(parents=True)
    paths = [tmp_path / "data" / "parts" / f"{number}.png" for number in range(6)]
    for twin, path in zip(twins, paths, strict=True):
        twin[0], twin[1] = 0, 255
        Image.fromarray(deepen(twin.astype(int)).astype(np.uint16)).save(path)
    manifest = Bundle.open(folder := shutil.copytree(BUNDLE, tmp_path / "bundle")).manifest
    with DecodePool(1) as pool:
        preprocessing = with_levels(manifest.preprocessing, read_classes(tmp_path / "data", None, None, 0), pool)
    BUNDLES.seal(folder, replace(manifest, preprocessing=preprocessing))
    with fobor.Detector.load(folder, device="cpu") as detector:
        assert [result.score for result in detector.predict(paths)] == [r.score for r in detector.predict(twins)]
        assert "black and white are in doubt" in detector.predict(twins[0] + np.uint16(50_001))[0].error


def test_the_original_is_kept_and_its_copies_are_left_out(tiny_clip, tmp_path):
    data = write_classes(tmp_path / "data", numbers=range(2))
    for name in ("000 (copy).png", "000 - Copy.png", "000 (1).png"):
        shutil.copy(data / "bolts" / "000.png", data / "bolts" / name)
    shots = fobor.train(data, tmp_path / "model", backbone=tiny_clip, method="zero-shot").manifest.shots
    assert sorted(shot.name for shot in shots if shot.label == 0) == ["bolts/000.png", "bolts/001.png"]
