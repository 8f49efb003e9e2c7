"""Trains all layers of a network together, by back-propagation through their codes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm

from .._utils.checks import math_dtype
from .._utils.devices import send
from ._layer import Learned
from ._ridge import Ridge
from ._samples import Samples, unit_rows

_RISING = 0.15  # the share of the steps in which the learning rate rises
_FEWEST_FOR_A_MEAN = 16


class Schedule(NamedTuple):
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    smoothing: float
    dropout: float


class Trainee:
    """A built-in layer, with copies of its buffers that take gradients."""

    def __init__(self, layer: Learned, last: bool, dropout: float) -> None:
        self.layer, self.last, self.dropout = layer, last, dropout * last
        buffers = {name: getattr(layer, name) for name in ("atoms", "classifier")[: 1 + last]
                   if hasattr(layer, name)}  # fmt: skip
        self.free = {
            name: value.to(math_dtype(value.dtype), copy=True).requires_grad_()
            for name, value in buffers.items()
        }
        # Longer atoms would evade the penalty, so only their directions are trained.
        self.lengths = self.free["atoms"].detach().flatten(1).norm(dim=1, keepdim=True)

    def parameters(self) -> list[Tensor]:
        return list(self.free.values())

    def values(self) -> dict[str, Tensor]:
        atoms = self.free["atoms"]
        rows = atoms.abs() if self.layer._nonnegative_atoms else atoms
        return self.free | {"atoms": (unit_rows(rows.flatten(1)) * self.lengths).view_as(atoms)}

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        values = self.values()
        x = _dropped(x.to(values["atoms"].dtype), self.dropout, generator)
        return (self.layer._traced_scores if self.last else self.layer._traced_codes)(x, **values)

    def commit(self) -> None:
        for name, value in self.values().items():
            setattr(self.layer, name, value.detach().to(getattr(self.layer, name).dtype))


class LinearTrainee(Trainee):
    """A `Ridge`. Codes are far from centred, which slows descent, so it trains on centred ones."""

    def __init__(self, layer: Ridge, last: bool, dropout: float) -> None:
        super().__init__(layer, last, dropout)
        self.bias = layer.bias.to(self.lengths.dtype, copy=True).requires_grad_()
        self.centre: Tensor | None = None

    def parameters(self) -> list[Tensor]:
        return [self.free["atoms"], self.bias]

    def values(self) -> dict[str, Tensor]:
        assert self.centre is not None
        return self.free | {"bias": self.bias - self.free["atoms"] @ self.centre}

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        x, weight = x.to(self.bias.dtype), self.free["atoms"]
        mean = x.mean(0)
        if self.centre is None:
            self.centre = mean.detach()
            self.bias.detach().add_(weight.detach() @ self.centre)
        self.centre = self.centre.lerp(mean.detach(), min(1, len(x) / 2048))
        x = x - (mean if len(x) >= _FEWEST_FOR_A_MEAN else self.centre)
        return F.linear(_dropped(x, self.dropout, generator), weight, self.bias)


class Guest:
    """A user's layer. Its parameters are trained in place."""

    def __init__(self, layer: Any, last: bool) -> None:
        self.layer, self.method = layer, layer.scores if last else layer.encode

    def parameters(self) -> list[Tensor]:
        return [p for p in self.layer.parameters() if p.requires_grad]

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        result = self.method(x)
        if x.requires_grad and not result.requires_grad:
            raise ValueError(
                f"{type(self.layer).__name__} passes no gradient to the layers below it. To be "
                "fine-tuned, its encode and scores must be differentiable."
            )
        return result

    def commit(self) -> None:
        self.layer.zero_grad()


def trainees(layers: Sequence[nn.Module], dropout: float) -> list[Any]:
    def trainee(layer: nn.Module, last: bool) -> Any:
        if isinstance(layer, Ridge):
            return LinearTrainee(layer, last, dropout)
        return Trainee(layer, last, dropout) if isinstance(layer, Learned) else Guest(layer, last)

    return [trainee(layer, place == len(layers)) for place, layer in enumerate(layers, 1)]


def train(
    scores: Callable[[Tensor], Tensor], parameters: list[Tensor], samples: Samples, plan: Schedule
) -> None:
    """Lowers the cross-entropy by AdamW in one cycle. `scores` takes row numbers."""
    if not parameters:
        raise ValueError("the network has nothing to fine-tune: no layer has atoms or parameters.")

    def loss(logits: Tensor, index: Tensor) -> Tensor:
        labels = send(samples.labels[index], logits.device)
        return F.cross_entropy(logits, labels, label_smoothing=plan.smoothing)

    # Scores are not logits. A factor between the two starts at its best, and is trained too.
    with torch.no_grad():
        index = torch.randperm(samples.count, generator=samples.generator)[:512]
        first = scores(index)
        if samples.classes > first.shape[1]:
            raise ValueError(
                f"labels must be below {first.shape[1]}, as in fit, got {samples.classes - 1}."
            )
        spread = (first - first.mean(1, keepdim=True)).square().mean().sqrt().clamp_min(1e-12)
        tried = torch.linspace(-1, 2, 13).to(first) - spread.log()
        sharpness = tried[torch.stack([loss(first * t.exp(), index) for t in tried]).argmin()]
    sharpness = sharpness.clone().requires_grad_()

    groups: list[dict[str, Any]] = [{"params": [sharpness], "lr": plan.lr / 5, "weight_decay": 0}]
    for p in parameters:
        size = float(p.detach().square().mean().sqrt()) or 1.0
        groups.append(
            {"params": [p], "lr": plan.lr * size, "weight_decay": plan.weight_decay / size}
        )
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-12, foreach=True)
    peaks, batches = [group["lr"] for group in groups], math.ceil(samples.count / plan.batch_size)
    steps = plan.epochs * batches
    with tqdm(total=steps, desc="Fine-tuning", disable=not samples.progress) as bar:
        for epoch in range(plan.epochs):
            order = torch.randperm(samples.count, generator=samples.generator)
            for batch, index in enumerate(order.tensor_split(batches)):
                done = (epoch * batches + batch + 0.5) / steps
                for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                    group["lr"] = peak * min(done / _RISING, (1 - done) / (1 - _RISING))
                optimizer.zero_grad()
                loss(scores(index) * sharpness.exp(), index).backward()
                optimizer.step()
                bar.update()
            if not all(p.isfinite().all() for p in parameters):
                raise FloatingPointError("Fine-tuning diverged. Lower lr.")


def _dropped(x: Tensor, share: float, generator: torch.Generator) -> Tensor:
    if not share:
        return x
    kept = torch.rand(x.shape, generator=generator) >= share
    return x * send(kept, x.device) / (1 - share)
