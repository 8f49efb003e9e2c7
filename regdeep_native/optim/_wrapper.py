"""Wraps an optimizer, to run a regularizer after each of its steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _kernels
from .._utils.stored import FORMAT
from ._native import ParamGroup, check_groups


class Wrapper(Optimizer):
    """The base of the periodic regularizers. Their state lives in the inner optimizer's groups.

    A `GradScaler` does not call its step on an overflow, so the clock counts applied updates.
    """

    _clock: str

    def __init__(self, optimizer: Optimizer, options: ParamGroup) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer, got {type(optimizer).__name__}.")
        if any(self._clock in group for group in optimizer.param_groups):
            raise ValueError(
                f"the optimizer already has what {type(self).__name__} adds. Set "
                f"{' and '.join(options)} in its groups."
            )
        self._options = options
        groups = [self._completed(group) for group in optimizer.param_groups]
        self.__setstate__({"optimizer": optimizer})
        self._commit(groups, _kernels.new_clock(torch.device("cpu")))

    def _check(self, group: ParamGroup) -> None:
        raise NotImplementedError

    def _after_step(self, clock: Tensor) -> None:
        """Acts if this update ends a period, and advances the clock."""
        raise NotImplementedError

    def _completed(self, group: ParamGroup) -> ParamGroup:
        """A checked copy of `group`, with this class's entries."""
        group = {**self._options, **group, "regdeep_format": FORMAT}
        self._check(group)
        return group

    def _commit(self, groups: list[ParamGroup], clock: Tensor) -> None:
        first = next((p for group in groups for p in group["params"] if not p.is_meta), clock)
        clock = clock.to(first.device)
        for own, group in zip(self.param_groups, groups, strict=True):
            own.update(group, **{self._clock: clock})

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "_options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optimizer: Optimizer = state["optimizer"]
        # The inner optimizer makes and loads the state dict, so it calls the hooks for that.
        hooks = {k: v for k, v in vars(self.optimizer).items() if "state_dict_p" in k}
        super().__setstate__({**state, **hooks})

    param_groups = property(lambda self: self.optimizer.param_groups)
    state = property(
        lambda self: self.optimizer.state, lambda self, new: setattr(self.optimizer, "state", new)
    )
    defaults = property(lambda self: self.optimizer.defaults)

    @property
    def pwd_step(self) -> int:
        """The number of updates applied so far. On a GPU, reading it waits for the GPU."""
        return int(self.param_groups[0][self._clock][0])

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. It joins the clock of the whole run.

        Args:
            param_group: A dict of "params" and any options, as in torch.
        """
        self._check({**self._options, **param_group, "params": []})
        self.optimizer.add_param_group(param_group)
        *old, new = self.param_groups
        self._commit([*old, self._completed(new)], old[0][self._clock])

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of this class, or of the inner optimizer alone.

        Args:
            state_dict: A result of `state_dict()`.
        """
        check_groups(state_dict["param_groups"])
        prefix = self._clock.removesuffix("_clock")
        kept = [{k: v for k, v in g.items() if k.startswith(prefix)} for g in self.param_groups]
        self.optimizer.load_state_dict(state_dict)
        groups = [{**own, **group} for own, group in zip(kept, self.param_groups, strict=True)]
        self._commit([self._completed(group) for group in groups], groups[0][self._clock])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take the inner optimizer's step, and act if it ends a period.

        Args:
            closure: A function that evaluates the model again and returns the loss, as in torch.

        Returns:
            The closure's loss, or None without one.
        """
        return self._step(closure)

    @torch._disable_dynamo
    def _step(self, closure: Callable[[], Any] | None) -> Any:
        for group in self.param_groups:
            self._check(group)
        counts = not self._only_makes_state()
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        if counts:
            with torch.no_grad():
                self._after_step(self.param_groups[0][self._clock])
        return loss

    def _only_makes_state(self) -> bool:
        """Whether this is a distributed checkpoint's step, with no learning rate or gradient."""
        if self.state or any(group.get("lr", 1) != 0 for group in self.param_groups):
            return False
        grads = [p.grad for group in self.param_groups for p in group["params"] if p.requires_grad]
        return all(grad is not None and not grad.abs().sum() for grad in grads)
