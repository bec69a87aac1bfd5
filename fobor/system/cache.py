"""This user's cache: compiled engines, passed self-tests and photo features. All of it can be made again."""

import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from fobor.errors import FoborError
from fobor.system.progress import log
from fobor.system.scratch import ScratchPath

MAX_BYTES_A_SECTION = 4 * 2**30
IN_USE_SECONDS = 24 * 3600


def section(name: str) -> Path:
    """A folder in FOBOR_CACHE or the platform's cache, which only this user can enter."""
    chosen = os.environ.get("FOBOR_CACHE")
    try:
        folder = Path(chosen or platformdirs.user_cache_dir("fobor"), name)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # platformdirs raises the second for a user with no home
        if chosen:
            raise FoborError(f"the cache {chosen} can't be made ({error}). Set FOBOR_CACHE to a folder.") from None
        (folder := _temporary() / name).mkdir(exist_ok=True)
    return folder


@cache
def _temporary() -> Path:
    try:
        folder = ScratchPath.create()
    except OSError as error:
        raise FoborError(f"no cache can be made ({error.strerror}). Set FOBOR_CACHE to a folder.") from None
    log.warning("This user has no cache folder, so nothing is kept for the next run. Set FOBOR_CACHE to a folder.")
    return folder


def prune(name: str) -> None:
    """Drop a section's oldest files down to the size limit, sparing those that a running job may need."""
    with suppress(OSError):  # another run may be pruning too
        files = sorted(((path.stat(), path) for path in section(name).iterdir()), key=lambda f: f[0].st_mtime)
        excess = sum(status.st_size for status, _ in files) - MAX_BYTES_A_SECTION
        for status, path in files:
            if excess <= 0 or status.st_mtime > time.time() - IN_USE_SECONDS:
                break
            path.unlink()
            excess -= status.st_size
