"""A ready bundle and photos for it, for tests that must run without torch."""

import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from PIL import Image

from fobor.bundle.bundle import BUNDLES, Bundle

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
BUNDLE = FORMAT_1 / "bundle"
PHOTOS = [FORMAT_1 / "photos" / name for name in ("first.png", "second.png", "other.png")]


def frames(count):
    """Pictures that each get a score of their own: "class 0", "class 1" and unknown in turn, ever more blended."""
    pictures = [Image.open(path).convert("RGB") for path in PHOTOS]
    return [Image.blend(pictures[n % 3], pictures[(n + 1) % 3], n // 3 / 100) for n in range(count)]


def with_threshold(folder, threshold, **fields):
    """Change a copy of the bundle, as calibrate would."""
    manifest = Bundle.open(folder).manifest
    BUNDLES.seal(folder, replace(manifest, calibration=replace(manifest.calibration, threshold=threshold), **fields))


@contextmanager
def serving(bundle, *options, program=("-m", "fobor")):
    """`fobor serve` on a free port of the loopback. Gives its process and that port."""
    command = [sys.executable, *program, "serve", bundle, *map(str, options), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, int(next(found[1] for line in process.stderr if (found := re.search(r":(\d+), ", line))))
        finally:
            process.terminate()
