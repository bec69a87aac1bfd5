# Sourced by ./run and ./test with the extras that they need. Makes .venv, and installs into it when pyproject.toml changes.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${FOBOR_VENV:-$root/.venv}
if ! cmp -s "$root/pyproject.toml" "$venv/installed-$1"; then
    echo "Installing fobor[$1] into $venv. The first time takes a few minutes." >&2
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/pip" install --quiet --no-compile --editable "$root[$1]"
    cp "$root/pyproject.toml" "$venv/installed-$1"
fi
export PATH="$venv/bin:$PATH"
