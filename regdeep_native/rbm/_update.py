"""The update of an RBM. `Update.gradient` and `Update._step` are the rule in torch's operators.

The native trainer takes the same steps for many batches at a time. It serves every model but the
convolutional ones, unless there is a sum over ranks, a very large batch, or tempering that the
native sampler does not take.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import _kernels
from .._data.rows import Entries
from .._kernels import VELOCITIES
from .._utils import ranks
from ._defaults import Options
from ._energy import ConvEnergy, Energy
from ._inference import temper, tempers_natively
from ._inputs import Batch, Batches, DenseBatches, ListedBatches, Source

# The offsets of centring follow the batch means at this rate.
_OFFSET_RATE = 0.01
# The share of a Newton step that the variance takes, for a batch with at least so many values.
_VARIANCE_RATE, _VARIANCE_ROWS = 0.3, 100
# The least standard deviation, as a share of the data's. Data with no noise would drive it to 0.
_LEAST_STD = 0.1
# A multiply-add at a listed entry takes about as long as this many in a dense product.
_ENTRY_COST = 8


class Update:
    """Changes the tensors of `model`, and its own copy of the part of `memory` that it uses.

    `count` is the number of batches so far, which numbers their random draws.
    """

    def __init__(
        self,
        model: Energy,
        memory: dict[str, Tensor],
        options: Options,
        key: Tensor,
        frozen: tuple[bool, ...] = (False,) * 3,
    ) -> None:
        self.model, self.options, self.count, self.lr = model, options, 0, 0.0
        self.key = key if options.group is None else key ^ (ranks.rank(options.group) << 32)
        self._frozen = frozen
        # A Gaussian Eigen-RBM is trained on coordinates in the span of its filters.
        self.energy, self._span = (model, None) if options.masked else model.subspace()
        if self._span is not None:
            self._sums = self._span.new_zeros(len(self._span) + 1, dtype=torch.float64)
        energy, shapes = self.energy, dict[str, tuple[int, ...]]()
        if options.momentum:
            shapes |= zip(VELOCITIES, (p.shape for p in energy.parameters), strict=True)
        if options.center:
            shapes["feature_offset"] = energy.weight.shape[1:]
            shapes["hidden_offset"] = energy.weight.shape[:1]
        if options.chains:
            shapes["chains"] = (options.temperatures * options.chains, len(energy.c))
        self._needed, self.memory = shapes.keys(), dict[str, Tensor]()
        for name, shape in shapes.items():
            if name in memory and memory[name].shape == shape:
                self.memory[name] = energy.weight.new_empty(shape).copy_(memory[name])
            elif name in VELOCITIES:
                self.memory[name] = energy.weight.new_zeros(shape)

    def gradient(self, batch: Batch, weights: Tensor | None) -> list[Tensor]:
        """That of the batch's mean log-likelihood: the data's statistics minus the model's.

        It advances the chains and the offsets.
        """
        energy, options, v = self.energy, self.options, batch.v
        weights = v.new_ones(len(v)) if weights is None else weights
        h, positive = energy.feed(v, weights, None if options.chains else (self.key, 0, self.count))
        shares = weights  # of the chains
        if options.chains and not options.masked:
            shares = (weights.sum() / options.chains).expand(options.chains)
        model_v, negative = self._run_chains(h, shares, batch.known)
        *sums, rows = ranks.total(
            options.group,
            positive[0] - negative[0],
            energy.per_bias(weights @ v),
            positive[1],
            energy.per_bias(shares @ model_v),
            negative[1],
            weights.sum(),
            v.new_full((), len(v)),
        )
        grad_weight, data_v, data_h, model_v, model_h, total = (part / rows for part in sums)
        grad_visible, grad_hidden = data_v - model_v, data_h - model_h
        if not (options.center or options.sparsity_cost):
            return [grad_weight, grad_visible, grad_hidden]

        means = self._means(data_v, data_h, total.clamp_min(1e-30))
        if options.sparsity_target is not None:
            push = options.sparsity_cost * (options.sparsity_target - means[1]) * total
            grad_weight = grad_weight.addr(push, means[0], alpha=energy.places)
            grad_hidden = grad_hidden + push * energy.places
        if options.center:
            # The step of a model with the energy −(h − λ)ᵀW(z − μ) − …, in this model's terms.
            mu, lam = self.memory["feature_offset"], self.memory["hidden_offset"]
            for offset, mean in zip((mu, lam), means, strict=True):
                offset += _OFFSET_RATE * (mean - offset) * (total > 0)
            if isinstance(energy, ConvEnergy):
                lam = lam * energy.coverage
            grad_weight = grad_weight.addr(grad_hidden, -mu).addr(-lam, energy.lift(grad_visible))
            grad_visible = grad_visible - energy.lower(lam @ grad_weight)
            grad_hidden = grad_hidden - grad_weight @ mu
        return [grad_weight, grad_visible, grad_hidden]

    def _step(self, gradient: list[Tensor]) -> None:
        energy, options = self.energy, self.options
        # A shared weight has a term for each place, so its rate is divided by their number.
        changes = [part / energy.places for part in gradient]
        changes[0] -= options.weight_decay * energy.weight
        for parameter, change, name, rate in zip(
            energy.parameters, changes, VELOCITIES, self._rates(), strict=True
        ):
            if options.momentum:
                change = self.memory[name].mul_(options.momentum).add_(change)
            parameter += rate * change
        self.count += 1

    def step_variance(self, batches: Batches, data_std: Tensor) -> None:
        """Moves the Gaussian units' standard deviation σ, by the last of these batches.

        The partition function of the standardised units has no σ in it, so the gradient needs no
        chains: that of log p by log σ is  x (x − E[x | p(h | x)]) − 1.
        """
        model, last = (
            self.model,
            slice(max(batches.rows - 1, 0) // batches.size * batches.size, None),
        )
        assert model.std is not None
        v, known = batches.take(last)
        v = model.standardize(v, known)
        known = torch.ones_like(v) if known is None else known.to(v.dtype)
        terms = (v * (v - model.visible_mean(model.hidden_mean(v))) - 1) * known
        weights = v.new_ones(len(v)) if batches.weights is None else batches.weights[last]
        sums = model.per_bias(weights @ torch.stack([terms, known]))
        total, count = ranks.total(self.options.group, sums)[0]
        if model.basis is not None:  # one σ for all units
            total, count = total.sum(), count.sum()
        curvature = 1 + (data_std / model.std).square()
        step = _VARIANCE_RATE * total / (count.clamp_min(_VARIANCE_ROWS) * curvature)
        model.std.mul_(step.clamp(-0.5, 0.5).exp()).clamp_(min=_LEAST_STD * data_std)

    def _run_chains(
        self, h: Tensor | None, shares: Tensor, known: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """The model's visible states and their sums, from `h` or else the persistent chains."""
        energy, options, key, update = self.energy, self.options, self.key, self.count
        if h is None:
            ladders = self.memory["chains"].unflatten(0, (options.temperatures, -1))
            h = ladders[:, : len(shares)].flatten(0, 1)
        if options.temperatures > 1:
            v, h = temper(energy, h, options.temperatures, options.steps, key, update, known)
            sums = energy.feed(v, shares, None)[1]
        else:
            for step in range(1, options.steps + 1):
                v = energy.draw_visible(h, key, step - 1, update)
                v = v if known is None else v.where(known, 0)
                if step < options.steps:
                    h = energy.draw_hidden(v, key, step, update)
            h, sums = energy.feed(v, shares, (key, 2 * step, update) if options.chains else None)
        if h is not None and len(shares) == options.chains:
            self.memory["chains"] = h
        elif h is not None:  # with a mask, a short batch has only the first chains
            ladders[:, : len(shares)] = h.unflatten(0, (options.temperatures, len(shares)))
        return v, sums

    def _means(self, visible: Tensor, hidden: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        energy = self.energy
        pixels = len(energy.b) // len(energy.visible_bias)
        return energy.lift(visible / (total * pixels)), hidden / (total * energy.places)

    def _rates(self) -> list[float]:
        return [0.0 if stays else self.lr for stays in self._frozen]

    def plan(self, size: int, entries: Entries | None) -> tuple[int, bool]:
        """The multiply-adds of a batch of `size` rows, and whether it is best read as `entries`."""
        energy, options, work = self.energy, self.options, self._work(size)
        if entries is None:
            return work, False
        if not options.masked:  # standardised rows have no zeros to skip
            return work, self._is_native(work) and energy.weight.is_cpu and self.model.std is None
        each = (len(energy.c) + 64) * (3 + (energy.units.categories + 1) * options.steps)
        count = 1 + len(entries.sites) // max(len(entries.starts) - 1, 1)
        listed = _ENTRY_COST * each * count * size
        if energy.basis is None and not options.center and self._is_native(listed):
            return listed, True
        return work, False

    def _work(self, size: int) -> int:
        options = self.options
        chains = options.temperatures * (options.chains or size)
        return self.energy.row_work * (2 * size + chains * (2 * options.steps + 1) + 40)

    def _is_native(self, work: int) -> bool:
        energy, options = self.energy, self.options
        if options.group is not None or isinstance(energy, ConvEnergy):
            return False
        if options.temperatures > 1:
            return tempers_natively(energy) and not options.masked
        return _kernels.trains_natively(energy.weight.device, work, options.steps)

    def learn(self, data: Batches) -> None:
        """Takes a step for each batch."""
        batches = self._prepare(data)
        if isinstance(batches, ListedBatches) or self._is_native(self._work(batches.size)):
            self._train_natively(batches, self.memory)
        else:
            for first in range(0, max(batches.rows, 1), batches.size):  # a rank may have no rows
                part = slice(first, first + batches.size)
                weights = None if batches.weights is None else batches.weights[part]
                self._step(self.gradient(batches.take(part), weights))
        if self._span is not None and not self._frozen[1]:
            self.model.visible_bias.copy_(self._leave_span(self.energy.b, 0.0))

    def ascent(self, data: Batches) -> list[Tensor]:
        """`gradient` of one batch, by the quicker way, for options with no momentum."""
        batches = self._prepare(data)
        if isinstance(batches, ListedBatches) or self._is_native(self._work(batches.size)):
            ascent = [torch.zeros_like(parameter) for parameter in self.energy.parameters]
            self._train_natively(batches, self.memory | dict(zip(VELOCITIES, ascent, strict=True)))
        else:
            ascent = self.gradient(batches.take(slice(None)), batches.weights)
        if self._span is not None:
            ascent[1] = self._leave_span(ascent[1], self.model.b)
        return ascent

    def _prepare(self, data: Batches) -> Batches:
        """The batches as states of `energy`'s units. The first one starts what `memory` lacks."""
        model, rows, chains = self.model, min(data.size, data.rows), self.options.chains
        if self.options.masked and chains and chains < rows:
            raise ValueError(
                f"with a mask, each row of a batch needs a persistent chain of its own, and there "
                f"are {chains} for {rows} rows. Pass chains={rows}, or persistent=False."
            )
        batches = data
        if isinstance(data, ListedBatches):
            if model.mean is not None and model.std is not None:
                _, sites, values = data.entries
                values = (values - model.mean[sites]) / model.std[sites]
                batches = data._replace(entries=data.entries._replace(values=values))
        elif model.std is not None:
            v, known = data.take(slice(None))
            v = model.standardize(v, known) if self._span is None else self._enter_span(v, data)
            batches = DenseBatches(v, None, data.weights, data.size, known)
        if self.memory.keys() != self._needed:
            first = batches.take(slice(data.size))
            self._start(model.standardize(*first) if isinstance(data, ListedBatches) else first.v)
        return batches

    def _start(self, v: Tensor) -> None:
        energy, options, memory = self.energy, self.options, self.memory
        if options.center and not {"feature_offset", "hidden_offset"} <= memory.keys():
            sums = energy.per_bias(v.sum(0)), energy.feed(v, v.new_ones(len(v)), None)[1][1]
            sums_and_count = ranks.total(options.group, *sums, v.new_full((), len(v)))
            memory["feature_offset"], memory["hidden_offset"] = self._means(*sums_and_count)
        if options.chains and "chains" not in memory:
            v = v if len(v) else energy.units.mean(energy.b)[None]
            index = torch.arange(options.temperatures * options.chains, device=v.device) % len(v)
            memory["chains"] = energy.draw_hidden(v[index], self.key ^ 2, 0)

    def _enter_span(self, v: Tensor, data: DenseBatches) -> Tensor:
        """The coordinates of rows of data, whose sum is kept for `_leave_span`."""
        model, q = self.model, self._span
        assert q is not None and model.mean is not None and model.std is not None
        weights = v.new_ones(len(v)) if data.weights is None else data.weights
        sums = torch.cat([weights @ v, weights.sum()[None]]).double()
        self._sums += ranks.total(self.options.group, sums)[0]
        scaled = q / model.std[:, None]
        # A BLAS takes up to twice as long for columns that do not fill its vectors.
        return (v @ F.pad(scaled, (0, -q.shape[1] % 16)))[:, : q.shape[1]] - model.mean @ scaled

    def _leave_span(self, inside: Tensor, origin: Tensor | float) -> Tensor:
        """A visible bias, or its gradient from `origin`, with these coordinates in the span.

        Outside the span, the most likely bias is the data's mean.
        """
        model, q, sums, mass = self.model, self._span, self._sums[:-1], self._sums[-1]
        assert q is not None
        best = model.standardize((sums / mass).to(q.dtype)).where(mass > 0, model.b) - origin
        return best + q @ (inside - best @ q)

    def _train_natively(self, batches: Batches, memory: dict[str, Tensor]) -> None:
        energy, options = self.energy, self.options
        rows: dict[str, Tensor | bool | None]
        if isinstance(batches, DenseBatches):
            data, rows = batches.data, {"index": batches.picked, "known": batches.known}
        else:
            starts, sites, data = batches.entries
            rows = {"starts": starts, "sites": sites, "only_stored": options.masked}
        _kernels.train_rbm(
            energy.parameters,
            memory,
            family=energy.units.family,
            categories=energy.units.categories,
            basis=energy.basis,
            data=data,
            rows=rows,
            row_weights=batches.weights,
            batch=batches.size,
            key=self.key,
            first_update=self.count,
            steps=options.steps,
            rates=self._rates(),
            temperatures=options.temperatures,
            momentum=options.momentum,
            weight_decay=options.weight_decay,
            offset_rate=_OFFSET_RATE,
            sparsity_target=options.sparsity_target or 0.0,
            sparsity_cost=options.sparsity_cost,
        )
        self.count += -(-batches.rows // batches.size)


def one_batch(update: Update, source: Source, weights: Tensor | None) -> Batches:
    """All of `source`, for `Update.ascent`. On a GPU, a batch with bad values gets no weight."""
    if source.stored is not None and update.plan(source.count, source.stored)[1]:
        if weights is not None and weights.is_cuda:
            weights = weights.where(~weights.isnan().any(), 0)
        index = torch.arange(source.count, device="cpu")
        return ListedBatches(source.part(source.stored, index), weights, len(index), source, index)
    v, known = source.take_all("nan")
    if v.is_cuda:  # bad values have become NaN, and their error is yet to come
        weights = v.new_ones(len(v)) if weights is None else weights
        good = ~(v.isnan().any() | weights.isnan().any())
        v, weights = v.nan_to_num(), torch.where(good, weights, 0)
    return DenseBatches(v, None, weights, len(v), known)
