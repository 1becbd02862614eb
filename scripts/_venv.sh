# Sourced by the other scripts. `ensure_venv EXTRAS` installs the checkout with those extras
# (comma-separated, or none) into a virtual environment, and sets ROOT, VENV and PYTHON.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
VENV="${VENV:-$ROOT/.venv}"
PYTHON="$VENV/bin/python"
REQUIREMENTS="${TORCH_REQUIREMENT:-torch==2.13.0}"  # pinned versions, separated by white space

ensure_venv() {
    local extras="${1:-}"
    local stamp="$VENV/.installed-${extras:-base}"
    local wanted
    wanted="$ROOT $REQUIREMENTS $(cd "$ROOT" && cat pyproject.toml setup.py torch_disc/autoload.py | cksum)"
    if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "$wanted" ]; then
        install_checkout "$extras"
        echo "$wanted" > "$stamp"
    fi
    # As an ordinary install has it. Under PYTHONDONTWRITEBYTECODE, each new process would compile the source.
    "$PYTHON" -m compileall -q "$ROOT"/{torch_disc,lowering,runtime}
}

install_checkout() {
    local extras="$1"
    if [ ! -x "$PYTHON" ]; then
        local base="${BASE_PYTHON:-python3}"
        if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "torch-disc needs Python 3.11 or newer. Set BASE_PYTHON to one." >&2
            exit 1
        fi
        "$base" -m venv "$VENV"
    fi
    echo "Installing torch-disc${extras:+[$extras]} into $VENV" >&2
    "$PYTHON" -m pip install --quiet --requirement <(xargs -n 1 <<< "$REQUIREMENTS") \
        --editable "$ROOT${extras:+[$extras]}" >&2
}
