"""Periodic regularizers for any optimizer."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _kernels
from .._utils.checks import as_tensor, integer, math_dtype, number
from ._native import ParamGroup, decay_settings
from ._wrapper import Wrapper


class _Decay(Wrapper):
    """The base of the two decays.

    `_state` names a group's list with a dict for each parameter, or None if it does not decay.
    """

    _state: str

    def _new_state(self, param: Tensor) -> _kernels.State | None:
        raise NotImplementedError

    def _check(self, group: ParamGroup) -> None:
        decay_settings(group, *self._options)

    def _completed(self, group: ParamGroup) -> ParamGroup:
        group = super()._completed(group)
        params = group["params"]
        if self._state not in group:
            # A tied parameter that is listed twice has one state, in its last place.
            last = {param: index for index, param in enumerate(params)}
            group[self._state] = [
                self._new_state(p) if last[p] == i else None for i, p in enumerate(params)
            ]
        self._conform(group)
        return group

    def _conform(self, group: ParamGroup) -> None:
        for param, state in zip(group["params"], group[self._state], strict=True):
            if state is not None and not param.is_meta and not torch.nn.parameter.is_lazy(param):
                _kernels.check_param(param)
                _kernels.conform_state(state, param, [key for key in state if key == "anchor"])

    def _groups(self) -> list[_kernels.Group]:
        groups = []
        for group in self.param_groups:
            beta, period, frozen = decay_settings(group, *self._options)
            pairs = zip(group["params"], group[self._state], strict=True)
            states = {param: state for param, state in pairs if state is not None and beta != 1}
            settings = _kernels.Settings(beta=beta, period=period, decays_frozen=frozen)
            groups.append(
                _kernels.Group([*states], [None] * len(states), [*states.values()], settings)
            )
        return groups

    def _after_step(self, clock: Tensor) -> None:
        if not _kernels.try_step(_kernels.Rule.decay, self._groups(), clock):
            for group in self.param_groups:
                self._conform(group)
            self._commit(self.param_groups, clock)
            _kernels.general_step(
                _kernels.Rule.decay, self._groups(), self.param_groups[0][self._clock]
            )


class PeriodicDecay(_Decay):
    """Add the periodic weight decay of `SGD` to any optimizer. Use the result in its place.

    Args:
        optimizer: Any `torch.optim` optimizer. Its groups may be those of `pwd_groups`.
        pwd_beta, pwd_period: As in `SGD`, for the groups that do not set their own.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = PeriodicDecay(torch.optim.RMSprop(model.parameters()), 0.5, 100)
    """

    _clock, _state = "pwd_clock", "pwd_state"

    def __init__(self, optimizer: Optimizer, pwd_beta: float = 1.0, pwd_period: int = 1) -> None:
        super().__init__(optimizer, {"pwd_beta": pwd_beta, "pwd_period": pwd_period})

    def _new_state(self, param: Tensor) -> _kernels.State:
        return {}


class AnchoredDecay(_Decay):
    """Pull parameters back toward fixed values, every so many updates (section 7.2.3).

    A parameter w with the anchor a becomes  a + anchor_beta · (w − a).

    Args:
        optimizer: Any optimizer, this package's included.
        anchor_beta, anchor_period: As `pwd_beta` and `pwd_period`. A group may set its own.
        anchors: The parameters to hold at their present values, or a mapping from parameters to
            values. Other parameters are left alone. By default all that the optimizer has now.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = AnchoredDecay(SGD(model.parameters(), 0.1), 0.5, 100)
    """

    _clock, _state = "anchor_clock", "anchor_state"
    _anchors: Mapping[Tensor, Tensor] = {}

    def __init__(
        self,
        optimizer: Optimizer,
        anchor_beta: float,
        anchor_period: int = 1,
        anchors: Iterable[Tensor] | Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        own = {p for group in getattr(optimizer, "param_groups", []) for p in group["params"]}
        if not isinstance(anchors, Mapping):
            anchors = {param: param for param in (own if anchors is None else anchors)}
        if not own.issuperset(anchors):
            raise ValueError("anchors must be keyed by parameters that the optimizer has.")
        self._anchors = anchors
        super().__init__(optimizer, {"anchor_beta": anchor_beta, "anchor_period": anchor_period})
        del self._anchors

    def _new_state(self, param: Tensor) -> _kernels.State | None:
        if param not in self._anchors:
            return None
        anchor = as_tensor("each of anchors", self._anchors[param]).detach()
        return {"anchor": anchor.to(math_dtype(param.dtype), copy=True)}


class PeriodicMaxNorm(Wrapper):
    """Bound the length of each unit's incoming weights, every so many updates (section 5.3.3).

    A unit is a slice along the first dimension. Parameters of one dimension, such as biases, and
    frozen ones are left alone.

    Args:
        optimizer: Any optimizer, this package's included.
        max_norm: The largest Euclidean norm. A group may set its own, or `math.inf` for none.
        max_norm_period: The number of updates from one projection to the next.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = PeriodicMaxNorm(SGD(model.parameters(), 0.1), 3.0, 100)
    """

    _clock = "max_norm_clock"

    def __init__(self, optimizer: Optimizer, max_norm: float, max_norm_period: int = 1) -> None:
        super().__init__(optimizer, {"max_norm": max_norm, "max_norm_period": max_norm_period})

    def _check(self, group: ParamGroup) -> None:
        if group["max_norm"] != math.inf:
            number("max_norm", group["max_norm"], 1e-30)
        integer("max_norm_period", group["max_norm_period"], 1)

    def _after_step(self, clock: Tensor) -> None:
        clock[0] += 1
        for group in self.param_groups:
            due = clock[0] % group["max_norm_period"] == 0
            # A GPU is not asked whether it is due: it multiplies by one when it is not.
            if group["max_norm"] == math.inf or (due.is_cpu and not due):
                continue
            for param in group["params"]:
                if param.dim() > 1 and param.requires_grad:
                    dims, dtype = tuple(range(1, param.dim())), math_dtype(param.dtype)
                    norm = torch.linalg.vector_norm(param, dim=dims, keepdim=True, dtype=dtype)
                    factor = (group["max_norm"] / norm).clamp(max=1)
                    param *= factor if due.is_cpu else torch.where(due.to(param.device), factor, 1)
