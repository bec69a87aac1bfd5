"""The C++ and Node.js programs, against fobor's own results. examples/README.md says what each needs."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

import fobor
from fobor.bundle.bundle import BUNDLES, Bundle
from tests.helpers import ROOT, photo
from tests.stored import BUNDLE, PHOTOS

EXAMPLES = ROOT / "examples"
# The bundle's scores span about 4. Another build of ONNX Runtime may round one of its int8 values the other way.
TOLERANCE = 0.02


@pytest.fixture(scope="module")
def cpp(tmp_path_factory):
    if not shutil.which("cmake"):
        pytest.skip("there is no cmake on PATH")
    build = tmp_path_factory.mktemp("cpp")
    configured = subprocess.run(["cmake", "-S", EXAMPLES / "cpp", "-B", build], capture_output=True, text=True)
    if any(words in configured.stderr.lower() for words in ("could not find", "not found", "could be found")):
        pytest.skip(f"the C++ example's tools are not installed: {' '.join(configured.stderr.split())[:200]}")
    assert configured.returncode == 0, configured.stderr
    subprocess.run(["cmake", "--build", build], check=True)
    return [build / "score"]


@pytest.fixture(scope="module")
def node():
    if not (shutil.which("node") and (EXAMPLES / "node" / "node_modules").exists()):
        pytest.skip("it needs Node.js, and `npm install` in examples/node")
    return ["node", EXAMPLES / "node" / "score.js"]


@pytest.fixture(params=["cpp", "node"])
def score(request):
    """Runs a program, and gives its process and its rows."""
    program = request.getfixturevalue(request.param)

    def run(*arguments):
        ran = subprocess.run([*program, *arguments], capture_output=True, encoding="utf-8")
        return ran, [line.split("\t") for line in ran.stdout.splitlines()]

    return run


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Pictures of many shapes and kinds. A ramp and noise make any slip in their framing show in the score."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)

    def picture(number, size):
        ramp = np.linspace(-60, 60, size[0])[:, None] + np.linspace(-30, 30, size[1])[:, None, None]
        pixels = np.asarray(photo(number % 3, number).resize(size)) + ramp + random.normal(0, 25, (*size[::-1], 3))
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    for number, size in enumerate([(33, 32), (35, 32), (50, 130), (201, 77), (20, 13), (1, 1)]):
        picture(number, size).save(folder / f"größe {number}.png")
    for orientation in range(1, 9):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        picture(orientation, (90, 62)).save(folder / f"turned-{orientation}.jpg", exif=exif)
    picture(1, (60, 45)).convert("L").save(folder / "grey.jpg")
    picture(2, (60, 45)).convert("P").save(folder / "palette.png")
    for mode in ("RGB", "L"):
        clear = picture(0, (60, 45)).convert(mode)
        clear.putalpha(Image.linear_gradient("L").resize(clear.size).point(lambda level: 255 * (level > 90)))
        clear.save(folder / f"clear-{mode}.png")
    return [*sorted(folder.iterdir()), *PHOTOS]


def changed(folder, framing=None, **calibration):
    manifest = Bundle.open(shutil.copytree(BUNDLE, folder)).manifest
    preprocessing = replace(manifest.preprocessing, **framing or {})
    calibration = replace(manifest.calibration, **calibration)
    BUNDLES.seal(folder, replace(manifest, preprocessing=preprocessing, calibration=calibration))
    return folder


@pytest.mark.parametrize(
    ("framing", "class_thresholds"),
    [
        ({}, {}),
        ({"frame": "whole", "region": (0.1, 0, 0.75, 0.8)}, {"class 0": 100.0}),
        ({"resize": 37, "interpolation": "bilinear"}, {"class 1": -100.0}),
    ],
)
def test_it_gives_fobors_results(score, photos, framing, class_thresholds, tmp_path):
    bundle = changed(tmp_path / "bundle", framing, class_thresholds=class_thresholds)
    with fobor.Detector.load(bundle, device="cpu", engine="onnxruntime") as detector:
        expected = detector.predict(photos)
    assert {result.verdict for result in expected} == {"known", "unknown"}
    ran, rows = score(bundle, *photos)
    assert ran.returncode == 0, ran.stderr
    assert [(path, label, float(value), verdict) for path, label, value, verdict in rows] == [
        (result.path, result.label, pytest.approx(result.score, abs=TOLERANCE), result.verdict) for result in expected
    ]


def test_a_photo_that_it_can_not_read_costs_one_row(score, photos, tmp_path):
    whole = next(path for path in photos if path.suffix == ".jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) * 2 // 3])
    Image.new("I;16", (40, 40), 900).save(tmp_path / "deep.png")
    ran, rows = score(BUNDLE, tmp_path / "cut.jpg", tmp_path / "deep.png", tmp_path / "absent.png", PHOTOS[0])
    assert (ran.returncode, [row[3] for row in rows]) == (1, ["error", "error", "error", "known"])
    assert "deep.png: This program reads only photos of 8 bits" in ran.stderr


def test_it_refuses_a_newer_format_and_weights_that_fail_the_self_test(score, tmp_path):
    newer, damaged = (shutil.copytree(BUNDLE, tmp_path / name) for name in ("newer", "damaged"))
    (newer / "bundle.json").write_text(json.dumps(json.loads((BUNDLE / "bundle.json").read_text()) | {"format": 99}))
    weights = damaged / "encoder.safetensors"
    weights.write_bytes(bytes(weights.stat().st_size))
    for bundle, cause in ((newer, "newer than this program"), (damaged, "fails its self-test")):
        ran, rows = score(bundle, PHOTOS[0])
        assert (ran.returncode, rows) == (2, [])
        assert cause in ran.stderr
