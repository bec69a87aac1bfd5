# Sourced by the other scripts. It gives them the project's folder, its Python version, `stop` and `uv`.
root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
version=$(<"$root/.python-version")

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
