#!/usr/bin/env bash
# Runs Python for Windows under Wine. It needs Debian on x86-64, and micromamba, and downloads about 1 GB.
#
#   tools/under_wine.sh PYTHON ARGUMENT...    PYTHON is any interpreter that has pip
set -euo pipefail
cd "$(dirname "$0")/.."

python=$1 root=$PWD/.pythons/windows
shift

# Microsoft's own C and C++ runtimes come with conda-forge's Python, and Wine's stand-ins must give way to them.
runtimes=ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,concrt140
export WINEPREFIX=$root/wine WINEDEBUG=${WINEDEBUG:--all} WINEDLLOVERRIDES="mscoree,mshtml=;$runtimes=n,b"
export WINEPATH="Z:$root/python/Library/bin"

fetch_wine() {
    local as_root=
    ((EUID)) && as_root=sudo
    $as_root apt-get -qq update
    $as_root apt-get -qq install --yes --no-install-recommends wine wine64 binutils-mingw-w64-x86-64 >/dev/null
}

fetch_python() {
    rm -rf "$root"
    micromamba create --quiet --yes --prefix "$root/python" --platform win-64 --override-channels --channel conda-forge \
        python=3.11
    # pip reads each package's conditions for Linux, so their dependencies are named here.
    "$python" -m pip install --quiet --no-deps --upgrade --target "$root/python/Lib/site-packages" \
        --python-version 3.11 --only-binary :all: --platform win_amd64 torch==2.13.0
    "$python" -m pip install --quiet --upgrade --target "$root/python/Lib/site-packages" \
        --python-version 3.11 --only-binary :all: --platform win_amd64 \
        filelock fsspec jinja2 networkx sympy typing-extensions colorama \
        llvmlite numpy platformdirs rich safetensors pytest pytest-xdist expecttest hypothesis transformers
    winecfg -v win10 2>/dev/null
    # Packages written in Rust take random numbers from a DLL that Wine 8 lacks. This one forwards to the older function.
    printf 'EXPORTS\nProcessPrng=advapi32.SystemFunction036\n' >"$root/forward.def"
    x86_64-w64-mingw32-ld --shared --entry 0 -o "$root/python/bcryptprimitives.dll" "$root/forward.def"
}

{ command -v wine && command -v x86_64-w64-mingw32-ld; } >/dev/null || fetch_wine
if [[ ! -e $root/.installed ]]; then
    fetch_python
    touch "$root/.installed"
fi
# Intel's OpenMP asks for the processor's topology in a way that Wine lacks. Wine's console needs real files.
PYTHONDONTWRITEBYTECODE='' KMP_AFFINITY=disabled OMP_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE PYTHONPATH="Z:$PWD/src" \
    wine "$root/python/python.exe" "$@" </dev/null 2>&1 | cat
