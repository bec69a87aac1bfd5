# Sourced by ./run and ./test with the extras that they need. It makes .venv with the Python that .python-version names,
# and installs into it whenever pyproject.toml changes.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${FOBOR_VENV:-$root/.venv}
version=$(<"$root/.python-version")

# Prints an interpreter's own path if it has the right version. It runs in the project, where pyenv picks that version.
right_python() {
    (cd "$root" && "$1" -c "import sys; assert sys.version.startswith('$version.'); print(sys.executable)") 2>/dev/null
}

find_python() {
    right_python "${PYTHON:-python$version}" || right_python python3 ||
        { command -v uv >/dev/null && uv python install --quiet --no-bin "$version" && uv python find --system "$version"; }
}

if ! right_python "$venv/bin/python" >/dev/null || [ ! -x "$venv/bin/pip" ]; then
    if ! python=$(find_python); then
        echo "fobor needs Python $version. Install it from python.org, or install uv (pipx install uv), which fetches it." >&2
        exit 1
    fi
    # Only a folder that is an environment already is emptied.
    "$python" -m venv $([ -f "$venv/pyvenv.cfg" ] && echo --clear) "$venv"
fi
if ! cmp -s "$root/pyproject.toml" "$venv/installed-$1"; then
    echo "Installing fobor[$1] into $venv. The first time takes a few minutes." >&2
    "$venv/bin/pip" install --quiet --no-compile --editable "$root[$1]"
    cp "$root/pyproject.toml" "$venv/installed-$1"
fi
export PATH="$venv/bin:$PATH"
