"""Builds and loads the emulator: the .cu files, compiled for the CPU. It needs no torch."""

import ctypes
import functools
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILDS = ROOT / "build" / "emulator"
VARIANTS = {"plain": "", "asan": "-O0 -fsanitize=address"}
# Block after block; interleaved in a random order; or only counted.
SCHEDULES = ("in order", "shuffled", "skipped")


def build(out, extra, source=ROOT / "csrc"):
    makefile = Path(__file__).with_name("Makefile")
    out.mkdir(parents=True, exist_ok=True)
    # The lock keeps two test processes from building at once.
    command = ["flock", out, "make", "-s", f"-j{os.cpu_count()}", "-f", makefile]
    subprocess.run([*command, f"OUT={out}", f"SOURCE={source}", f"EXTRA={extra}"], check=True)
    return out / "emulator.so"


def variant(name):
    return build(BUILDS / name, VARIANTS[name])


@functools.cache
def load(path=None):
    library = ctypes.CDLL(str(path or variant("plain")))
    library.emulator_table.restype = ctypes.c_size_t
    library.emulator_launches.restype = ctypes.c_int64
    return library


if __name__ == "__main__":
    variant("plain")
