"""Fixtures for all tests.

With no PyTorch, as on the serving install, the tests that need none still run. The fixtures that train skip, and test
files that import the training side are left out.
"""

import os
import re
import shutil
from functools import cache
from importlib.util import find_spec

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import fobor
from fobor.cli import main
from fobor.system.machine import gpus
from tests.helpers import ROOT, write_classes, write_photos

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

TINY_TEXT = {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2}
TINY_VISION = {"image_size": 32, "layers": 3, "width": 32, "head_width": 16, "patch_size": 8}

# Only a test file's own imports count, so serving code that came to need PyTorch would fail and not be left out.
TRAINING_IMPORT = re.compile(
    r"^(import|from) (torch|timm|open_clip|onnxscript|sklearn|bench\.(?!photos|camera)|"
    r"fobor\.(network|toolkit|export))",
    re.MULTILINE,
)


def pytest_ignore_collect(collection_path):
    if collection_path.match("test_*.py") and not find_spec("torch"):
        return bool(TRAINING_IMPORT.search(collection_path.read_text("utf-8"))) or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpus():
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOBOR_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def make_clip(tmp_path_factory):
    pytest.importorskip("open_clip")
    from bench.seeded import seeded_clip

    def make(vision=TINY_VISION, **extra):
        config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": TINY_TEXT, **extra}
        return seeded_clip(tmp_path_factory.mktemp("clip"), config)

    return make


@pytest.fixture(scope="session")
def tiny_clip(make_clip):
    return make_clip(quick_gelu=True)[0]


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    """Its --backbone name, and open_clip's own module."""
    pytest.importorskip("open_clip")
    from bench.seeded import seeded_siglip

    return seeded_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    """train/, known/ and other/, of generated photos."""
    root = tmp_path_factory.mktemp("task")
    write_classes(root / "train")
    write_classes(root / "known", numbers=range(100, 110))
    for label in range(10, 16):
        write_photos(root / "other" / str(label), label, range(3))
    return root


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """Unlabelled photos: new ones of each class, and two kinds of unknown. Only the tests read the folders' names."""
    root = write_classes(tmp_path_factory.mktemp("site"), numbers=range(200, 220))
    for label in (10, 11):
        write_photos(root / f"other-{label}", label, range(200, 220))
    return root


@pytest.fixture(scope="session")
def model(tiny_clip, task, tmp_path_factory):
    return fobor.train(task / "train", tmp_path_factory.mktemp("model") / "model", backbone=tiny_clip).folder


@pytest.fixture(scope="session")
def bundle(request):
    """An install with no PyTorch can be given one that another has exported, as scripts/platforms.sh does."""
    if exported := os.environ.get("FOBOR_TEST_BUNDLE"):
        return ROOT / exported
    model = request.getfixturevalue("model")
    return fobor.export_bundle(model, model.with_name("bundle"), precision="fp32", target="cpu").folder


@pytest.fixture
def own_bundle(bundle, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(bundle, tmp_path / "own.bundle")


@pytest.fixture(scope="session")
def detector(bundle):
    with fobor.Detector.load(bundle, device="cpu") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def seeded_bundle(tmp_path_factory):
    """Bundles of a tiny ViT that need no open_clip, by their export options."""
    pytest.importorskip("torch")
    from bench.seeded import TINY_VIT, seeded_model

    folder = tmp_path_factory.mktemp("seeded")
    source = seeded_model(folder / "model", TINY_VIT, classes=3, shots=8)
    deep = seeded_model(folder / "deep", TINY_VIT | {"grid": 10, "patch": 4, "depth": 6}, classes=3, shots=8)

    @cache
    def make(precision, tta=False, target="gpu", fast=False):
        """A fast one has patches enough to merge."""
        return fobor.export_bundle(
            deep if fast else source,
            folder / f"{precision}-{tta}-{target}-{fast}",
            precision=precision,
            tta=tta,
            target=target,
            fast=fast,
        )

    return make


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def cli():
    """Runs a command in this process. An exception that escapes it fails the test, as a traceback would."""
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
