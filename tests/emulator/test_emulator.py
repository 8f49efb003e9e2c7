"""The emulator finds planted faults, and the test device behaves as a GPU does."""

import copy
import shutil

import pytest
import torch

from regdeep_native import ops, reference

from ..helpers import close, picture
from ..ops.test_gibbs import check_chain
from ..optim import test_step
from . import library
from .device import emulated_gpu


def scales():
    x = picture(2, 32, 32)
    close(ops.bilateral_scale_space(x.cuda(), 3, 2), reference.bilateral_scale_space(x, 3, 2), 1e-5)


def codes():
    x, atoms = torch.randn(2, 40, 20).double()
    close(ops.omp(x.cuda(), atoms.cuda(), 3), reference.omp(x, atoms, 3), 1e-9)


def decay():
    params = test_step.parameters([(1024,)] * 12, device="cuda")
    test_step.check(params, "SGD", {"pwd_beta": 0.5, "pwd_period": 2})


def chains():
    check_chain(torch.device("cuda"), 3, 200, 150)


FAULTS = {
    "dropped barrier": (
        "bilateral/cuda_forward.cu",
        "__syncthreads();  // every window has been read",
        "",
        scales,
    ),
    "halo one row short": (
        "bilateral/cuda_forward.cu",
        "i < patch.lines * pitch",
        "i < (patch.lines - 1) * pitch",
        scales,
    ),
    "wrong shuffle mask": (
        "sparse/cuda.cu",
        "(kWholeWarp, found.value, gap)",
        "(0xffff, found.value, gap)",
        codes,
    ),
    "race between blocks on the clock": (
        "pwd/cuda.cu",
        "atomicAdd(reinterpret_cast<unsigned long long*>(step.clock + 1), 1ull) ==",
        "blockIdx.x ==",
        decay,
    ),
    "misaligned vector load": (
        "gibbs/cuda_chain.cu",
        "plain + room.transposed()",
        "plain + room.transposed() - 1",
        chains,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, name):
    file, right, wrong, check = FAULTS[name]
    with emulated_gpu("shuffled"):
        check()
    source = shutil.copytree(library.ROOT / "csrc", tmp_path / "csrc")
    objects = shutil.copytree(library.BUILDS / "plain", tmp_path / "objects")
    text = (source / file).read_text()
    assert text.count(right) == 1
    (source / file).write_text(text.replace(right, wrong))
    faulty = library.build(objects, "-O0", source)
    symptoms = "not close|outside its mask|does not name the lanes|misaligned"
    with (
        pytest.raises((AssertionError, RuntimeError), match=symptoms),
        emulated_gpu("shuffled", faulty),
    ):
        check()


def test_tensors_keep_their_device_and_refuse_to_mix():
    with emulated_gpu():
        model, host = torch.nn.Linear(3, 2).cuda(), torch.ones(3, requires_grad=True)
        model(host.cuda()).sum().backward()
        assert copy.deepcopy(model).weight.is_cuda and model.weight.grad[0].is_cuda
        assert host.grad.is_cpu and (model.bias * torch.tensor(2.0)).is_cuda
        with pytest.raises(RuntimeError, match="same device"):
            model(host)
        with pytest.raises(TypeError, match="to numpy"):
            model.bias.detach().numpy()
    assert not torch.ones(1).is_cuda and torch.Generator is torch._C.Generator


@pytest.mark.parametrize(
    ("use", "launches", "waits"),
    [
        (lambda x: x[1:].view(-1, 1).new_empty(5), 0, 0),
        (lambda x: (x + 1).sum(), 2, 0),
        (lambda x: float(x.sum()), 1, 1),
        (lambda x: x.tolist(), 1, 1),
        (lambda x: x[x > 0], 2, 1),
        (lambda x: torch.ones(2).to(x.device), 1, 1),
        (lambda x: torch.ones(2).to(x.device, non_blocking=True), 1, 0),
        (lambda x: ops.draw_units(x[None]), 2, 0),
    ],
)
def test_launches_and_waits_are_counted(use, launches, waits):
    with emulated_gpu() as counts:
        x = torch.ones(4, device="cuda")
        before = counts()
        use(x)
        assert counts() == (before[0] + launches, before[1] + waits)
