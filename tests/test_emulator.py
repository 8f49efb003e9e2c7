"""The emulator finds faults, and the CUDA kernels launch as the docs say."""

import shutil

import pytest
import torch

from regdeep_native import ops, optim
from tools import sanitize

from . import emulator
from .helpers import picture, run_python

SCALES = "tests/test_bilateral.py::test_scales_of_planes_that_stay_in_cache"
BOTH_ORDERS = ["--backend=emulated", "--backend=emulated-reversed"]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("__syncthreads();  // every window has been read", ""),
        ("cells = (kWarp + 2 * ry) * pitch", "cells = (kWarp + 2 * ry - 1) * pitch"),
    ],
    ids=["dropped barrier", "halo one row short"],
)
def test_a_fault_fails_the_parity_tests(tmp_path, right, wrong):
    emulator.load()
    source = shutil.copytree(emulator.ROOT / "csrc", tmp_path / "csrc")
    objects = shutil.copytree(emulator.BUILDS / "plain", tmp_path / "objects")
    kernel = source / "bilateral" / "cuda_forward.cu"
    assert kernel.read_text().count(right) == 1
    kernel.write_text(kernel.read_text().replace(right, wrong))
    library = emulator.build(objects, "-O0", source)
    done = run_python("-m", "pytest", "-x", SCALES, *BOTH_ORDERS, f"--emulator={library}")
    assert done.returncode == 1 and "Tensor-likes are not close" in done.stdout


def test_the_kernels_are_clean_under_address_sanitizer():
    library = emulator.variant("asan")
    options = ["-m", "small", "--capture=no", "--backend=emulated", f"--emulator={library}"]
    done = run_python("-m", "pytest", "-q", *options, **sanitize.environment())
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:5000]


def launches(library, run):
    before = library.emulator_launches()
    run()
    return library.emulator_launches() - before


def test_one_launch_each(emulated):
    assert launches(emulated, lambda: ops.bilateral_scale_space(picture(2, 3, 32, 32), 5, 1)) == 1
    model = torch.randn(20, 30), torch.zeros(30), torch.zeros(20)
    assert launches(emulated, lambda: ops.gibbs_sample(torch.zeros(3, 30), *model, 25)) == 1
    params = [torch.ones(3, requires_grad=True) for _ in range(500)]
    for param in params:
        param.grad = torch.ones(3)
    assert launches(emulated, optim.SGD(params, 0.1, 0.9, pwd_beta=0.5).step) == 1
