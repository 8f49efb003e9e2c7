"""The update of an RBM, from tensors to tensors: native on both devices where the model allows."""

import torch
from torch import Tensor

from .. import _kernels
from .._kernels import VELOCITIES
from .._utils import ranks
from ._batches import Piece
from ._gradient import Gradient
from ._options import OFFSET_RATE, Options
from ._parameters import ConvNetwork, Network


class Update:
    """Changes the tensors of `net`, and its own copy of the part of `memory` that the options use.

    `count` is the number of batches so far, which numbers their random draws.
    """

    def __init__(
        self,
        net: Network,
        memory: dict[str, Tensor],
        options: Options,
        key: Tensor,
        frozen: tuple[bool, ...] = (False,) * 3,
    ) -> None:
        self.net, self.options, self.count = net, options, 0
        self.key = key if options.group is None else key ^ (ranks.rank(options.group) << 32)
        self.rates = [0.0 if stays else options.lr for stays in frozen]
        self._shapes: dict[str, tuple[int, ...]] = {}
        if options.momentum:
            self._shapes |= zip(VELOCITIES, (p.shape for p in net.parameters), strict=True)
        if options.center:
            self._shapes["feature_offset"] = net.weight.shape[1:]
            self._shapes["hidden_offset"] = net.weight.shape[:1]
        if options.chains:
            self._shapes["chains"] = (options.temperatures * options.chains, len(net.c))
        self.memory: dict[str, Tensor] = {}
        for name, shape in self._shapes.items():
            if name in memory and memory[name].shape == shape:
                self.memory[name] = net.weight.new_empty(shape).copy_(memory[name])
            elif name in VELOCITIES:
                self.memory[name] = net.weight.new_zeros(shape)
        self._gradient = Gradient(net, self.memory, options, self.key)
        products = net.weight.numel() + (0 if net.basis is None else net.basis.numel())
        self._row_work = products * net.places + 100 * (len(net.b) + len(net.c))

    def batches_at_once(self, size: int) -> int:
        """How many batches of `size` rows take about a fifth of a second."""
        return max(1, _kernels.batches_at_once(*self._cost(size)))

    def learn(self, piece: Piece) -> None:
        """Takes a step for each batch of `piece`."""
        self._start(piece)
        if self._is_native(piece.size):
            self._train(piece, self.memory)
            return
        net, options = self.net, self.options
        for v, weights in piece.batches():
            # A shared weight has a term for each place, so its rate is divided by their number.
            ascent = [part / net.places for part in self._gradient.ascent(v, weights, self.count)]
            ascent[0] -= options.weight_decay * net.weight
            parts = zip(net.parameters, ascent, VELOCITIES, self.rates, strict=True)
            for parameter, change, name, rate in parts:
                if options.momentum:
                    change = self.memory[name].mul_(options.momentum).add_(change)
                parameter += rate * change
            self.count += 1

    def ascent(self, v: Tensor, weights: Tensor | None) -> list[Tensor]:
        """The gradient of the batch's mean log-likelihood, for options with no lr or momentum."""
        self._start(piece := Piece(v, None, weights, len(v)))
        if not self._is_native(len(v)):
            return self._gradient.ascent(v, weights, self.count)
        velocities = [torch.zeros_like(parameter) for parameter in self.net.parameters]
        self._train(piece, self.memory | dict(zip(VELOCITIES, velocities, strict=True)))
        return velocities

    def _cost(self, size: int) -> tuple[torch.device, int, int]:
        options = self.options
        chains = options.temperatures * (options.chains or size)
        work = self._row_work * (2 * size + chains * (2 * options.steps + 1) + 40)
        return self.net.weight.device, work, options.steps

    def _is_native(self, size: int) -> bool:
        plain = self.options.temperatures == 1 and self.options.group is None
        dense = not isinstance(self.net, ConvNetwork)
        return plain and dense and _kernels.trains_natively(*self._cost(size))

    def _start(self, piece: Piece) -> None:
        if self.memory.keys() != self._shapes.keys():
            self._gradient.start(next(piece.batches())[0])

    def _train(self, piece: Piece, memory: dict[str, Tensor]) -> None:
        net, options = self.net, self.options
        _kernels.train_rbm(
            net.parameters,
            memory,
            family=net.units.family,
            categories=net.units.categories,
            basis=net.basis,
            data=piece.data,
            index=piece.picked,
            row_weights=piece.weights,
            batch=piece.size,
            key=self.key,
            first_update=self.count,
            steps=options.steps,
            rates=self.rates,
            momentum=options.momentum,
            weight_decay=options.weight_decay,
            offset_rate=OFFSET_RATE,
            sparsity_target=options.sparsity_target or 0.0,
            sparsity_cost=options.sparsity_cost,
        )
        self.count += -(-piece.rows // piece.size)


def gradients(
    model: Network,
    memory: dict[str, Tensor],
    v: Tensor,
    weights: Tensor | None,
    options: Options,
    key: Tensor,
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """The gradients of the mean negative log-likelihood of `v`, and the new chains and offsets."""
    full = model.copy(v.dtype)
    if v.is_cuda:
        # Bad values have become NaN, and their error is yet to come. The batch then has no say.
        weights = v.new_ones(len(v)) if weights is None else weights
        good = ~(v.isnan().any() | weights.isnan().any())
        v, weights = v.nan_to_num(), torch.where(good, weights, 0)
    net, q = full.subspace()
    update = Update(net, memory, options, key)
    ascent = update.ascent(v if q is None else v @ q, weights)
    if q is not None:
        shares = v.new_ones(len(v)) if weights is None else weights
        sums, count = ranks.total(options.group, shares @ v, shares.sum())
        gap = torch.where(count > 0, sums / count - full.b, 0)
        ascent[1] = gap + q @ (ascent[1] - gap @ q)
    return [-part for part in ascent], update.memory
