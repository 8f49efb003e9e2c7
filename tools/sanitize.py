"""Build the CPU kernels with AddressSanitizer and UBSan, and run their small tests on that build.

Arguments go to pytest. `--hypothesis-profile=long` tries many new random cases.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "sanitize"
FLAGS = "-O0 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


def environment() -> dict[str, str]:
    """What a Python that was built without AddressSanitizer needs to load code built with it."""
    names = (f"-print-file-name={name}" for name in ("libasan.so", "libstdc++.so"))
    paths = [subprocess.check_output(["g++", name], text=True).strip() for name in names]
    return {"LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0"}


def build() -> None:
    settings = [f"build-dir={WORK}", "cmake.build-type=None", "install.strip=false"]
    settings += ["cmake.define.REGDEEP_CUDA=OFF", f"cmake.define.CMAKE_CXX_FLAGS={FLAGS}"]
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*command, *(f"-C{s}" for s in settings), f"-w{WORK}", ROOT], check=True)


def test() -> int:
    """Runs in a Python that has loaded the sanitizer's runtime."""
    import pytest

    name = "regdeep_native._C"
    spec = importlib.util.spec_from_file_location(name, next(WORK.glob("_C.*.so")))
    assert spec and spec.loader
    extension = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    backends = [f"--backend={isa}" for isa in extension.cpu_tables]
    return pytest.main(["-q", "--capture=no", "-m", "small", *backends, *sys.argv[1:]])


if __name__ == "__main__":
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        sys.exit(test())
    build()
    again = [sys.executable, "-m", "tools.sanitize", *sys.argv[1:]]
    os.execve(sys.executable, again, {**os.environ, **environment()})
