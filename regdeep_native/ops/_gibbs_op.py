"""The operators `draw_units`, `gibbs_sample` and `contrastive_divergence`.

Given a key, they are not random.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._args import gibbs as args
from .._kernels import define
from .._utils.checks import cast, math_dtype


def _fake_draw(activation: Tensor, units: str, key: Tensor) -> Tensor:
    args.check_activation(activation, units)
    return activation.new_empty(activation.shape)


def _draw(activation: Tensor, units: str, key: Tensor) -> Tensor:
    categories = args.check_activation(activation, units)
    args.check_key(key, "activation", activation)
    rows = cast(activation.flatten(1), math_dtype(activation.dtype))
    state = _kernels.draw(rows, None, (units, categories), _kernels.dense(key, key.dtype))
    return cast(state if activation.dim() == 2 else state.view_as(activation), activation.dtype)


def _check_sample(visible: Tensor, weight: Tensor, clamp: Tensor | None) -> None:
    args.check_states("visible", visible, weight)
    if clamp is not None:
        args.check_clamp(clamp, visible)


def _check_divergence(data: Tensor, weight: Tensor, chains: Tensor | None) -> None:
    args.check_states("data", data, weight)
    if chains is not None:
        args.check_chains(chains, data, weight)


def _fake_sample(
    visible: Tensor, w: Tensor, b: Tensor, c: Tensor, steps: int, clamp: Tensor | None, key: Tensor
) -> tuple[Tensor, Tensor]:
    args.check_model(w, b, c, steps)
    _check_sample(visible, w, clamp)
    return w.new_empty(visible.shape), w.new_empty((visible.shape[0], w.shape[0]))


def _sample(
    visible: Tensor, w: Tensor, b: Tensor, c: Tensor, steps: int, clamp: Tensor | None, key: Tensor
) -> tuple[Tensor, Tensor]:
    args.check_model(w, b, c, steps)
    args.check_key(key, "weight", w)
    _check_sample(visible, w, clamp)
    if clamp is not None:
        clamp = (clamp[0] if clamp.shape[:-1] == (1,) else clamp).contiguous()
    visible, hidden = _kernels.Sampler(w, b, c, steps, key).sample(visible, clamp)
    return cast(visible, w.dtype), cast(hidden, w.dtype)


def _fake_divergence(
    data: Tensor, w: Tensor, b: Tensor, c: Tensor, steps: int, chains: Tensor | None, key: Tensor
) -> tuple[Tensor, ...]:
    args.check_model(w, b, c, steps)
    _check_divergence(data, w, chains)
    gradients = [t.new_empty(t.shape) for t in (w, b, c)]
    return *gradients, w.new_empty((data if chains is None else chains).shape)


def _divergence(
    data: Tensor, w: Tensor, b: Tensor, c: Tensor, steps: int, chains: Tensor | None, key: Tensor
) -> tuple[Tensor, ...]:
    args.check_model(w, b, c, steps)
    args.check_key(key, "weight", w)
    _check_divergence(data, w, chains)
    results = _kernels.Sampler(w, b, c, steps, key).divergence(data, chains)
    return tuple(cast(t, like.dtype) for t, like in zip(results, (w, b, c, w), strict=True))


def _operator(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """A function that runs the operator on tensors that need no gradient."""
    registered = define(schema, torch.no_grad()(real), fake)
    return lambda *values: (real if _kernels.can_bypass(*values) else registered)(*values)


_MODEL = "Tensor weight, Tensor visible_bias, Tensor hidden_bias, int steps"
DRAW = _operator(
    "draw_units(Tensor activation, str units, Tensor key) -> Tensor", _draw, _fake_draw
)
SAMPLE = _operator(
    f"gibbs_sample(Tensor visible, {_MODEL}, Tensor? clamp, Tensor key) -> (Tensor, Tensor)",
    _sample,
    _fake_sample,
)
DIVERGENCE = _operator(
    f"contrastive_divergence(Tensor data, {_MODEL}, Tensor? chains, Tensor key) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _divergence,
    _fake_divergence,
)
