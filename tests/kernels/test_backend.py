"""The choice of kernels, and what a user is told when CUDA cannot be used."""

import ctypes.util
import importlib
import shutil
from pathlib import Path

import pytest
import torch

from regdeep_native import _C, ops, optim, show_config
from regdeep_native._kernels import _backend

from ..emulator.device import emulated_gpu
from ..helpers import linux, run_python


def test_show_config(capsys, threads):
    threads(1)
    show_config()
    text = capsys.readouterr().out
    assert f"CPU kernels: {_backend.cpu_isa}" in text and "Threads: 1" in text and "CUDA" in text
    assert f"in torch's pool ({_C.thread_pool})" in text and "omp" in _C.thread_pool


def test_a_torch_without_openmp_is_said_to_give_one_thread(capsys, monkeypatch):
    monkeypatch.setattr(_C, "thread_pool", "")
    show_config()
    assert "Threads: 1, because this torch has no OpenMP" in capsys.readouterr().out


SHARING = """
import psutil, torch, regdeep_native
times = lambda: {each.id: each.user_time for each in psutil.Process().threads()}
torch.set_num_threads(3)
x = torch.rand(12, 300, 300).exp()
before = times()
regdeep_native.ops.bilateral_filter(x, 30, 0.1)
after = times()
print(len(after.keys() - before.keys()), sum(after[each] > before.get(each, 0) for each in after))
"""


def test_the_kernels_work_on_the_threads_that_torch_has_started():
    done = run_python("-c", SHARING, OMP_WAIT_POLICY="passive", KMP_BLOCKTIME="0")
    new, busy = map(int, done.stdout.split())
    assert new == 0 and busy >= 3


@linux
@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("omp"), reason="needs LLVM's OpenMP runtime")
def test_a_preloaded_runtime_is_the_one_that_is_shared():
    name = ctypes.util.find_library("omp")
    done = run_python("-m", "tools.check_install", LD_PRELOAD=name, OMP_NUM_THREADS="2")
    assert done.returncode == 0 and f"2, in torch's pool ({name})" in done.stdout


def test_a_checkout_without_a_build_says_what_to_do(tmp_path):
    ignored = shutil.ignore_patterns("_C.*", "__pycache__")
    shutil.copytree(Path(ops.__file__).parents[1], tmp_path / "unbuilt", ignore=ignored)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ImportError, match="pip install -e"):
        patch.syspath_prepend(tmp_path)
        importlib.import_module("unbuilt")


@pytest.mark.slow
@linux
def test_the_instruction_set_can_be_chosen_and_cpu_work_leaves_the_driver_alone():
    script = (
        "import torch, regdeep_native as r; r.ops.bilateral_filter(torch.rand(2, 64, 64));"
        "print(r._kernels._backend.cpu_isa, "
        "len({m.split()[-1] for m in open('/proc/self/maps') if 'omp.so' in m or 'libgomp' in m}))"
    )
    done = run_python("-c", script, REGDEEP_CPU_ISA="Baseline", LD_DEBUG="files")
    assert done.stdout.split() == ["baseline", "1"]
    asked = [line for line in done.stderr.splitlines() if "libcuda.so" in line]
    assert not [line for line in asked if "regdeep_native/_C" in line]


@pytest.mark.slow
def test_an_unknown_instruction_set_is_refused():
    done = run_python("-c", "import regdeep_native", REGDEEP_CPU_ISA="mmx")
    assert "REGDEEP_CPU_ISA must be one that this CPU runs" in done.stderr


def test_a_cpu_only_build_says_what_to_do(monkeypatch):
    monkeypatch.setattr(_C, "cuda_table", 0)
    with pytest.raises(RuntimeError, match=r"no CUDA kernels.*nvcc on PATH"):
        _backend.select(torch.device("cuda", 0))


def test_a_user_of_rocm_is_not_sent_to_nvidia(monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(RuntimeError, match="ROCm") as caught:
        _backend.select(torch.device("cuda", 0))
    show_config()
    assert "NVIDIA" not in str(caught.value) and "ROCm" in capsys.readouterr().out


def test_driver_525_is_too_old_for_a_long_table_of_parameters():
    with emulated_gpu(driver=12000):
        params = [torch.ones(1, device="cuda", requires_grad=True) for _ in range(300)]
        for param in params:
            param.grad = param.detach()
        with pytest.raises(
            RuntimeError, match=r"for CUDA 12\.0\. Update .* to version 530 or later\.$"
        ):
            optim.SGD(params).step()


@pytest.mark.skipif(
    not _C.cuda_table
    or run_python("-Sc", "import ctypes; ctypes.CDLL('libcuda.so.1')").returncode == 0,
    reason="needs a CUDA build and no driver",
)
def test_a_missing_or_old_driver_says_what_to_do(monkeypatch):
    monkeypatch.setattr(_backend, "select", lambda device: _backend.Backend(_C.cuda_table, 1, 0, 0))
    with pytest.raises(RuntimeError, match=r"no NVIDIA driver. Update .* to version 5\d\d"):
        # The default sigma's check needs pinned memory, which a torch without CUDA lacks.
        ops.bilateral_filter(torch.rand(1, 4, 4), sigma_range=0.1)
