"""The build's choice of compiler and GPU architectures, and its refusals."""

import os
import shutil
import subprocess
import sys

import pytest

from ..helpers import ROOT, checkout, linux

pytestmark = [linux, checkout]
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


GOOD, OLD = "echo 'release 12.8, compute_90'", "echo 'release 11.8, V11.8.89'"
BROKEN = "echo 'error: unsupported \"GNU\" version; stop' >&2; exit 1"
NAMING_CUDA = ("CUDA_HOME", "CUDA_PATH", "CUDACXX", "TORCH_CUDA_ARCH_LIST")
PLAIN = {name: value for name, value in os.environ.items() if name not in NAMING_CUDA}


def find_nvcc(root, toolkits, has_gpu=False, option="AUTO", **env):
    """Runs the search on a machine that has only `toolkits`. Returns its status and message."""
    for folder, script in toolkits.items():
        (root / folder / "bin").mkdir(parents=True)
        program(root / folder / "bin", "nvcc", script)
    program(root, "nvidia-smi", "echo 9.0" if has_gpu else "exit 9")
    command = [CMAKE, f"-DCMAKE_FIND_ROOT_PATH={root}", "-DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=ONLY"]
    command += [f"-DREGDEEP_CUDA={option}", "-P", ROOT / "cmake" / "Nvcc.cmake"]
    env = {**PLAIN, "PATH": f"{root}:/on_path/bin", **env}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return done.returncode, " ".join(done.stderr.split())


@pytest.mark.parametrize(
    ("toolkits", "env"),
    [
        (["named", "on_path", "usr/local/cuda"], {"CUDA_HOME": "/named"}),
        (["named", "on_path"], {"CUDA_PATH": "/named"}),
        (["on_path", "usr/local/cuda"], {"CUDA_HOME": "/only_a_runtime"}),
        (["usr/local/cuda"], {}),
    ],
)
def test_the_first_toolkit_is_taken_in_torchs_order(tmp_path, toolkits, env):
    found = find_nvcc(tmp_path, dict.fromkeys(toolkits, GOOD), **env)
    assert found == (0, str(tmp_path / toolkits[0] / "bin" / "nvcc"))


@pytest.mark.parametrize(
    ("nvcc", "machine", "stops", "message"),
    [
        (None, {}, False, "nvcc was not in CUDA_HOME, on PATH"),
        (None, {"has_gpu": True}, False, "nvcc was not in"),
        (None, {"CUDA_HOME": "/wrong"}, True, "CUDA_HOME is set to /wrong, but nvcc was not"),
        (None, {"TORCH_CUDA_ARCH_LIST": "9.0"}, True, "TORCH_CUDA_ARCH_LIST is set"),
        (None, {"option": "ON"}, True, "were asked for, but nvcc was not"),
        (OLD, {}, False, "nvcc 11.8 is older than 12.1"),
        (OLD, {"has_gpu": True}, True, "GPU and a CUDA toolkit, but nvcc 11.8 is older"),
        (BROKEN, {"has_gpu": True}, True, "unsupported GNU version"),
    ],
)
def test_a_build_that_was_meant_to_have_cuda_stops_without_it(
    tmp_path, nvcc, machine, stops, message
):
    status, text = find_nvcc(tmp_path, {"on_path": nvcc} if nvcc else {}, **machine)
    assert bool(status) == stops == ("REGDEEP_CUDA=OFF" in text) and message in text


@pytest.mark.slow
def test_a_cpu_build_keeps_the_reason(tmp_path):
    program(tmp_path, "nvcc", BROKEN)
    program(tmp_path, "nvidia-smi", "exit 9")
    command = [CMAKE, "-GNinja", f"-S{ROOT}", f"-B{tmp_path / 'build'}"]
    command += [f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    command += [f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(command, check=True, env={**PLAIN, "PATH": f"{tmp_path}:{PLAIN['PATH']}"})
    rules = (tmp_path / "build" / "build.ninja").read_text()
    assert "unsupported GNU version" in rules and "REGDEEP_WITH_CUDA" not in rules


def windows_compiler(root, programs, **env):
    """Runs the choice on a machine that has only `programs`. Returns its status and message."""
    for name in programs:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        program(root, name, "")
    command = [
        CMAKE,
        f"-DCMAKE_PREFIX_PATH={root / 'site'}",
        "-P",
        ROOT / "cmake" / "Windows.cmake",
    ]
    done = subprocess.run(command, env={"PATH": str(root), **env}, capture_output=True, text=True)
    return done.returncode, " ".join(done.stderr.split())


@pytest.mark.parametrize(
    ("programs", "env", "chosen"),
    [
        (["cl", "clang++", "site/ziglang/zig"], {}, "Zig.cmake"),
        (["cl", "clang++"], {}, "clang++"),
        (["site/ziglang/zig"], {"CXX": "C:/LLVM/bin/clang++.exe"}, "clang++.exe"),
    ],
)
def test_windows_takes_a_clang(tmp_path, programs, env, chosen):
    status, text = windows_compiler(tmp_path, programs, **env)
    assert status == 0 and text.endswith(chosen)


@pytest.mark.parametrize("env", [{}, {"CXX": "cl"}, {"CXX": r"C:\VC\cl.exe"}, {"CXX": "clang-cl"}])
def test_windows_with_msvc_alone_is_told_what_to_install(tmp_path, env):
    status, text = windows_compiler(tmp_path, ["cl"], **env)
    assert status and "cannot be built with MSVC" in text and "pip install ziglang" in text
