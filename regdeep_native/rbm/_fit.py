"""The epoch loop of every RBM. It trains a copy, and yields checkpoints with finite weights."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import _kernels
from .._args.gibbs import draw_key
from .._utils import ranks
from .._utils.checks import math_dtype
from .._utils.rows import CHUNK, Rows
from ._batches import ArrayBatches, Batches, Piece
from ._options import Options
from ._parameters import Network
from ._units import BINARY
from ._update import Update

METRICS = ("reconstruction_error", "free_energy")


class Checkpoint(NamedTuple):
    """Its tensors are the loop's own, so they change when the loop goes on."""

    parameters: list[Tensor]  # in the model's dtype
    memory: dict[str, Tensor]
    updates: int  # since the last checkpoint
    metrics: list[list[float]]  # of each epoch that has ended since then
    random_state: Tensor | None  # after the last of those epochs


def run_epochs(
    model: Network,
    memory: dict[str, Tensor],
    batches: Batches,
    options: Options,
    generator: torch.Generator,
    epochs: int,
    frozen: tuple[bool, ...] = (False,) * 3,
    *,
    first_epoch: int = 1,
    measures: bool = True,
) -> Iterator[Checkpoint]:
    """Changes neither `model` nor `memory`, and raises FloatingPointError if training diverges.

    The CPU gives a checkpoint after each piece of the data. On a GPU a checkpoint is a wait, so it
    comes after a fifth of a second or 200 batches, in whichever epoch.
    """
    dtype, full = model.weight.dtype, model
    updates, metrics, random_state = 0, list[Tensor](), None

    def checkpoint() -> Checkpoint:
        nonlocal updates, metrics, random_state, first_epoch
        values = [parameter.to(dtype) for parameter in full.parameters]
        rows = _read_if_finite(values, metrics)
        if rows is None:
            later = " or soon after" * full.weight.is_cuda
            advice = " Standardise Gaussian data." * (model.units.family == "gaussian")
            raise FloatingPointError(
                f"training diverged in epoch {first_epoch}{later}, and the model keeps its last "
                f"finite weights. Lower lr from {options.lr}.{advice}"
            )
        result = Checkpoint(values, memory, updates, rows, random_state)
        updates, metrics, random_state, first_epoch = 0, [], None, first_epoch + len(rows)
        return result

    for _ in range(epochs):
        # Each epoch starts from what a state dict would hold, so that a resumed run is the same.
        full = (full if full.weight.dtype == dtype else full.copy(dtype)).copy(math_dtype(dtype))
        ranks.follow_first(options.group, *full.parameters)
        net, q = full.subspace()
        update = Update(net, memory, options, draw_key(generator, net.weight.device), frozen)
        memory, span = update.memory, None if q is None else _Span(full, net, q, options.group)
        most = update.batches_at_once(batches.size) if options.group is None else 1
        patience = most if net.weight.is_cuda else 1
        if span is not None:
            most = max(1, min(most, CHUNK // (batches.size * len(full.b))))
        pieces = batches.epoch(generator, most)
        if options.group is not None:
            pieces = _until_all_ranks_end(pieces, full.b.new_empty((0, len(full.b))), options.group)

        for piece in pieces:
            if updates >= patience:
                yield checkpoint()
            before = update.count
            update.learn(piece if span is None else span.project(piece))
            updates += update.count - before
            if span is not None and not frozen[1]:
                span.set_visible_bias()
        if update.count == 0:
            raise ValueError("data must have at least one row.")
        if measures:
            metrics.append(_measure(full, batches.watched))
            random_state = generator.get_state()
    if updates:
        yield checkpoint()


def _read_if_finite(parameters: list[Tensor], metrics: list[Tensor]) -> list[list[float]] | None:
    """The metrics as numbers, or None if a parameter is not finite. One wait serves both."""
    ends = torch.stack([end for parameter in parameters for end in torch.aminmax(parameter)])
    finite, *numbers = torch.cat([ends.isfinite().all()[None].float(), *metrics]).tolist()
    if ends.is_cuda:
        _kernels.raise_faults()  # of a stream's batches
    width = len(METRICS)
    return [numbers[i : i + width] for i in range(0, len(numbers), width)] if finite else None


def _measure(net: Network, rows: Tensor) -> Tensor:
    v = rows.to(net.b).view(-1, len(net.b))
    again = net.units.mean(net.down((net.up(v) + net.c).sigmoid()) + net.b)
    return torch.stack([(again - v).square().mean(), net.free_energy(v).mean()])


class _Span:
    """Trains a Gaussian Eigen-RBM as `inner`, on coordinates in the span of its filters.

    Outside that span, the most likely visible bias is the data's mean.
    """

    def __init__(self, full: Network, inner: Network, q: Tensor, group: Any) -> None:
        self.full, self.inner, self.q, self.group = full, inner, q, group
        # A BLAS takes up to twice as long for columns that do not fill its vectors.
        self.padded = F.pad(q, (0, -q.shape[1] % 16))
        self.sums = q.new_zeros(len(q), dtype=torch.float64)
        self.mass = self.sums.new_zeros(())

    def project(self, piece: Piece) -> Piece:
        data, index, weights, size = piece
        data = data if index is None else data.index_select(0, index)
        part = data.sum(0) if weights is None else weights @ data
        count = data.new_full((), len(data)) if weights is None else weights.sum()
        part, count = ranks.total(self.group, part.double(), count.double())
        self.sums, self.mass = self.sums + part, self.mass + count
        return Piece((data @ self.padded)[:, : self.q.shape[1]].contiguous(), None, weights, size)

    def set_visible_bias(self) -> None:
        mean = torch.where(self.mass > 0, (self.sums / self.mass).to(self.q.dtype), self.full.b)
        self.full.visible_bias = mean + self.q @ (self.inner.b - mean @ self.q)


def _until_all_ranks_end(pieces: Iterator[Piece], empty: Tensor, group: Any) -> Iterator[Piece]:
    """A rank whose shard has ended goes on with empty batches."""
    while True:
        piece = next(pieces, None)
        if not ranks.total(group, empty.new_full((), piece is not None))[0]:
            return
        yield piece or Piece(empty, None, None, 1)


def persistent_epoch(
    parameters: Sequence[Tensor],
    basis: Tensor | None,
    chains: Tensor,
    data: Any,
    size: int,
    lr: float,
    generator: torch.Generator,
) -> list[Tensor]:
    """New parameters and chains after scikit-learn's epoch: PCD on unchecked rows, in order."""
    dtype = torch.float32 if parameters[0].dtype == torch.float32 else torch.float64
    weight, visible_bias, hidden_bias = (parameter.to(dtype) for parameter in parameters)
    model = Network(BINARY, weight, visible_bias, hidden_bias, basis)
    batches = ArrayBatches(Rows("X", data), size, False, lambda v: v.to(dtype), weight.device)
    options = Options(chains=len(chains), lr=lr)
    *_, last = run_epochs(model, {"chains": chains}, batches, options, generator, 1, measures=False)
    return [*last.parameters, last.memory["chains"]]
