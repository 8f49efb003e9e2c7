#!/usr/bin/env bash
# Cross-compiles the CPU kernels for aarch64, and checks each against its reference under QEMU.
# Any arguments go to pytest, which then runs too. With CXX=clang++ these are the kernels of a Mac.
# Needs Debian 12 with g++-aarch64-linux-gnu, qemu-user and mmdebstrap, and `make build` first.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/aarch64 root=$PWD/build/aarch64/root compiler=${CXX:-aarch64-linux-gnu-g++}
export PATH=$PWD/.venv/bin:$PATH

if [ ! -d "$root" ]; then
  mkdir -p "$work"
  mmdebstrap --variant=extract --architectures=arm64 \
    --include=python3,libpython3-dev,libstdc++6 bookworm "$root"
fi
if [ ! -d "$work/site" ]; then
  # The oldest torch that the package supports. Its libgomp has a name of its own.
  pip install --quiet --target "$work/site" --platform manylinux_2_28_aarch64 --no-deps \
    --platform manylinux2014_aarch64 --python-version 3.11 --only-binary :all: \
    torch==2.8.0 numpy psutil tqdm typing-extensions sympy mpmath networkx jinja2 markupsafe filelock \
    fsspec pytest iniconfig packaging pluggy pygments hypothesis sortedcontainers
fi

objects=$work/$(basename "$compiler")
cmake -G Ninja -B "$objects" -DCMAKE_BUILD_TYPE=Release -DREGDEEP_CUDA=OFF -DREGDEEP_STRICT=ON \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER="$compiler" -DCMAKE_CXX_COMPILER_TARGET=aarch64-linux-gnu \
  -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" -DCMAKE_STRIP= \
  -DPython_INCLUDE_DIR="$root/usr/include/python3.11" -DPYTHON_MODULE_EXTENSION=.so \
  -DPYTHON_IS_DEBUG=OFF -DPYTHON_MODULE_DEBUG_POSTFIX= -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
cmake --build "$objects"

rm -rf "$work/run" && mkdir "$work/run"
cp -r regdeep_native benchmarks examples tests tools pyproject.toml "$work/run"
cp "$objects/_C.so" "$work/run/regdeep_native/"
cd "$work/run"
emulated() { PYTHONPATH=$work/site qemu-aarch64 -L "$root" "$root/usr/bin/python3.11" "$@"; }
emulated -m tools.check_install
if [ $# -gt 0 ]; then emulated -m pytest "$@"; fi
