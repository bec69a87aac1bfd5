# Sourced by ./run, ./test and .ci/run, with the extras that they need as its argument.
# It makes .venv with the Python that .python-version names, installs into it whenever pyproject.toml changes,
# and puts it on PATH. uv does that work, because it can fetch a Python and installs much faster than pip.
root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
version=$(<"$root/.python-version")
venv=${FOBOR_VENV:-$root/.venv}
[[ $venv = /* ]] || venv=$PWD/$venv

stop() {
    echo "$1" >&2
    exit 1
}

# This runs outside the project, where pyenv would refuse to run anything until it had the project's Python.
user_pip() { (cd / && python3 -m pip "$@"); }

# The user's own uv, or else a copy in .venv-uv that is given pip's package index and the system's certificates.
uv() {
    if command uv --version &>/dev/null; then
        command uv "$@"
        return
    fi
    [ -x "$root/.venv-uv/bin/uv" ] || user_pip install --quiet --root-user-action ignore --target "$root/.venv-uv" uv >&2 ||
        stop "fobor's set-up needs uv, and pip could not fetch it. Install it from https://docs.astral.sh/uv/ and try again."
    (
        index=${UV_DEFAULT_INDEX:-${PIP_INDEX_URL:-$(user_pip config get global.index-url 2>/dev/null || true)}}
        [ -z "$index" ] || export UV_DEFAULT_INDEX=$index
        UV_SYSTEM_CERTS=1 "$root/.venv-uv/bin/uv" "$@"
    )
}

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
