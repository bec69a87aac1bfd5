"""A bundle's self-test: generated pictures with stored outputs, which an engine must reproduce before it serves."""

import platform
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from fobor.bundle.bundle import BUNDLES, INPUT, SELF_TEST, SERVED, Bundle
from fobor.errors import FoborError, check
from fobor.runtime.engines.base import Engine, Outputs
from fobor.system import cache
from fobor.system.files import digest

PROBABILITY_TOLERANCE = 0.25


def self_test_pixels(side: int) -> np.ndarray:
    """Rings, a chequered gradient and stripes. uint8 [3, side, side, 3]."""
    y, x = np.mgrid[0 : 1 : side * 1j, 0 : 1 : side * 1j][..., None]
    phase = np.arange(3)
    rings = np.sin(40 * np.hypot(x - 0.4, y - 0.6) + phase)
    chequers = np.sign(np.sin(19 * x) * np.sin(23 * y)) * np.cos(3 * x + 2 * y + 2 * phase)
    stripes = np.sin(30 * x + 6 * np.sin(9 * y + phase))
    return (127.5 + 120 * np.stack([rings, chequers, stripes])).astype(np.uint8)


def disagreement(got: Outputs, expected: Outputs, tolerance: float) -> str | None:
    """How two runs of one graph differ by more than rounding explains, or None."""
    for name, limit in (("score", tolerance), ("probabilities", PROBABILITY_TOLERANCE)):
        if got[name].shape != expected[name].shape or not np.isfinite(got[name]).all():
            return f"its {name} output is not finite, or has the wrong shape"
        if not (error := np.abs(got[name] - expected[name]).max()) <= limit:
            return f"its {name} output is off by {error:.3g}, where {limit:.3g} is allowed"
    return None


class SelfTest:
    def __init__(self, bundle: Bundle) -> None:
        self.files, self.tolerance = bundle.files, bundle.manifest.probe_tolerance
        try:
            self.expected = load_file(bundle.path(SELF_TEST))
            self.pixels = self.expected.pop(INPUT)
            side, count = bundle.manifest.preprocessing.side, len(self.expected["score"])
            check(count > 0 and self.pixels.shape == (count, side, side, 3), "")
            check(self.expected["probabilities"].shape == (count, len(bundle.manifest.classes)), "")
        except SafetensorError, KeyError, FoborError:
            raise BUNDLES.damaged(bundle.folder, f"{SELF_TEST} does not fit its manifest") from None

    def verify(self, engine: Engine) -> None:
        """Refuse an engine that gets the self-test wrong."""
        mark = self._mark(engine)
        if mark and mark.exists():
            return
        # A GPU runs a full batch on other kernels than a small one, and replays a size that it has seen before.
        sizes = [1, 1, engine.batch_size] if engine.gpu else []
        for turn, size in enumerate([len(self.pixels), *sizes]):
            rows = (turn + np.arange(size)) % len(self.pixels)
            self.compare(engine, engine.run(list(self.pixels[rows])), rows)
        if mark:
            with suppress(OSError):
                mark.touch()

    def compare(self, engine: Engine, got: Outputs, rows: np.ndarray | slice = slice(None)) -> None:
        """Refuse the engine unless it has given the stored outputs for these rows of `pixels`."""
        if fault := disagreement(got, {name: self.expected[name][rows] for name in SERVED}, self.tolerance):
            raise FoborError(f"it fails this bundle's self-test on {engine.device}: {fault}.")

    def _mark(self, engine: Engine) -> Path | None:
        """The file that records a pass, which spares later starts on a CPU the time of three photos.

        There is one only where a single library does all the arithmetic, so that its version tells of any change. The
        results of PyTorch also depend on timm and fobor, and those of a GPU on its driver and on CUDA's libraries.
        """
        if engine.gpu or engine.name == "pytorch":
            return None
        key = digest(self.files, platform.node(), platform.machine(), engine.name, engine.version)
        try:
            return cache.section("self-tests") / key
        except FoborError:  # with no cache, the self-test runs every time
            return None
