"""Time and memory of each op at its usual size and at ten times that, on the CPU under Linux."""

import argparse
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional as F

from regdeep_native import dictionary, ops, optim, rbm

from .harness import Run, seconds
from .machine import Machine

CPU = torch.device("cpu")


def _digits(machine: Machine, count: int) -> torch.Tensor:
    return machine.digits[torch.arange(count) % len(machine.digits)]


def scale_space(machine: Machine, count: int) -> Run:
    x = machine.images(count, 32, 32)
    return lambda: ops.bilateral_scale_space(x)


def backward(machine: Machine, count: int) -> Run:
    x = machine.images(1, count, 1024).requires_grad_()
    return lambda: torch.autograd.grad(ops.bilateral_filter(x).sum(), x)


def any_sigma(machine: Machine, count: int) -> Run:
    x = machine.images(1, count, 1024).requires_grad_()
    return lambda: torch.autograd.grad(ops.fast_bilateral_filter(x).sum(), x)


def gibbs(machine: Machine, count: int) -> Run:
    model = rbm.RBM(784, 500).fit(machine.digits, 1, progress=False)
    x = _digits(machine, count)
    return lambda: model.gibbs(x, 10)


def rbm_fit(machine: Machine, count: int) -> Run:
    x = _digits(machine, count)
    return lambda: rbm.RBM(784, 500).fit(x, 1, progress=False)


def step(machine: Machine, count: int) -> Run:
    params = [torch.rand(100_000, requires_grad=True) for _ in range(count)]
    for param in params:
        param.grad = torch.rand_like(param)
    return optim.AdamW(params).step


def coding(code: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Callable[..., Run]:
    def prepare(machine: Machine, count: int) -> Run:
        x, atoms = F.normalize(_digits(machine, count)), F.normalize(machine.digits[-256:])
        return lambda: code(x, atoms)

    return prepare


def mod_fit(machine: Machine, count: int) -> Run:
    x = _digits(machine, count)
    return lambda: dictionary.MOD(256, 10, iterations=2).fit(x, progress=False)


WORK: dict[str, tuple[Callable[[Machine, int], Run], int, str]] = {
    "Scale space": (scale_space, 256, "images"),
    "Filter and backward": (backward, 512, "rows of pixels"),
    "Lattice and backward": (any_sigma, 512, "rows of pixels"),
    "Gibbs chain": (gibbs, 1000, "chains"),
    "RBM.fit": (rbm_fit, 6000, "samples"),
    "AdamW.step": (step, 50, "tensors"),
    "OMP": (coding(lambda x, d: ops.omp(x, d, 10)), 10_000, "signals"),
    "Lasso": (coding(lambda x, d: ops.lasso(x, d, 0.1)), 10_000, "signals"),
    "Group lasso": (coding(lambda x, d: ops.group_lasso(x, d, 8, 0.1)), 300, "signals"),
    "MOD.fit": (mod_fit, 10_000, "samples"),
}


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def measure(name: str, factor: int, data: Path | None) -> tuple[float, float]:
    """Milliseconds, and the megabytes that a call needs at its peak, its result included."""
    torch.set_num_threads(2)
    run = WORK[name][0](Machine(CPU, data), factor * WORK[name][1])
    run()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _megabytes("VmRSS")
    best = min(seconds(run, CPU) for _ in range(3))
    return 1e3 * best, _megabytes("VmHWM") - before


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="as in `python -m benchmarks`")
    parser.add_argument("--only", choices=WORK, help="one row")
    args = parser.parse_args(argv)
    if sys.platform != "linux":
        parser.error("this needs Linux, which alone can reset a process's peak of memory")
    print("| Work | Usual size | ms | at 10× | Ratio | MB | at 10× |\n|---|---|" + "--:|" * 5)
    # The worker returns freed memory to the system at once, so that its size follows what is held.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with multiprocessing.get_context("spawn").Pool(1) as worker:
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
        for name in [args.only] if args.only else WORK:
            small, large = (worker.apply(measure, (name, n, args.data)) for n in (1, 10))
            print(
                f"| {name} | {WORK[name][1]:,} {WORK[name][2]} | {small[0]:,.1f} | {large[0]:,.0f} "
                f"| {large[0] / small[0]:.1f} | {small[1]:.0f} | {large[1]:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
