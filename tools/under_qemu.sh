#!/usr/bin/env bash
# Runs pytest on an emulated aarch64 processor. It needs Debian 12 with qemu-user-static, and downloads about 3 GB.
#
#   tools/under_qemu.sh PYTHON ARGUMENT...    PYTHON is any interpreter that has pip
set -euo pipefail
cd "$(dirname "$0")/.."

python=$1 root=$PWD/.pythons/aarch64
shift

fetch_system() {
    local apt=$root/apt
    mkdir -p "$apt/lists/partial" "$apt/archives/partial" && touch "$apt/status"
    local own=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$apt"
        -o Dir::State::lists="$apt/lists" -o Dir::State::status="$apt/status")
    apt-get "${own[@]}" update
    apt-get "${own[@]}" install --yes --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
    find "$root" -type l -lname '/*' -exec sh -c 'ln -sfn "$0$(readlink "$1")" "$1"' "$root" {} \;
}

fetch_packages() {
    "$python" -m pip install --quiet --no-compile --upgrade --target "$root/site" --python-version 3.11 \
        --only-binary :all: --platform=manylinux{2014,_2_{17..28}}_aarch64 \
        torch==2.13.0 llvmlite numpy platformdirs rich safetensors pytest hypothesis transformers
}

# PyTorch crashes at import if these describe the host. qemu looks under the root first.
describe_processor() {
    local registers=$root/sys/devices/system/cpu/cpu0/regs/identification
    mkdir -p "$root/proc" "$registers"
    echo 0x00000000414fd0c1 >"$registers/midr_el1"
    for ((core = 0; core < $(nproc --all); core++)); do
        printf '%s\t: %s\n' processor $core Features "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimddp i8mm bf16" \
            "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x3 "CPU part" 0xd0c "CPU revision" 1
        echo
    done >"$root/proc/cpuinfo"
}

if ! command -v qemu-aarch64-static >/dev/null; then
    echo "qemu-aarch64-static is needed: apt-get install qemu-user-static" >&2
    exit 1
fi
if [[ ! -e $root/.installed ]]; then
    fetch_system
    fetch_packages
    touch "$root/.installed"
fi
describe_processor
PYTHONHOME=$root/usr PYTHONPATH=src:$root/site OMP_WAIT_POLICY=PASSIVE \
    qemu-aarch64-static -cpu max,sve=off,sme=off -L "$root" "$root/usr/bin/python3.11" -m pytest "$@"
