"""./run's set-up, in a copy of the scripts. A stand-in for uv installs nothing, so these need no network."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the scripts need bash")

UV = f"""#!/usr/bin/env bash
echo "$*" >>"$HOME/calls"
case " $* " in
*" python find "*) [ -f "$HOME/has-python" ] && echo {sys.executable} ;;
*" python install "*) [ ! -f "$HOME/offline" ] && touch "$HOME/has-python" ;;
" venv "*) "${{@: -2:1}}" -m venv --without-pip "${{@: -1}}" ;;
" pip install "*) printf '#!/bin/sh\\necho "$PWD" "$@"' >"$5/bin/fobor" && chmod +x "$5/bin/fobor" ;;
esac
"""


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "my clone" / "scripts")
    for name in ("run", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path / "my clone")
    return tmp_path / "my clone"


@pytest.fixture
def run(clone, tmp_path):
    """Calls ./run through a link, from another folder."""
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "uv").write_text(UV)
    (tools / "uv").chmod(0o755)
    (tools / "run").symlink_to(clone / "run")
    environment = {"HOME": str(tmp_path), "PATH": f"{tools}:{os.environ['PATH']}"}
    return lambda *words: subprocess.run(
        [tools / "run", *words], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


def test_it_fetches_python_and_installs_again_only_when_the_dependencies_change(run, clone, tmp_path):
    assert run("classes", "photos").stdout == f"{tmp_path} demo classes photos\n"
    assert "python install" in (tmp_path / "calls").read_text()
    assert run().stderr == ""
    with open(clone / "pyproject.toml", "a") as file:
        file.write("\n")
    assert "Installing fobor[cpu,train]" in run().stderr


def test_an_environment_of_another_python_is_replaced_but_only_once_there_is_a_right_one(run, clone, tmp_path):
    venv.create(clone / ".venv", symlinks=True)
    python = clone / ".venv" / "bin" / "python"
    python.unlink()
    python.write_text("#!/bin/sh\necho Python 3.11.7")
    python.chmod(0o755)
    shutil.copy(clone / "pyproject.toml", clone / ".venv" / "installed-cpu,train")

    (tmp_path / "offline").touch()
    refused = run()
    assert refused.returncode == 1
    assert "python.org" in refused.stderr.splitlines()[-1]
    assert "3.11.7" in python.read_text()

    (tmp_path / "offline").unlink()
    assert run().stdout == f"{tmp_path} demo\n"
    assert python.samefile(sys.executable)
