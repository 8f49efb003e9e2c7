"""What can be counted without a GPU: launches, waits and instructions."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from regdeep_native import ops, rbm
from tools import instructions, launches

from ..emulator.device import emulated_gpu

pytest.importorskip("sklearn")

# With the launch that draws the random key.
EXACT = {
    "bilateral-256": 1,
    "bilateral-cifar": 2,
    "gibbs-100": 4,
    "gibbs-4096": 107,
    "gibbs-cd1": 6,
    "gibbs-pcd": 7,
    "sgd-500": 1,
    "adamw-500": 3,
}


def test_the_benchmark_rows():
    rows = list(EXACT | launches.TARGETS)
    for row, found in zip(rows, launches.counts(rows, peers=False), strict=True):
        ours, target = found["ours"], launches.TARGETS.get(row, launches.Cost(EXACT.get(row), 0))
        assert ours.launches <= (target.launches or ours.launches), row
        assert ours.waits <= target.waits, row
        assert ours.launches == EXACT.get(row, ours.launches), row


@pytest.mark.slow
def test_a_missed_target_is_marked(capsys, monkeypatch, threads):
    monkeypatch.setitem(launches.TARGETS, "gibbs-cd1", launches.Cost(5, 0, 1e9))
    launches.main(["gibbs-cd1"])
    row = capsys.readouterr().out.splitlines()[-1]
    assert "| 6 (5, MISSED) | 0 (0) |" in row and "| eager | 16 | 0 |" in row
    assert row.count("MISSED") == 1


def cost_of_fit(model, data, *args, **options):
    with emulated_gpu("skipped") as counts:
        model, data = model.cuda(), data()
        before = counts()
        model.fit(data, *args, **options, progress=False)
        return [after - start for after, start in zip(counts(), before, strict=True)]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("eigen", [False, True])
def test_each_further_batch_of_fit(persistent, center, eigen):
    options = {"persistent": persistent, "center": center, "momentum": 0.5, "sparsity_target": 0.1}
    options["average"] = False  # which takes one more launch in ten batches
    costs = [
        cost_of_fit(
            rbm.EigenRBM(torch.rand(2, 4), 3) if eigen else rbm.RBM(4, 3),
            lambda n=batches: torch.rand(2 * n, 4).cuda(), 1, 2, **options,
        )
        for batches in (50, 150)
    ]  # fmt: skip
    assert [b - a for a, b in zip(*costs, strict=True)] == [100 * (5 + center + 2 * eigen), 0]


DATA = {
    "on the GPU": lambda: torch.rand(40, 4).cuda(),
    "bytes on the GPU": lambda: torch.ones(40, 4, dtype=torch.uint8).cuda(),
    "NumPy": lambda: torch.rand(40, 4).numpy(),
    "a loader": lambda: DataLoader(torch.rand(40, 4), 2),
    "batches on the GPU": lambda: torch.rand(40, 4).cuda().split(2),
}


@pytest.mark.parametrize("name", DATA)
def test_short_epochs_wait_once_in_a_hundred_batches(name):
    count, waits = cost_of_fit(rbm.RBM(4, 3), DATA[name], 20, 2, center=False)
    assert waits <= 400 / 100 and count <= 400 * 8.5


def test_small_planes_take_all_scales_in_one_launch():
    with emulated_gpu() as counts:
        x = torch.rand(2, 3, 32, 32, device="cuda")
        before = counts()[0]
        ops.bilateral_scale_space(x, (1, 2, 3, 4), 1)
        assert counts()[0] - before == 1


def test_instructions():
    # A torch for CUDA 13 brings this package without the tool.
    folder = Path(next(iter(pytest.importorskip("nvidia.cu13").__path__)))
    if not (folder / "bin" / "cuobjdump").exists():
        pytest.skip("needs nvidia-cuda-cuobjdump")
    if not instructions.kernels():
        pytest.skip("needs a build for sm_90")
    for name, loop in instructions.LOOPS.items():
        assert 1 < instructions.cost(loop) <= loop.target, name
    for name, (pattern, most) in instructions.REGISTERS.items():
        assert instructions.registers(pattern) <= most, name
    wide, narrow = instructions.optimizer_loops()
    # Three tables, four dtypes, and the modes of decay, SGD and AdamW. The last two also have both
    # 16-bit dtypes without master weights.
    assert (wide, narrow) == (3 * (4 * (2 + 3 + 3) + 2 * (3 + 3)), 0)
