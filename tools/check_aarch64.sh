#!/usr/bin/env bash
# Cross-compiles the CPU kernels for aarch64, and checks each against its reference under QEMU.
# Needs Debian 12 with g++-aarch64-linux-gnu, qemu-user and mmdebstrap, and `make build` first.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/aarch64 root=$PWD/build/aarch64/root
export PATH=$PWD/.venv/bin:$PATH

if [ ! -d "$root" ]; then
  mkdir -p "$work"
  mmdebstrap --variant=extract --architectures=arm64 \
    --include=python3,libpython3-dev,libstdc++6 bookworm "$root"
  # The oldest torch that the package supports. Its aarch64 wheel has no CUDA libraries.
  pip install --quiet --target "$work/site" --platform manylinux_2_28_aarch64 --no-deps \
    --platform manylinux2014_aarch64 --python-version 3.11 --only-binary :all: \
    torch==2.8.0 numpy psutil tqdm typing-extensions sympy mpmath networkx jinja2 markupsafe filelock fsspec
fi

cmake -G Ninja -B "$work/cmake" -DCMAKE_BUILD_TYPE=Release -DREGDEEP_CUDA=OFF -DREGDEEP_STRICT=ON \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DCMAKE_CROSSCOMPILING_EMULATOR="qemu-aarch64;-L;$root" -DCMAKE_POLICY_DEFAULT_CMP0190=NEW \
  -DPython_EXECUTABLE="$root/usr/bin/python3.11" -DPython_INCLUDE_DIR="$root/usr/include/python3.11" \
  -DPYBIND11_USE_CROSSCOMPILING=ON -DPYTHON_MODULE_EXTENSION=.so -DPYTHON_IS_DEBUG=OFF \
  -DPYTHON_MODULE_DEBUG_POSTFIX= -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
cmake --build "$work/cmake"
rm -rf "$work/site/regdeep_native"
cp -r regdeep_native "$work/site/"
cp "$work"/cmake/_C*.so "$work/site/regdeep_native/_C.so"
PYTHONPATH=$work/site qemu-aarch64 -L "$root" "$root/usr/bin/python3.11" tools/check_install.py
