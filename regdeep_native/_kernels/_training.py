"""The native trainer of dense RBMs, and how much work one call of it should get."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .. import _C
from . import _backend

VELOCITIES = ("weight_velocity", "visible_velocity", "hidden_velocity")
MEMORY = (*VELOCITIES, "feature_offset", "hidden_offset", "chains")
# The multiply-adds of about a fifth of a second, after which a call returns so that Ctrl-C works.
_CPU_WORK, _GPU_WORK = 2**35, 2**39
# On a GPU, a Gibbs step takes at least as long as this many.
_STEP_WORK = 2**26
_MOST_GPU_BATCHES = 200


def batches_at_once(device: torch.device, work: int, steps: int) -> int:
    """How many batches of `work` multiply-adds to run between checkpoints; 0 if one is too long."""
    if device.type != "cuda":
        return _CPU_WORK // work
    return min(_MOST_GPU_BATCHES, _GPU_WORK // (work + steps * _STEP_WORK))


def trains_natively(device: torch.device, work: int, steps: int) -> bool:
    """A larger batch hides its launches on a GPU too, and there cuBLAS's products are faster."""
    return work <= _CPU_WORK and batches_at_once(device, work, steps) > 0


def train_rbm(
    parameters: Sequence[Tensor],
    memory: Mapping[str, Tensor],
    *,
    family: str,
    categories: int,
    basis: Tensor | None,
    data: Tensor,
    rows: Mapping[str, Tensor | bool | None],
    row_weights: Tensor | None,
    batch: int,
    key: Tensor,
    first_update: int,
    steps: int,
    rates: Sequence[float],
    **settings: float,
) -> None:
    """Runs `RbmTraining` of csrc/gibbs/args.h, which changes `parameters` and `memory` in place.

    `memory` has any of `MEMORY`. `settings` are the struct's fields from `momentum` on. `rows` says
    how to read `data`: by `index` and `known`, or by `starts`, `sites` and `only_stored`.
    """
    weight, visible_bias, hidden_bias = parameters
    _C.train_rbm(
        _backend.select(weight.device),
        weight=weight,
        data=_backend.dense(data, weight.dtype),
        visible_bias=visible_bias,
        hidden_bias=hidden_bias,
        key=key,
        steps=steps,
        family=getattr(_C.Family, family),
        categories=categories,
        basis=basis,
        row_weights=row_weights,
        batch=batch,
        first_update=first_update,
        weight_lr=rates[0],
        visible_lr=rates[1],
        hidden_lr=rates[2],
        **{
            name: value.contiguous() if isinstance(value, Tensor) else value
            for name, value in rows.items()
        },
        **settings,
        **memory,
    )
