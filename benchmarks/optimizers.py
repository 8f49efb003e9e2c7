"""One optimizer step beside torch's fused one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from regdeep_native import optim, reference

from .harness import Case, Peer, Run
from .machine import Machine

Shapes = Sequence[tuple[int, ...]]
THESIS_CNN: Shapes = [(64, 3, 5, 5), (64,), (64, 64, 5, 5), (64,), (10, 4096), (10,)]
OPTIONS: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 1e-3, "momentum": 0.9, "weight_decay": 1e-4},
    "AdamW": {"lr": 1e-4},
}
# Arrays that a step reads, and those of them that it writes.
ARRAYS = {"SGD": (3, 2), "AdamW": (4, 3)}


def step(
    machine: Machine,
    kind: str,
    shapes: Shapes,
    target: float | None,
    bandwidth: float | None = None,
) -> Case:
    def prepare(module: Any, **extra: Any) -> Run:
        seeded = torch.Generator(machine.device).manual_seed(0)
        params: list[Tensor] = []
        for shape in shapes:
            value, grad = (
                torch.randn(shape, generator=seeded, device=machine.device) for _ in "vg"
            )
            params.append(torch.nn.Parameter(value))
            params[-1].grad = grad
        optimizer = getattr(module, kind)(params, **OPTIONS[kind], **extra)
        # Two steps in, so that the outputs compared depend on the state.
        optimizer.step()

        def run() -> list[Tensor]:
            optimizer.step()
            return params

        return run

    decay = {"pwd_beta": 0.99, "pwd_period": 100}
    agree = torch.testing.assert_close
    peers = [
        Peer("torch fused", lambda: prepare(torch.optim, fused=True), target, agree),
        Peer("reference", lambda: prepare(reference, **decay), None, agree),
    ]
    size, (read, written) = 4 * sum(torch.Size(shape).numel() for shape in shapes), ARRAYS[kind]
    moved = (read + written) * size

    def stream(op: Callable[[Tensor, Tensor], Tensor], passes: int) -> Run:
        a, b = torch.rand(2, moved // (4 * passes), device=machine.device)
        return lambda: op(a, b)

    if bandwidth:  # timed in turn with ours, since a shared machine's bandwidth drifts
        peers += [
            Peer("`a += b`, as many bytes", lambda: stream(Tensor.add_, 3), bandwidth, rival=False),
            Peer("copy, as many bytes", lambda: stream(Tensor.copy_, 2), bandwidth, rival=False),
        ]
    floor = functools.partial(machine.streaming_seconds, read * size, moved)
    return Case(prepare(optim, **decay), peers, floor, "bytes")


def rows(machine: Machine) -> dict[str, Callable[[], Case]]:
    m, on_gpu = machine, machine.on_gpu
    millions = 100 if on_gpu else 24
    large, small = (
        [(m.shrunk(1000), m.shrunk(1000))] * m.shrunk(millions),
        [(m.shrunk(4096),)] * 500,
    )
    return {
        "sgd-500": lambda: step(m, "SGD", small, 2 if on_gpu else 3),
        "sgd-cnn": lambda: step(
            m, "SGD", [(m.shrunk(n), *rest) for n, *rest in THESIS_CNN], None if on_gpu else 1.5
        ),
        f"sgd-{millions}m": lambda: step(m, "SGD", large, 1, bandwidth=0.9),
        "adamw-500": lambda: step(m, "AdamW", small, 2),
        f"adamw-{millions}m": lambda: step(m, "AdamW", large, 1),
    }
