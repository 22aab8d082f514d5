# shellcheck shell=sh
# What the scripts that install the tests' tools share. Tools are cached in TAILCUT_TEST_TOOLS, outside the checkout.
tools=${TAILCUT_TEST_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/tailcut-test}
mkdir -p "$tools"

# Without an installer, the tests that need its tools skip; in CI that is a failure.
has() {
    command -v "$1" >/dev/null && return
    echo "Some tests will skip until you install $2." >&2
    return 1
}

# usage: once NAME WANTED INSTALLER. Installs into the folder NAME, unless it was last installed for the same WANTED.
once() {
    [ "$(cat "$tools/$1/.installed" 2>/dev/null)" != "$2" ] || return 0
    echo "Installing $1 in $tools"
    rm -rf "${tools:?}/$1"
    "$3" "$tools/$1" "$2"
    printf %s "$2" >"$tools/$1/.installed"
}

# shellcheck disable=SC2086
from_conda() {
    micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge $2
}

# A virtual environment of their own: these are large, and pin other versions than tailcut's tests do.
# shellcheck disable=SC2086
from_pypi() {
    .venv/bin/python -m venv "$1"
    "$1/bin/pip" install --quiet $2
}

from_npm() {
    npm install --loglevel=error --no-audit --no-fund --prefix "$1" "$2"
}
