"""`fobor info`: which devices and engines are usable here, and what a bundle holds."""

import platform
from typing import Any

from fobor import __version__
from fobor.runtime.bundle import Bundle
from fobor.runtime.engines import ENGINES, why_unavailable
from fobor.runtime.machine import gpus, usable_cores
from fobor.storage import PathLike


def info(bundle: PathLike | None = None) -> dict[str, Any]:
    """An engine's `obstacle` is None where it is usable, and otherwise says why not and what to install."""
    found: dict[str, Any] = {
        "version": __version__,
        "devices": {
            "cpu": f"{platform.machine()}, {usable_cores()} usable cores",
            **{f"cuda:{gpu.index}": f"{gpu.name}, compute capability {gpu.capability}" for gpu in gpus()},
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
            "megabytes": round(opened.size / 1e6, 1),
        }
    return found
