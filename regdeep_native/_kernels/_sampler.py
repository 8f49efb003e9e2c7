"""Draws of units, Gibbs chains and contrastive divergence, each by the best way for its size."""

from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._args.gibbs import check_range, range_message
from .._utils.checks import math_dtype
from .._utils.devices import full_precision
from . import _backend, _faults
from ._backend import dense
from ._training import trains_natively

# A block on a GPU reads the weights for its two chains alone, where cuBLAS shares them between
# all. That wins while launches dominate: up to about this many weights, and weights times chains.
_ONE_LAUNCH_WEIGHTS = 2**20
_ONE_LAUNCH_WORK = 2**27
# A native call returns after about this many multiply-adds on the CPU, or steps on a GPU, so that
# Ctrl-C works.
_CALL_WORK = 2**33
_CALL_STEPS = 2**12
_LEAST_STEPS = 128


def draw(
    activation: Tensor,
    bias: Tensor | None,
    kind: tuple[str, int],
    key: Tensor,
    half_step: int = 0,
    update: int = 0,
) -> Tensor:
    """States for (rows, units) activations in float32 or float64. `kind` has the categories."""
    activation = dense(activation, activation.dtype)
    state = torch.empty_like(activation)
    if state.numel():
        _C.gibbs_draw(
            _backend.select(state.device),
            input=activation,
            bias=None if bias is None else dense(bias, state.dtype),
            family=getattr(_C.Family, kind[0]),
            categories=kind[1],
            key=key,
            half_step=half_step,
            update=update,
            state=state,
        )
    return state


