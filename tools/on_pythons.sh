#!/usr/bin/env bash
# Runs tests on several versions of CPython, in environments that it makes under .pythons/.
#
#   tools/on_pythons.sh decoder "3.11 3.14"                  the decoder's tests, on bare interpreters
#   tools/on_pythons.sh interpreter "3.11 3.14" ARGUMENT...  pytest, with PyTorch
#   tools/on_pythons.sh latest 3.14 ARGUMENT...              the same, in a new environment with the newest PyTorch
set -euo pipefail
cd "$(dirname "$0")/.."

suite=$1 versions=$2
shift 2
environments=$PWD/.pythons

# Being on the PATH proves little: pyenv leaves shims there for versions that it will not run.
is_python() {
    "$1" -c "import sys; sys.exit((sys.implementation.name, '%d.%d' % sys.version_info[:2]) != ('cpython', '$2'))" \
        2>/dev/null
}

conda_environment() {
    local folder=$1
    shift
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" >&2
}

# Prints the command for a bare interpreter.
find_python() {
    local version=$1 own=$environments/bare-$1
    for python in "python$version" "$own/bin/python"; do
        if is_python "$python" "$version"; then
            echo "$python"
            return
        fi
    done
    if ! command -v micromamba >/dev/null; then
        echo "Python $version is needed, but there is no working python$version on the PATH, and no micromamba to" \
            "fetch it with. Install either, or name fewer versions, as in: make test-decoder PYTHONS='3.11 3.12'" >&2
        return 1
    fi
    conda_environment "$own" "python=$version" && echo "$own/bin/python"
}

# PyPI's PyTorch for Linux brings gigabytes of CUDA libraries, so a CPU build from conda-forge comes first.
make_environment() {
    local version=$1 folder=$2 python
    if ! command -v micromamba >/dev/null ||
        ! conda_environment "$folder" "python=$version" pip "pytorch>=2.13=cpu*" 2>/dev/null; then
        echo "Taking PyTorch for Python $version from pip, which may download several GB." >&2
        python=$(find_python "$version") && "$python" -m venv --clear "$folder" || return
    fi
    "$folder/bin/python" -m pip install --quiet --editable '.[dev]'
}

test_decoder() {
    local python
    python=$(find_python "$1") && "$python" -I -S tests/decoder/test_decoder.py
}

test_interpreter() {
    local version=$1 folder=$environments/torch-$1
    shift
    if [[ ! $folder/.installed -nt pyproject.toml ]]; then
        make_environment "$version" "$folder" && touch "$folder/.installed" || return
    fi
    "$folder/bin/python" -c "import torch; print('PyTorch', torch.__version__)" && "$folder/bin/python" -m pytest "$@"
}

test_latest() {
    rm -f "$environments/torch-$1/.installed"
    test_interpreter "$@"
}

failed=
for version in $versions; do
    echo "== Python $version"
    "test_$suite" "$version" "$@" || failed+=" $version"
done
if [[ $failed ]]; then
    echo "Failed on Python$failed" >&2
    exit 1
fi
