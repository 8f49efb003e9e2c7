"""The emulator finds planted faults, and the test device behaves as a GPU does."""

import copy
import pickle
import shutil

import pytest
import torch

from regdeep_native import ops, reference

from ..helpers import close, picture, stored
from ..ops.test_gibbs import check_chain
from ..optim import test_step
from . import library
from .device import AVAILABLE, capturing, emulated_gpu

pytestmark = pytest.mark.skipif(not AVAILABLE, reason="needs the emulator")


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
        "plain + layout.transposed()",
        "plain + layout.transposed() - 1",
        chains,
    ),
}


@pytest.mark.slow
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
        (lambda x: torch.nn.functional.one_hot(x.long(), 3), 3, 0),
        (lambda x: x[[0, 2]], 1, 1),
        (lambda x: x.to("cuda:1"), 1, 0),
        (lambda x: ops.draw_units(x[None]), 2, 0),
    ],
)
def test_launches_and_waits_are_counted(use, launches, waits):
    with emulated_gpu() as counts:
        x = torch.ones(4, device="cuda")
        before = counts()
        use(x)
        assert counts() == (before[0] + launches, before[1] + waits)


def test_there_is_a_second_gpu():
    with emulated_gpu():
        first = torch.ones(3, device="cuda", requires_grad=True)
        second = first.to("cuda:1")
        (second * 2).sum().backward()
        assert first.grad.device.index == 0 and second.new_zeros(1).device.index == 1
        assert [t.device.index for t in torch._foreach_neg([first, second])] == [0, 1]
        with pytest.raises(RuntimeError, match="cuda:1 and cuda:0"):
            second + first.sum()
        with torch.cuda.device(1):
            assert (
                torch.ones(1).cuda().device == torch.ones(1, device="cuda").device == second.device
            )
        assert torch.cuda.current_device() == 0


def test_cuda_can_be_the_default_device():
    with emulated_gpu(), torch.device("cuda"):
        assert torch.arange(3).is_cuda and torch.as_tensor([1]).is_cuda
        assert torch.nn.Linear(2, 2).weight.is_cuda and torch.ones(1, device="cpu").is_cpu
        assert torch.get_default_device() == torch.device("cuda:0")
        with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
            torch.randperm(3, generator=torch.Generator())


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda x: float(x[0]), "wait"),
        (lambda x: x[x > 0], "wait"),
        (lambda x: torch.cuda.synchronize(), "wait"),
        (lambda x: torch.empty(2, pin_memory=True), "pinned"),
        (lambda x: x.new_tensor([1.0]), "copy"),
        (lambda x: x.copy_(torch.ones(4), non_blocking=True), "copy"),
        (lambda x: x + torch.rand(()), "draw on the host"),
        (lambda x: x.normal_(generator=torch.Generator("cuda")), "register_generator_state"),
    ],
)
def test_a_capture_refuses_what_a_graph_cannot_replay(use, cause):
    with emulated_gpu():
        x, registered = torch.ones(4, device="cuda"), torch.Generator("cuda")
        use(x)
        with capturing(registered):
            x.normal_(generator=registered).mul(torch.rand_like(x))
            with pytest.raises(RuntimeError, match=cause):
                use(x)


def test_a_replay_runs_the_launches_and_none_of_the_python():
    with emulated_gpu():
        x, factors = picture(1, 5, 5).cuda(), [3.0, 2.0]
        ops.bilateral_filter(x, 1)
        with capturing() as graph:
            result = ops.bilateral_filter(x + 1, 1) * torch.tensor(factors.pop())
        x.copy_(x.flip(2))
        graph.replay()
        assert torch.equal(result, ops.bilateral_filter(x + 1, 1) * 2) and factors == [3]


def test_a_file_remembers_the_device():
    with emulated_gpu():
        tensors = [torch.ones(2, device=place) for place in ("cpu", "cuda:0", "cuda:1")]
        for restored in (stored(tensors), pickle.loads(pickle.dumps(tensors))):
            assert [t.device for t in restored] == [t.device for t in tensors]
