"""Measures a model in training, and tells when it has diverged."""

import math

import torch
from torch import Tensor

from .._utils import ranks
from ._parameters import Network
from ._source import Batch

# No trained weight comes near this: it is 100 nats for each standard deviation of the data.
_LARGEST_WEIGHT = 100.0
# A model is lost once it is so many times past a limit, since a short swing can die down again. At
# the end of a fit, nothing can.
_LOST, _LOST_AT_END = 1000.0, 4.0
# A model is good while it is within the limits, and its error grows by no more than this factor.
_GROWTH = 1.25


def squared_error(net: Network, batch: Batch) -> Tensor:
    """The squared error of each value's reconstruction, which is 0 where it is unknown."""
    v = batch.v
    error = (net.units.mean(net.down((net.up(v) + net.c).sigmoid()) + net.b) - v).square()
    return error if batch.known is None else error.where(batch.known, 0)


def _as_for(net: Network, batch: Batch) -> Batch:
    """A rank with no rows may have watched nothing."""
    return batch if len(batch.v) else Batch(net.b.new_empty((0, len(net.b))))


def measure(net: Network, batch: Batch) -> Tensor:
    """The mean reconstruction error and free energy."""
    v, known = batch = _as_for(net, batch)
    error = squared_error(net, batch)
    error = error.mean() if known is None else error.sum() / known.sum().clamp_min(1)
    return torch.stack([error, net.free_energy(v, known).mean()])


class Judge:
    """Holds a run to two limits: the size of its weights, and its Gaussian units' error.

    Binary and categorical units cannot err by much, so only their weights tell. A Gaussian model
    must not reconstruct worse than one that has learned nothing. A run that starts beyond a limit
    is held to its start.
    """

    def __init__(self, start: Network, group: object, bounded: bool = True) -> None:
        self._start, self._group, self._bounded = start, group, bounded
        self._batch: Batch | None = None
        self._error_limit, self._weight_limit, self._last_error = 1.0, _LARGEST_WEIGHT, math.inf
        self._has_looked_back = False

    def evidence(self, net: Network, values: list[Tensor], watched: Batch) -> Tensor:
        """Numbers for `verdict`, with no wait. `values` are the parameters as they are stored."""
        ends = torch.stack([end for value in values for end in torch.aminmax(value)])
        if net.units.family != "gaussian":
            return ends.to(net.b.dtype)
        first = self._batch is None
        self._batch = v, known = self._batch or Batch(*_as_for(net, watched))
        sums = [v.new_full((), v.numel()) if known is None else known.sum().to(v.dtype)]
        sums.append(squared_error(net, self._batch).sum())
        if first:
            sums += [squared_error(self._start, self._batch).sum(), v.square().sum()]
        count, *sums = ranks.total(self._group, *sums)
        return torch.cat([ends.to(v.dtype), torch.stack(sums) / count.clamp_min(1)])

    def verdict(self, evidence: list[float], at_end: bool) -> str:
        """ "good", "lost", or "doubtful" for a model that may go on but is not worth keeping."""
        if not all(map(math.isfinite, evidence[:6])):
            return "lost"
        if not self._bounded:
            return "good"
        error = evidence[6] if len(evidence) > 6 else 0.0
        if len(evidence) > 7:
            self._last_error, self._error_limit = evidence[7], max(1.0, evidence[8])
            self._weight_limit *= math.sqrt(self._error_limit)
            if self._last_error > _LOST_AT_END * self._error_limit:
                self._error_limit = self._last_error
        largest = max(-evidence[0], evidence[1])
        if largest > self._weight_limit and not self._has_looked_back:
            self._look_back()
        excess = max(largest / self._weight_limit, error / self._error_limit)
        if not (math.isfinite(error) and excess <= (_LOST_AT_END if at_end else _LOST)):
            return "lost"
        if excess > 1 or error > _GROWTH * self._last_error:
            return "doubtful"
        self._last_error = error
        return "good"

    def _look_back(self) -> None:
        """Allows for short filters and for a large start. It waits, so it runs only if needed."""
        start, self._has_looked_back = self._start, True
        if start.basis is not None:
            self._weight_limit /= min(1.0, max(float(start.basis.norm(dim=1).max()), 1e-30))
        if (largest := float(start.weight.abs().max())) > _LOST_AT_END * self._weight_limit:
            self._weight_limit = largest
