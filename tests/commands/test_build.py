"""The build's choice of GPU architectures, and what it does with an nvcc that cannot build."""

import os
import shutil
import subprocess
import sys

import pytest

from ..helpers import ROOT

pybind11 = pytest.importorskip("pybind11")
CMAKE = shutil.which("cmake")
NVCC_12_6, NVCC_13 = "50;60;70;75;80;86;89;90", "75;80;86;89;90;100;120;121"


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("known", "wanted", "torch_list", "present", "expected"),
    [
        (NVCC_13, "", "", None, "75-virtual"),
        (NVCC_13, "", "", "8.6\n9.0\n8.6", "86-real;90-real"),
        (NVCC_13, "", "8.0 8.6+PTX", "9.0", "80-real;86-real;86-virtual"),
        (NVCC_13, "", "6.0;7.0;9.0a;Ada", None, "90-real;89-real;89-virtual"),
        (NVCC_12_6, "", "", "12.0", "90-virtual"),
        (NVCC_12_6, "release", "", None, "75-real;80-real;86-real;89-real;90-real;90-virtual"),
        (NVCC_13, "90-real;120", "8.0", None, "90-real;120"),
    ],
)
def test_architectures(tmp_path, known, wanted, torch_list, present, expected):
    program(tmp_path, "nvidia-smi", "exit 9" if present is None else f"echo '{present}'")
    script = ROOT / "cmake" / "Architectures.cmake"
    env = {**os.environ, "TORCH_CUDA_ARCH_LIST": torch_list}
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    command = [CMAKE, f"-DKNOWN={known}", f"-DWANTED={wanted}", "-P", script]
    assert (
        subprocess.run(command, env=env, capture_output=True, text=True).stderr.strip() == expected
    )


@pytest.mark.parametrize(
    ("nvcc", "reason"),
    [
        ("echo 'release 11.8, V11.8.89'", "nvcc 11.8 is older than 12.1"),
        ("echo 'error: unsupported \"GNU\" version; stop' >&2; exit 1", "unsupported GNU version"),
    ],
)
def test_an_nvcc_that_cannot_build(tmp_path, nvcc, reason):
    program(tmp_path, "nvcc", nvcc)
    command = [CMAKE, "-GNinja", f"-S{ROOT}", f"-B{tmp_path / 'build'}"]
    command += [
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    options = {"env": {**os.environ, "CUDACXX": str(tmp_path / "nvcc")}, "text": True}
    subprocess.run(command, check=True, **options)
    rules = (tmp_path / "build" / "build.ninja").read_text()
    assert reason in rules and "REGDEEP_WITH_CUDA" not in rules
    forced = subprocess.run([*command, "-DREGDEEP_CUDA=ON"], capture_output=True, **options)
    assert forced.returncode and reason in " ".join(forced.stderr.split())


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_other_systems_are_refused_at_once(tmp_path, system):
    script = tmp_path / "host.cmake"
    script.write_text(f'set(CMAKE_HOST_SYSTEM_NAME {system})\ninclude("{ROOT}/CMakeLists.txt")\n')
    done = subprocess.run([CMAKE, "-P", script], capture_output=True, text=True)
    assert done.returncode and f"only on Linux, and this is {system}" in " ".join(
        done.stderr.split()
    )
