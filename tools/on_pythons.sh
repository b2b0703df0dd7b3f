#!/usr/bin/env bash
# Runs tests on several versions of CPython, in environments that it makes under .pythons/.
#
#   tools/on_pythons.sh decoder "3.11 3.15"                  the decoder's tests, on bare interpreters
#   tools/on_pythons.sh interpreter "3.11 3.15" ARGUMENT...  pytest, with any PyTorch
#   tools/on_pythons.sh latest 3.15 ARGUMENT...              pytest, with the newest PyTorch on PyPI
#   tools/on_pythons.sh release 3.11 2.14 ARGUMENT...        pytest, with that release of PyTorch from PyPI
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

# uv shares PyTorch's gigabytes between environments, and reads none of pip's settings, which may pin or prefer a release.
run_uv() {
    local own=$environments/uv python=$1
    shift
    if command -v uv >/dev/null; then
        uv --quiet "$@"
        return
    fi
    if [[ ! -x $own/bin/uv ]]; then
        "$python" -m venv --clear "$own" && "$own/bin/python" -m pip install --quiet uv || return
    fi
    "$own/bin/uv" --quiet "$@"
}

# PyTorch comes first, by itself, so that no other package's requirements can hold it back.
pypi_environment() {
    local version=$1 folder=$2 requirement=$3 python torch
    echo "Taking $requirement for Python $version from PyPI, which may download several GB." >&2
    python=$(find_python "$version") && "$python" -m venv --clear --without-pip "$folder" &&
        run_uv "$python" pip install --python "$folder/bin/python" --refresh-package torch "$requirement" &&
        torch=$("$folder/bin/python" -c "from importlib.metadata import version; print(version('torch'))") &&
        run_uv "$python" pip install --python "$folder/bin/python" "torch==$torch" --editable '.[dev]'
}

# PyPI's PyTorch for Linux brings gigabytes of CUDA libraries, so a CPU build from conda-forge comes first.
any_environment() {
    local version=$1 folder=$2
    if command -v micromamba >/dev/null &&
        conda_environment "$folder" "python=$version" pip "pytorch>=2.13=cpu*" 2>/dev/null; then
        "$folder/bin/python" -m pip install --quiet --editable '.[dev]'
    else
        pypi_environment "$version" "$folder" torch
    fi
}

run_pytest() {
    local python=$1/bin/python
    shift
    "$python" -c "import torch; print('PyTorch', torch.__version__)" && OMP_WAIT_POLICY=PASSIVE "$python" -m pytest "$@"
}

test_decoder() {
    local python
    python=$(find_python "$1") && "$python" -I -S tests/frontend/bytecode/test_decoder.py
}

test_interpreter() {
    local version=$1 folder=$environments/torch-$1
    shift
    if [[ ! $folder/.installed -nt pyproject.toml ]]; then
        any_environment "$version" "$folder" && touch "$folder/.installed" || return
    fi
    run_pytest "$folder" "$@"
}

test_latest() {
    local version=$1 folder=$environments/latest-$1
    shift
    pypi_environment "$version" "$folder" torch && run_pytest "$folder" "$@"
}

test_release() {
    local version=$1 release=$2 folder=$environments/torch-$2-$1
    shift 2
    pypi_environment "$version" "$folder" "torch==$release.*" && run_pytest "$folder" "$@"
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
