"""The methods that use an RBM: its features, predictions, samples and likelihoods."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.masked import MaskedTensor

from .. import _kernels, ops
from .._args.gibbs import MAX_CHAINS, MAX_STEPS, MAX_TEMPERATURES, check_generator, draw_key, fork
from .._data.arrays import as_tensor, values_and_known
from .._data.rows import Rows
from .._utils.checks import choice, integer, number, same_device
from .._utils.devices import refuse_mps, send
from . import _inference, _likelihood
from ._base import BaseRBM, needs_grad
from ._energy import Energy
from ._inputs import Batch, Source
from ._likelihood import Estimate

# Annealing takes its start from so many rows, and checks its result against the most likely ones.
_TYPICAL_ROWS, _LIKELY_ROWS = 1000, 20


class Queryable(BaseRBM):
    """The methods of every RBM that leave it as it is."""

    def forward(self, v: Any, *, mask: Any = None) -> Tensor:
        """The features p(h | v), (rows, n_hidden).

        Args:
            v: (rows, ...) visible states, as `fit` takes them.
            mask: As in `fit`. The features are then those of the known values. A model that was
                last trained on complete rows infers the others by mean field.
        """
        energy = self._energy()
        if mask is None and _is_dense(v):
            return energy.hidden_mean(energy.standardize(self._rows(v, energy.weight.dtype)))
        rounds, source = self._rounds(), None
        if not _is_whole(v):
            source = Source("v", v, mask, self._spec(energy.weight.dtype))
            if _inference.entries_for(energy, source, rounds) is not None:
                return torch.cat([a.sigmoid() for _, a in _inference.activations(energy, source)])
        return self._each(v, mask, lambda e, b: _inference.features(e, b, rounds), energy, source)

    def free_energy(self, v: Any, *, mask: Any = None) -> Tensor:
        """−log Σ_h exp(−energy) of each row, (rows,), which is −log p(v) − log Z.

        Args:
            v: (rows, ...) visible states, as `fit` takes them.
            mask: As in `fit`. Each row then has the energy of its known units alone.
        """
        return self._each(v, mask, _inference.free_energy, self._energy())

    def predict(self, v: Any, mask: Any = None, *, at: tuple[Any, Any] | None = None) -> Tensor:
        """The expected value of every element, from the known ones of its row.

        If the model was last trained on complete rows, this is a mean over 16 Gibbs chains for each
        row, with a fixed seed. Otherwise a row has an RBM of its known units, as in training with a
        mask. Gradients flow to `v` if it needs them, and not to the model.

        Args:
            v, mask: (rows, ...) states and their mask, as `fit` takes them.
            at: (rows, columns), two integer arrays of one length, to predict only those elements.
                With `mask="stored"`, the cost then follows the entries and not the width.

        Returns:
            (rows, ...) in the form of `sample`, or (pairs,) with `at`. Categorical units give
            probabilities along one more axis. Known elements are predicted like the others.

        Examples:
            >>> ratings, known = torch.randint(5, (100, 20)), torch.rand(100, 20) < 0.3
            >>> model = RBM(20, 8, "categorical", categories=5)
            >>> model = model.fit(ratings, 2, mask=known, progress=False)
            >>> (model.predict(ratings, known) @ torch.arange(5.0)).shape
            torch.Size([100, 20])
        """
        source, infers = Source("v", v, mask, self._spec()), self._rounds() > 0
        pairs = (
            None if at is None else _inference.checked_pairs(at, source.count, source.spec.sites)
        )
        function = _inference.conditional_means if infers else _inference.predictions
        with self._working(v) as energy:
            if needs_grad(v):
                means = self._each(v, mask, function, energy, source)
            elif pairs is None:
                means = _inference.in_chunks(function, energy, source)
            else:
                means = _inference.predict_at(energy, source, pairs[0], pairs[1], infers)
                return means.squeeze(1).to(self.hidden_bias.dtype)
            if pairs is None:
                return self._shaped(means, True).to(self.hidden_bias.dtype)
            rows, sites = (send(part, means.device) for part in pairs)
            return self._units.sites(means)[rows, sites].squeeze(1).to(self.hidden_bias.dtype)

    def sample(
        self,
        n: int,
        steps: int = 1000,
        *,
        temperatures: int = 1,
        mean: bool = False,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw samples with Gibbs chains.

        The chains start from the visible means under random hidden states. After training with a
        mask, each runs in the RBM of a typical row's known units, and then draws all units.

        Args:
            n: The number of chains.
            steps: The rounds of each.
            temperatures: More than 1 gives parallel tempering, as in `fit`: each sample has that
                many chains, whose hotter ones carry it between the model's modes.
            mean: Whether the last round gives E[v | h] in place of a draw.
            generator: The source of the random draws. By default torch's global one.

        Returns:
            (n, ...) visible states. Categorical units give category numbers, or with `mean` (n,
            n_visible, categories) probabilities.
        """
        temperatures = integer("temperatures", temperatures, 1, MAX_TEMPERATURES)
        n, steps = integer("n", n, 0, MAX_CHAINS // temperatures), _checked_steps(steps, generator)
        share = self._known_share()

        def run(rows: slice) -> Tensor:
            coins = energy.c.new_zeros((rows.stop - rows.start, len(energy.c)))
            start = energy.to_data(energy.visible_mean(ops.draw_units(coins, generator=generator)))
            v = _inference.run_chains(
                energy, start, steps, None, mean, generator, share, temperatures
            )
            return self._shaped(v.to(self.hidden_bias.dtype), mean)

        with self._working() as energy:
            return _inference.in_blocks(energy, n, run, temperatures)

    def gibbs(
        self,
        v: Any,
        steps: int = 1,
        *,
        clamp: Any = None,
        mean: bool = False,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Continue a chain from each row of `v`, and return the states in the form of `v`.

        After training with a mask, a chain has only the clamped units and those of a typical row,
        as in `sample`.

        Args:
            v: (rows, ...) visible states, as `fit` takes them.
            steps: The rounds of v → h → v.
            clamp: A bool mask of the elements that keep their value, for each row or for all.
                Categorical units have one element for each site.
            mean: Whether the last round gives E[v | h] in place of a draw.
            generator: The source of the random draws. By default torch's global one.
        """
        steps, values = _checked_steps(steps, generator), as_tensor("v", v).detach()
        with self._working() as energy:
            values = values if isinstance(v, Tensor) else send(values, energy.b.device)
            start = self._rows(values, energy.b.dtype)
            if clamp is not None:
                source = Source("v", values, clamp, self._spec(), "clamp")
                clamp = source.known(values)
                clamp = source.spec.per_unit(clamp, len(clamp))
            return self._continue(energy, start, values.shape, steps, clamp, mean, generator)

    def inpaint(
        self,
        v: Any,
        known: Any = None,
        steps: int = 200,
        *,
        mean: bool = False,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Fill in unknown elements.

        This is `gibbs` with `known` clamped, and the rest started at their biases' means.

        Args:
            v: (rows, ...) visible states. Unknown elements may hold anything, NaN included.
            known: The elements to keep, as the `mask` of `fit`. A masked array or a data frame with
                missing values needs none.
            steps, mean, generator: As in `gibbs`.

        Returns:
            The states, in the form of `v`.
        """
        steps = _checked_steps(steps, generator)
        source = Source("v", v, known, self._spec(), "known")
        if known is None and not source.masked:
            raise ValueError("v marks no value as missing. Pass known, or known='finite' for NaN.")
        if isinstance(v, Tensor):
            same_device("v", v, "the model", self.hidden_bias)
        with self._working() as energy:
            rows, clamp = source.take_all("nan")
            assert clamp is not None
            start = rows.where(clamp, energy.to_data(energy.units.mean(energy.b)))
            shape = torch.Size((source.count, *source.rows.shape))
            return self._continue(energy, start, shape, steps, clamp, mean, generator)

    def log_partition(
        self,
        method: str = "auto",
        *,
        data: Any = None,
        chains: int = 100,
        steps: int = 10_000,
        generator: torch.Generator | None = None,
        progress: bool = True,
    ) -> Estimate:
        """The logarithm of the partition function Z, which normalises the model's probabilities.

        Args:
            method: "exact" sums over the smaller layer, which may have up to 2²⁵ states. "ais" is
                annealed importance sampling, which tends to be too low. "reverse" anneals from
                the model's samples back, and tends to be too high. "auto" is exact where that takes
                no longer than annealing would: by default, up to about 20 hidden units.
            data: Typical rows. Annealing starts from their means as well as from the modes that a
                search finds. In "reverse" they stand for the model's samples, which by default a
                run of AIS supplies.
            chains: The number of annealed chains. The error is the standard error over them, and
                cannot show a mode that every chain misses: compare the two directions.
            steps: The number of temperatures.
            generator: The source of the random draws. By default torch's global one.
            progress: Whether a long run shows a progress bar.

        Returns:
            An `Estimate`. It is never below the bound that the data and the modes give.

        Raises:
            FloatingPointError: If annealing stays below that bound, even with more steps.
        """
        choice("method", method, ("auto", "exact", "ais", "reverse"))
        chains, steps = integer("chains", chains, 2, MAX_CHAINS), _checked_steps(steps, generator)
        with self._working() as energy:
            refuse_mps(energy.b.device)
            quick = _likelihood.exact_is_quick(energy, chains, steps)
            if method == "exact" or (method == "auto" and quick):
                return _likelihood.exact(energy.copy(torch.float64), progress)
            if data is not None:
                source = Source("data", Rows("data", data).filled(), None, self._spec())
                index = _spread(source.count, max(chains, _TYPICAL_ROWS + _LIKELY_ROWS))
                data = energy.standardize(source.take(index, "report").v)
                if data.is_cuda:
                    _kernels.synchronize()
            key, reverse = draw_key(generator, energy.b.device), method == "reverse"
            return _likelihood.annealed(energy, reverse, data, chains, steps, key, progress)

    def log_likelihood(
        self,
        v: Any,
        *,
        log_z: float | Estimate | None = None,
        generator: torch.Generator | None = None,
        progress: bool = True,
    ) -> Tensor:
        """log p(v) of each row, (rows,), in nats.

        Gradients flow to `v` if it needs them. For those of the parameters, use `fill_grad`.

        Args:
            v: (rows, ...) visible states, as `fit` takes them, with no missing values.
            log_z: A result of `log_partition`. By default that is called, with `v` as its data.
            generator: The source of that call's random draws.
            progress: Whether that call shows a progress bar if it runs long.
        """
        check_generator(generator)
        if log_z is not None:
            log_z = number("log_z", getattr(log_z, "value", log_z), -torch.inf)
        v = _complete(v)
        with self._working(v) as energy:
            scores = -self._each(v, None, _inference.free_energy, energy)
            if log_z is not None:
                return _probabilities(energy, scores - log_z, log_z)
            rows = None
            if len(scores):
                likely = scores.topk(min(len(scores), _LIKELY_ROWS)).indices.cpu()
                index = torch.cat([_spread(len(scores), _TYPICAL_ROWS), likely]).unique()
                rows = Rows("v", v).take(index)
            return scores - self.log_partition(data=rows, generator=generator, progress=progress)[0]

    def pseudo_likelihood(
        self, v: Any, sites: int | None = None, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Σ_i log p(v_i | the other units) of each row, for binary or categorical units.

        Gradients flow to `v` if it needs them, and not to the model.

        Args:
            v: (rows, ...) visible states, as `fit` takes them, with no missing values.
            sites: If given, the sum is estimated from that many random variables.
            generator: The source of the random draws. By default torch's global one.

        Returns:
            (rows,), in nats.
        """
        if self._units.family == "gaussian":
            raise ValueError("Gaussian units have no closed pseudo-likelihood. Use log_likelihood.")
        count = self._spec().sites
        chosen = list(range(count))
        if sites is not None:
            sites = integer("sites", sites, 1, count)
            chosen = torch.randperm(count, generator=fork(generator), device="cpu")[:sites].tolist()

        def total(energy: Energy, rows: Batch) -> Tensor:
            parts = rows.v.split(max(1, 2**19 // len(energy.c)))
            return torch.cat([_likelihood.pseudo_likelihood(energy, p, chosen) for p in parts])

        with self._working(v) as energy:
            return self._each(_complete(v), None, total, energy) * (count / len(chosen))

    def _rounds(self) -> int:
        """Those of the inference of unknown values, which only a model of complete rows needs."""
        return _inference.MEAN_FIELD_ROUNDS if self.state.complete_rows.shape[0] else 0

    def _known_share(self) -> Tensor | None:
        return self.state.known_share if len(self.state.known_share) else None

    def _rows(self, v: Tensor, dtype: torch.dtype) -> Tensor:
        rows = self._units.rows("v", v, math.prod(self._shape), dtype)
        same_device("v", rows, "the model", self.hidden_bias)
        return self._units.checked("v", rows)

    def _each(
        self,
        v: Any,
        mask: Any,
        function: _inference.Function,
        energy: Energy,
        source: Source | None = None,
    ) -> Tensor:
        """Applies `function` to `v` as checked rows: a tensor whole, and other data in chunks."""
        if mask is None and _is_dense(v):
            return function(energy, Batch(self._rows(v, energy.weight.dtype)))
        source = source or Source("v", v, mask, self._spec(energy.weight.dtype))
        if not _is_whole(v):
            return _inference.in_chunks(function, energy, source)
        values = values_and_known("v", v)[0]
        same_device("v", values, "the model", self.hidden_bias)
        return function(energy, source.spec.flatten("v", values, source.known(values), "nan"))

    def _shaped(self, v: Tensor, mean: bool) -> Tensor:
        if self._units.categories > 1:
            return self._units.sites(v) if mean else self._units.sites(v).argmax(2)
        return v.unflatten(1, self._shape).to(self.hidden_bias.dtype)

    def _from_hidden(self, h: Tensor, generator: torch.Generator | None) -> Tensor:
        with self._working() as energy:
            v = energy.draw_visible(h.to(energy.c.dtype), draw_key(generator, h.device), 0)
            return self._shaped(energy.to_data(v), False)

    def _continue(
        self,
        energy: Energy,
        start: Tensor,
        shape: torch.Size,
        steps: int,
        clamp: Tensor | None,
        mean: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        """Chains from the flat rows `start`, in the form of data of this `shape`."""
        share = self._known_share()

        def run(rows: slice) -> Tensor:
            held = clamp if clamp is None or len(clamp) == 1 else clamp[rows]
            v = _inference.run_chains(energy, start[rows], steps, held, mean, generator, share)
            return v.to(self.hidden_bias.dtype)

        rows = _inference.in_blocks(energy, len(start), run)
        if shape[1:].numel() == rows.shape[1]:
            return rows.view(shape)
        sites = self._units.sites(rows).unflatten(1, shape[1:])
        return sites if mean else sites.argmax(-1)


def _is_dense(v: Any) -> bool:
    return isinstance(v, Tensor) and v.layout == torch.strided and not isinstance(v, MaskedTensor)


def _is_whole(v: Any) -> bool:
    """Whether `v` is worked on as one tensor. Chunks would cut it off from its gradient."""
    return _is_dense(v) or needs_grad(v)


def _complete(v: Any) -> Any:
    """`v`, or an error if it has missing values."""
    return as_tensor("v", v) if _is_whole(v) else Rows("v", v)


def _spread(count: int, most: int) -> Tensor:
    """The numbers of up to `most` evenly spaced rows."""
    taken = min(count, most)
    return torch.arange(taken, device="cpu") * count // taken


def _checked_steps(steps: int, generator: torch.Generator | None) -> int:
    check_generator(generator)
    return integer("steps", steps, 1, MAX_STEPS)


def _probabilities(energy: Energy, log_p: Tensor, log_z: float) -> Tensor:
    """`log_p`, or an error if the `log_z` that the user gave makes a probability exceed 1."""
    if energy.units.family == "gaussian":  # a density may
        return log_p
    message = "log_z is too low: it gives a row a probability above 1. Leave it out, or pass "
    message += "log_partition(data=v)."
    return log_p + _kernels.nan_outside(log_p, -math.inf, 1e-4 * (1 + abs(log_z)), message)
