# Sourced by ./run, ./test and .ci/run, with the extras that they need as its argument.
# It makes .venv with the Python that .python-version names, installs into it whenever pyproject.toml changes,
# and puts it on PATH. uv does that work, because it can fetch a Python and installs much faster than pip.
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/common.sh"
venv=${FOBOR_VENV:-$root/.venv}
[[ $venv = /* ]] || venv=$PWD/$venv

find_python() { uv --directory "$root" python find --no-project --system "$version" 2>/dev/null; }

if [[ $("$venv/bin/python" --version 2>/dev/null) != "Python $version."* ]]; then
    uv --version >/dev/null
    if ! find_python >/dev/null; then
        echo "Fetching Python $version." >&2
        uv python install --quiet --no-bin "$version" ||
            stop "fobor needs Python $version, and uv could not fetch it. Install it from https://www.python.org/downloads/ and try again."
    fi
    # A folder is removed only if it is a virtual environment already.
    [ ! -f "$venv/pyvenv.cfg" ] || rm -rf "$venv"
    uv venv --quiet --no-project --allow-existing --seed --python "$(find_python)" "$venv"
fi
if ! cmp -s "$root/pyproject.toml" "$venv/installed-$1"; then
    echo "Installing fobor[$1] into $venv. The first time can take a few minutes." >&2
    uv pip install --quiet --python "$venv" --editable "$root[$1]"
    cp "$root/pyproject.toml" "$venv/installed-$1"
fi
export PATH="$venv/bin:$PATH"
# uv compiles no bytecode. Unless Python may keep what it compiles, every process compiles PyTorch again.
unset PYTHONDONTWRITEBYTECODE