class Sampler:
    """A checked binary RBM, in the computing dtype, with the key of one call."""

    def __init__(
        self, weight: Tensor, visible_bias: Tensor, hidden_bias: Tensor, steps: int, key: Tensor
    ) -> None:
        self.backend = _backend.select(weight.device)
        self.dtype, self.steps, self.key = math_dtype(weight.dtype), steps, dense(key, key.dtype)
        self.weight = dense(weight, self.dtype)
        self.visible_bias = dense(visible_bias, self.dtype)
        self.hidden_bias = dense(hidden_bias, self.dtype)

    def sample(self, visible: Tensor, clamp: Tensor | None) -> tuple[Tensor, Tensor]:
        """The last visible and hidden states."""
        visible = self._copy_in("visible", visible, self.weight.new_empty(visible.shape))
        return visible, self._run(visible, clamp)

    def divergence(self, data: Tensor, chains: Tensor | None) -> list[Tensor]:
        """The three gradients, and the chains' new state."""
        rows, count = data.shape[0], (data if chains is None else chains).shape[0]
        work = self.weight.numel() * (2 * rows + count * (2 * self.steps + 1))
        if rows and trains_natively(data.device, work, self.steps):
            return self._fused_divergence(data, chains)
        # The data's rows and then the chains', so that one product gives the whole gradient.
        visible = self.weight.new_empty((rows + count, self.weight.shape[1]))
        hidden = self._empty_hidden(rows + count)
        self._copy_in("data", data, visible[:rows])
        on_gpu = self.backend.is_cuda  # where the chains leave their probabilities on their way
        first, last = (hidden[:rows], hidden[rows:]) if on_gpu else (None, None)
        if chains is None:
            self._run(visible[rows:].copy_(visible[:rows]), first=first, last=last)
        else:
            self._run(self._copy_in("chains", chains, visible[rows:]), last=last)

        most = len(hidden) + 1 if on_gpu else max(_LEAST_STEPS, _CALL_WORK // self.weight.numel())
        missing = len(hidden) if not on_gpu else 0 if chains is None else rows
        with full_precision(data.device):
            for row in range(0, missing, most):
                part = slice(row, min(row + most, missing))
                torch.addmm(self.hidden_bias, visible[part], self.weight.T, out=hidden[part])
                hidden[part].sigmoid_()
            shares = hidden.new_full((rows + count, 1), 1 / count if rows else 0.0)
            shares[:rows].fill_(-1 / max(rows, 1))
            hidden *= shares
            (h, v), *rest = zip(hidden.split(most), visible.split(most), strict=True)
            gradients = h.T @ v, visible.T @ shares[:, 0], hidden.sum(0)
            for h, v in rest:
                gradients[0].addmm_(h.T, v)
        return [*gradients, visible[rows:].clone()]

    def _fused_divergence(self, data: Tensor, chains: Tensor | None) -> list[Tensor]:
        gradients = [*map(torch.empty_like, (self.weight, self.visible_bias, self.hidden_bias))]
        end = self.weight.new_empty((data if chains is None else chains).shape)
        data = dense(data, self.dtype)
        start = None if chains is None else dense(chains, self.dtype)
        _C.divergence(
            self.backend,
            weight=self.weight,
            data=data,
            visible_bias=self.visible_bias,
            hidden_bias=self.hidden_bias,
            weight_velocity=gradients[0],
            visible_velocity=gradients[1],
            hidden_velocity=gradients[2],
            key=self.key,
            steps=self.steps,
            start=start,
            end=end,
            data_fault=self._watch("data", data),
            start_fault=self._watch("chains", start),
        )
        return [*gradients, end]

    def _watch(self, name: str, states: Tensor | None) -> _faults.Fault | None:
        """Checks states on the CPU, and gives a GPU what it needs to report them."""
        if self.backend.is_cuda:
            return _faults.fault(self.backend, range_message(name))
        if states is not None:
            check_range(name, states)
        return None

    def _copy_in(self, name: str, states: Tensor, into: Tensor) -> Tensor:
        if self.backend.is_cuda:
            _faults.screen(states, 0, 1, range_message(name), into)
        else:
            check_range(name, into.copy_(states))
        return into

    def _empty_hidden(self, rows: int) -> Tensor:
        return self.weight.new_empty((rows, len(self.weight)))

    def _run(
        self,
        visible: Tensor,
        clamp: Tensor | None = None,
        first: Tensor | None = None,
        last: Tensor | None = None,
    ) -> Tensor:
        """Advances `visible` in place, and returns the hidden state.

        On a GPU, `first` and `last` get p(h | v) before and after.
        """
        hidden, weight = self._empty_hidden(len(visible)), self.weight
        work = len(visible) * weight.numel()
        if work == 0:
            return hidden
        on_gpu = self.backend.is_cuda
        if on_gpu and not (
            work <= _ONE_LAUNCH_WORK
            and weight.numel() <= _ONE_LAUNCH_WEIGHTS
            and _C.chain_fits(weight.shape[1], weight.shape[0], weight.element_size())
        ):
            with full_precision(weight.device):
                self._run_on_cublas(visible, hidden, clamp, first, last)
            return hidden
        chains, most = len(visible), _CALL_STEPS
        if not on_gpu:
            # A call packs the weights, which pays after a few hundred steps of a chain.
            budget = max(_LEAST_STEPS, _CALL_WORK // (weight.numel() + 4096))
            chains = min(chains, max(_LEAST_STEPS, budget // min(self.steps, 32)))
            most = budget // chains
        calls = (
            (row, done)
            for row in range(0, len(visible), chains)
            for done in range(0, self.steps, most)
        )
        for row, done in calls:
            count = min(most, self.steps - done)
            if on_gpu and done and not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(weight.device)  # or minutes of work would queue up
            parts: list[Any] = [visible, hidden, clamp]
            if chains < len(visible):
                parts = [t if t is None or t.dim() == 1 else t[row : row + chains] for t in parts]
            _C.gibbs_chain(
                self.backend,
                weight=weight,
                visible=parts[0],
                visible_bias=self.visible_bias,
                hidden_bias=self.hidden_bias,
                clamp=parts[2],
                key=self.key,
                first_step=done,
                steps=count,
                first_chain=row,
                hidden=parts[1],
                first_probability=first if done == 0 else None,
                last_probability=last if done + count == self.steps else None,
            )
        return hidden

    def _run_on_cublas(
        self,
        visible: Tensor,
        hidden: Tensor,
        clamp: Tensor | None,
        first: Tensor | None,
        last: Tensor | None,
    ) -> None:
        split = self.dtype == torch.float32 and _backend.gpu(self.backend.device).has_bfloat16
        up, down = (
            _Layer(self, hidden, self.hidden_bias, visible, self.weight.T),
            _Layer(self, visible, self.visible_bias, hidden, self.weight),
        )
        if split:
            up.terms, down.terms = terms = _terms(len(hidden), hidden), _terms(len(hidden), visible)
        # The starting states need not be binary, so their product is always a plain one.
        up.feed(0, probability=first)
        if split:
            weights = _terms(len(self.weight), visible), _terms(visible.shape[1], hidden)
            _C.split_weights(self.backend, weight=self.weight, up=weights[0], down=weights[1])
            up.split, down.split = (terms[1], weights[0].T), (terms[0], weights[1].T)
            if clamp is not None:  # nor need clamped units be, so they join each chain's bias
                up.bias = torch.addmm(up.bias, visible * clamp, self.weight.T)
        for step in range(self.steps):
            final = step + 1 == self.steps
            if step:
                up.feed(2 * step, keeps=final or not split)
            down.feed(2 * step + 1, clamp, keeps=final or not split)
        if last is not None:
            up.terms = None
            up.feed(0, probability=last, keeps=False)


def _terms(rows: int, layer: Tensor) -> Tensor:
    """Zeros for rows over the units of `layer`, in the tensor cores' form of csrc/gibbs/args.h."""
    return layer.new_zeros((rows, _C.terms_width(layer.shape[1])), dtype=torch.bfloat16)


class _Layer:
    """Draws one layer on a GPU, after a product by cuBLAS.

    With `split` factors the product runs on the tensor cores, and keeps float32's accuracy: binary
    states are exact in bfloat16, and a weight is the exact sum of three bfloat16 terms.
    """

    def __init__(
        self, sampler: Sampler, state: Tensor, bias: Tensor, source: Tensor, weight: Tensor
    ) -> None:
        self.sampler, self.state, self.bias = sampler, state, bias
        self.factors, self.input = (source, weight), torch.empty_like(state)
        self.terms: Tensor | None = None  # the state, as the other layer's split factor
        self.split: tuple[Tensor, Tensor] | None = None

    def feed(
        self,
        half_step: int,
        clamp: Tensor | None = None,
        probability: Tensor | None = None,
        keeps: bool = True,
    ) -> None:
        if self.split is None:
            torch.mm(*self.factors, out=self.input)
        else:
            torch.mm(*self.split, out_dtype=torch.float32, out=self.input)
        _C.gibbs_draw(
            self.sampler.backend,
            input=self.input,
            bias=self.bias,
            family=_C.Family.bernoulli,
            categories=1,
            clamp=clamp,
            key=self.sampler.key,
            half_step=half_step,
            update=0,
            state=self.state if keeps else None,
            probability=probability,
            terms=self.terms,
        )
