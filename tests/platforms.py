"""Marks for tests that need what some systems lack, and paths as each system spells them."""

import os
import tempfile
from pathlib import Path

import pytest

from fobor.system.files import open_movable

WINDOWS = os.name == "nt"


def _can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to("target")
        except OSError:  # Windows asks for a privilege
            return False
        return Path(folder, "link").is_symlink()  # Wine reports success and makes nothing


def _can_remove_while_open():
    with tempfile.TemporaryDirectory() as folder, open_movable(path := Path(folder, "file")):
        path.unlink()
        return not os.listdir(folder)  # Wine and older Windows wait


needs_links = pytest.mark.skipif(not _can_link(), reason="symbolic links can't be made here")
needs_fork = pytest.mark.skipif(WINDOWS, reason="Windows can't fork")
needs_signals = pytest.mark.skipif(WINDOWS, reason="Windows has no POSIX signals")
needs_limits = pytest.mark.skipif(WINDOWS, reason="Windows has no limit on a process's file sizes")
replaces_an_open_file = pytest.mark.skipif(WINDOWS, reason="Windows refuses to replace a file that is open")
removes_an_open_file = pytest.mark.skipif(not _can_remove_while_open(), reason="here a file stays until it is closed")
needs_quiet_start = pytest.mark.skipif(
    WINDOWS and "WINEPREFIX" in os.environ, reason="under Wine, ONNX Runtime prints that it finds no graphics adapter"
)


def native(pattern):
    """A regular expression whose slashes stand for this system's separator."""
    return pattern.replace("/", r"[/\\]") if WINDOWS else pattern
