"""The cache of a user who has nowhere to keep one, as in many containers."""

import os
from pathlib import Path

import pytest

from fobor import FoborError
from fobor.system import cache
from tests.helpers import run_python

NO_HOME = """
import pwd
pwd.getpwuid = lambda number: {}[number]
from fobor.system import cache
(cache.section("a") / "file").write_text("kept")
print((cache.section("a") / "file").read_text(), cache.section("a"))
"""


@pytest.mark.skipif(os.name != "posix", reason="every Windows user has a profile")
@pytest.mark.parametrize("home", [{}, {"HOME": os.devnull}], ids=["none", "unwritable"])
def test_a_user_with_no_home_gets_a_cache_for_one_run(home):
    others = {
        name: value for name, value in os.environ.items() if name not in ("HOME", "XDG_CACHE_HOME", "FOBOR_CACHE")
    }
    ran = run_python(NO_HOME, env=others | home)
    assert (ran.returncode, ran.stderr.count("Set FOBOR_CACHE")) == (0, 1), ran.stderr
    text, folder = ran.stdout.strip().split(maxsplit=1)
    assert (text, Path(folder).exists()) == ("kept", False)


def test_a_chosen_cache_that_can_not_be_made_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOBOR_CACHE", str(tmp_path / "file"))
    with pytest.raises(FoborError, match="Set FOBOR_CACHE to a folder"):
        cache.section("a")
