#!/usr/bin/env bash
# Runs the serving tests on fobor's Arm or Windows build, emulated on x86 Linux:
#
#     scripts/platforms.sh arm|windows [ARGUMENTS FOR PYTEST]
#
# The first run makes .venv-arm or .venv-windows, with a Python from conda-forge and that platform's own wheels.
# The script `run-python` in that folder starts that Python, for running anything else on it.
# A pass shows that the code and the wheels work there. It says nothing about speed or real hardware.
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/common.sh"

platform=${1:-}
[[ $platform = arm || $platform = windows ]] || stop "Usage: scripts/platforms.sh arm|windows [ARGUMENTS FOR PYTEST]"
shift
env=$root/.venv-$platform

need() { command -v "$1" >/dev/null || stop "This needs $1. $2"; }

# Takes conda's name for the platform, and any packages beside Python.
install_python() {
    need micromamba "See https://mamba.readthedocs.io for how to install it."
    rm -rf "$env"
    micromamba create --yes --prefix "$env" --override-channels --channel conda-forge \
        --platform "$1" "python=$version" "${@:2}" >/dev/null
}

# Takes uv's name for the platform, and the folder for packages. fobor itself runs from this clone.
install_wheels() {
    uv pip install --quiet --python "$version" --python-platform "$1" --target "$2" --only-binary :all: --compile-bytecode \
        --requirements "$root/pyproject.toml" --extra cpu --extra server --extra video --extra parquet \
        hypothesis pytest pytest-timeout tifffile
    realpath --relative-to "$2" "$root" >"$2/fobor.pth"
}

source "$root/scripts/platforms/$platform.sh"
recipe() { cat "$root"/{.python-version,pyproject.toml,scripts/platforms.sh} "$root/scripts/platforms/$platform.sh"; }
if ! recipe | cmp -s - "$env/installed"; then
    echo "Setting up $env. This takes a few minutes." >&2
    set_up
    chmod +x "$env/run-python"
    recipe >"$env/installed"
fi

cd "$root"
unset PYTHONDONTWRITEBYTECODE PYTHONPATH FOBOR_TEST_BUNDLE
export OMP_NUM_THREADS=1

# As a user would, this machine exports the tests' tiny bundle, and the other platform serves and teaches it.
python3 -c "from importlib.util import find_spec; exit(not find_spec('open_clip'))" || source scripts/environment.sh dev
python3 -m pytest --setup-only --basetemp "$env/exported" tests/runtime/test_detector.py >"$env/export.log" ||
    stop "The tests' bundle could not be exported. See $env/export.log."
export FOBOR_TEST_BUNDLE=$env/exported/model0/bundle

serving=$(echo tests/{bundle,inputs,reviewing,runtime,serving,system,teaching})
exec "$env/run-python" -m pytest --timeout 900 -o "testpaths=$serving" "$@"
