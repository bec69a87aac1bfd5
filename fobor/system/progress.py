"""Progress bars, on standard error. They show when the `fobor` logger takes INFO, as on the command line."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("fobor")


def progress(items: Iterable[Any] | None, what: str, unit: str, total: int | None = None) -> tqdm:
    on_screen = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()  # a windowed program has no standard error
    return tqdm(
        items,
        what,
        total,
        unit=f" {unit}",
        leave=False,
        mininterval=0.1 if on_screen else 10,
        delay=0 if on_screen else 10,
        disable=sys.stderr is None or not log.isEnabledFor(logging.INFO),
    )
