"""The gradient of one batch in torch's operators, for what the native trainer does not take.

That is convolutional models, tempering, sums over ranks, and very large batches.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._kernels import draw
from .._utils import ranks
from ._options import OFFSET_RATE, Options
from ._parameters import Network
from ._source import Batch
from ._units import BINARY, softplus


@dataclass
class Gradient:
    """It reads `net`, and advances the chains and the offsets in `memory`."""

    net: Network
    memory: dict[str, Tensor]
    options: Options
    key: Tensor

    def ascent(self, batch: Batch, weights: Tensor | None, update: int) -> list[Tensor]:
        """The direction in which the batch's mean log-likelihood rises. It advances the chains."""
        net, options, memory = self.net, self.options, self.memory
        v, own_chains = batch.v, options.chains and not options.masked
        weights = v.new_ones(len(v)) if weights is None else weights
        activation = net.up(v) + net.c
        model_v, model_h = self._sample(activation, batch.known, update)

        shares = (weights.sum() / len(model_v)).expand(len(model_v)) if own_chains else weights
        h, model_h = activation.sigmoid() * weights[:, None], model_h * shares[:, None]
        sums = ranks.total(
            options.group,
            net.statistics(v, h) - net.statistics(model_v, model_h),
            *self._by_bias(weights @ v, h.sum(0)),
            *self._by_bias(shares @ model_v, model_h.sum(0)),
            weights.sum(),
            v.new_full((), len(v)),
        )
        by_weight, data_v, data_h, model_v, model_h, total = (s / sums[-1] for s in sums[:-1])
        by_visible, by_hidden = data_v - model_v, data_h - model_h
        if not (options.center or options.sparsity_cost):
            return [by_weight, by_visible, by_hidden]

        some, means = total > 0, self._means(data_v, data_h, total.clamp_min(1e-30))
        if options.sparsity_target is not None:
            push = options.sparsity_cost * (options.sparsity_target - means[1]) * total
            by_weight = by_weight.addr(push, means[0], alpha=net.places)
            by_hidden = by_hidden + push * net.places
        if options.center:
            # The step of a model with the energy −(h − λ)ᵀW(z − μ) − …, in this model's terms.
            mu, lam = memory["feature_offset"], memory["hidden_offset"]
            for offset, mean in zip((mu, lam), means, strict=True):
                offset += OFFSET_RATE * (mean - offset) * some
            by_weight = by_weight.addr(by_hidden, -mu).addr(-lam, net.lift(by_visible))
            by_visible = by_visible - net.lower(lam @ by_weight)
            by_hidden = by_hidden - by_weight @ mu
        return [by_weight, by_visible, by_hidden]

    def _by_bias(self, visible: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Sums over the units that share a bias."""
        return (
            visible.view(len(self.net.visible_bias), -1).sum(1),
            hidden.view(len(self.net.hidden_bias), -1).sum(1),
        )

    def _means(self, visible: Tensor, hidden: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        pixels = len(self.net.b) // len(self.net.visible_bias)
        return self.net.lift(visible / (total * pixels)), hidden / (total * self.net.places)

    def start(self, v: Tensor) -> None:
        """Starts the offsets and the chains from the batch `v`, if `memory` lacks them."""
        net, options, memory = self.net, self.options, self.memory
        if options.center and not {"feature_offset", "hidden_offset"} <= memory.keys():
            sums = self._by_bias(v.sum(0), (net.up(v) + net.c).sigmoid().sum(0))
            sums_and_count = ranks.total(options.group, *sums, v.new_full((), len(v)))
            memory["feature_offset"], memory["hidden_offset"] = self._means(*sums_and_count)
        if options.chains and "chains" not in memory:
            v = v if len(v) else net.units.mean(net.b)[None]
            index = torch.arange(options.temperatures * options.chains, device=v.device) % len(v)
            memory["chains"] = net.draw_hidden(v[index], self.key ^ 2, 0)

    def _sample(
        self, activation: Tensor, known: Tensor | None, update: int
    ) -> tuple[Tensor, Tensor]:
        """The model's visible states, and their hidden probabilities."""
        net, options, key = self.net, self.options, self.key
        b, c, tempered = net.b, net.c, options.temperatures > 1
        count = len(activation) if options.masked else options.chains  # at each temperature
        if options.chains:
            ladders = self.memory["chains"].unflatten(0, (options.temperatures, -1))[:, :count]
            h = ladders.flatten(0, 1)
        else:
            h = draw(activation, None, BINARY, key, 0, update)
        if tempered:
            ladder = torch.linspace(1, 0, options.temperatures, dtype=h.dtype, device=h.device)
            beta = ladder.repeat_interleave(count)[:, None]
            known = None if known is None else known.repeat(options.temperatures, 1)
        for step in range(options.steps):
            drive, bias = (net.down(h).add_(b) * beta, None) if tempered else (net.down(h), b)
            v = draw(drive, bias, net.units, key, 2 * step + 1, update)
            v = v if known is None else v.where(known, 0)
            activation = net.up(v).add_(c)
            if tempered:
                order = self._swaps(v @ b, activation, beta, step, update)
                v, activation = v[order], activation[order]
            if options.chains or step + 1 < options.steps:
                drive = activation * beta if tempered else activation
                h = draw(drive, None, BINARY, key, 2 * step + 2, update)
        if options.chains:
            ladders.copy_(h.view(ladders.shape))
            v, activation = v[:count], activation[:count]
        return v, activation.sigmoid()

    def _swaps(
        self, linear: Tensor, activation: Tensor, beta: Tensor, step: int, update: int
    ) -> Tensor:
        """The order of the chains after Metropolis exchanges between neighbouring temperatures.

        At β, p(v) ∝ exp(β · linear) Π (1 + exp(β · activation)), times a factor with no β.
        Even and odd pairs take turns.
        """
        order = torch.arange(len(beta), device=beta.device)
        ladder = order.clone().unflatten(
            0, (self.options.temperatures, len(beta) // self.options.temperatures)
        )
        turn = (update * self.options.steps + step) % 2
        cold, hot = ladder[turn:-1:2].flatten(), ladder[turn + 1 :: 2].flatten()

        def gain(rows: Tensor, to: Tensor) -> Tensor:
            a = activation[rows]
            hidden = softplus(beta[to] * a) - softplus(beta[rows] * a)
            return hidden.sum(1) + (beta[to] - beta[rows])[:, 0] * linear[rows]

        chance = (gain(cold, hot) + gain(hot, cold)).exp().clamp(max=1).logit()
        swap = draw(chance[None], None, BINARY, self.key ^ 1, step, update)[0] == 1
        order[cold], order[hot] = torch.where(swap, hot, cold), torch.where(swap, cold, hot)
        return order
