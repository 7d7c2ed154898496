# Sourced by tools/demo and tools/test: makes .venv in the checkout, and puts it first on the PATH.
# WDSGEN_ENV names an environment to use instead, as it is. PYTHON names the interpreter for a new one.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

# For this environment only: the package itself accepts a wide range.
TORCH="torch==2.13.0"

find_python() {
    local name
    for name in ${PYTHON:-python3 python python3.14 python3.13 python3.12 python3.11}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    echo "wdsgen needs Python 3.11 or later. Install it, or name it in PYTHON." >&2
    return 1
}

# set_up NAME PIP_ARGUMENTS...: installs once, and again when the requirements change or the checkout moves.
set_up() {
    local stamp=".venv/installed-$1" wanted base
    shift
    if [ -z "${WDSGEN_ENV:-}" ]; then
        if ! { [ -e .venv/bin/pip ] && .venv/bin/python -c ''; } 2>/dev/null; then
            base=$(find_python)
            "$base" -m venv --clear .venv
        fi
        wanted=$({ echo "$PWD $TORCH $*"; cat pyproject.toml tools/requirements.txt; } | cksum)
        if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
            echo "Installing packages into .venv. The first time, this takes a few minutes." >&2
            # torch goes first and alone, so that no other package gets to choose its version.
            .venv/bin/python -m pip install --quiet "$TORCH"
            .venv/bin/python -m pip install --quiet "$TORCH" "$@"
            echo "$wanted" >"$stamp"
        fi
    fi
    local environment=${WDSGEN_ENV:-$PWD/.venv}
    if [ ! -x "$environment/bin/python" ]; then
        echo "$environment has no bin/python. Give WDSGEN_ENV the full path of a virtual environment." >&2
        return 1
    fi
    export PATH="$environment/bin:$PATH"
    # As an installed package is. With PYTHONDONTWRITEBYTECODE, every worker process would compile it anew.
    python -m compileall -q wdsgen benchmarks examples tools
}
