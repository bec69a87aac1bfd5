"""`fobor info`: which devices and engines are usable here, and what a bundle holds."""

import platform
import re
from collections.abc import Iterable
from importlib import metadata
from typing import Any

from fobor.bundle.bundle import Bundle
from fobor.errors import FoborError
from fobor.runtime.engines import ENGINES, why_unavailable
from fobor.system.files import PathLike, as_paths
from fobor.system.machine import gpus, usable_cores
from fobor.system.version import __version__

# The packages whose versions can change what an engine computes.
LIBRARIES = re.compile(r"onnxruntime.*|openvino|torch|timm|tensorrt.*bindings|cuda.bindings|.*(nvimgcodec|cudnn).*")


def info(
    bundle: PathLike | None = None, *, check: bool = False, photos: PathLike | Iterable[PathLike] = ()
) -> dict[str, Any]:
    """An engine's `obstacle` is None where it is usable, and otherwise says why not and what to install.

    With `check`, `checks` has each usable engine's scores beside float32's, on `photos` or on generated JPEGs.
    With no bundle, it makes some from random weights.
    """
    photos = as_paths(photos)
    if photos and not bundle:
        raise FoborError("photos are checked with a bundle. Use: fobor check BUNDLE PHOTOS")
    if photos and not check:
        raise FoborError("photos are only for --check. Add it, or leave them out.")
    found: dict[str, Any] = {
        "version": __version__,
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "libraries": sorted(
            f"{package.name} {package.version}"
            for package in metadata.distributions()
            if LIBRARIES.fullmatch(package.name or "")
        ),
        "devices": {
            "cpu": f"{platform.machine()}, {usable_cores()} usable cores",
            **{f"cuda:{gpu.index}": str(gpu) for gpu in gpus()},
        },
        "engines": [
            {
                "engine": name,
                "device": kind,
                "obstacle": "; ".join(
                    filter(None, dict.fromkeys([why_unavailable(row, kind), row.why_unavailable(kind)]))
                )
                or None,
            }
            for name, row in ENGINES.items()
            for kind in row.devices
        ],
    }
    if bundle:
        opened = Bundle.open(bundle)
        manifest, calibration = opened.manifest, opened.manifest.calibration
        names = ("backbone", "method", "score", "target", "precision", "views", "engine_built_for")
        found["bundle"] = {
            "classes": list(manifest.classes),
            **{name: getattr(manifest, name) for name in names},
            **{name: getattr(calibration, name) for name in ("accept", "threshold")},
            "can_be_taught": opened.has_support,
            "changes": list(manifest.changes),
            "megabytes": round(opened.size / 1e6, 1),
        }
    if check:
        from fobor.analysis.checking import check_engines, check_generated

        found["checks"] = check_engines(opened, photos) if bundle else check_generated()
    return found
