"""What SGD and AdamW share: the decay clock, eager state, checkpoints and the native call."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    ParamsT,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from .. import _kernels
from .._utils.checks import integer, number
from .._utils.stored import FORMAT, check_format

ParamGroup = dict[str, Any]


def decay_settings(
    group: ParamGroup, beta: str = "pwd_beta", period: str = "pwd_period"
) -> tuple[float, int, bool]:
    """A group's checked beta and period, and whether its frozen parameters decay."""
    hint = f"To turn periodic decay off, pass {beta}=1."
    return (
        number(beta, group[beta], 0.0, 1.0),
        integer(period, group[period], 1, hint=hint),
        bool(group.get("pwd_frozen")),
    )


def learning_rate(group: ParamGroup) -> float | Tensor:
    lr = group["lr"]
    if isinstance(lr, Tensor):
        if lr.numel() != 1:
            raise ValueError(f"lr as a tensor must hold one value, got shape {tuple(lr.shape)}.")
        if not lr.is_cpu:
            return lr
    return number("lr", lr)


def check_groups(groups: list[ParamGroup]) -> None:
    for group in groups:
        check_format("the state dict", group.get("regdeep_format", FORMAT))


class NativeOptimizer(Optimizer):
    """The base of SGD and AdamW.

    The count of updates is one tensor that every group holds as "pwd_clock", so that it is in each
    checkpoint and on the parameters' device.
    """

    _rule: _kernels.Rule

    def __init__(self, params: ParamsT, defaults: ParamGroup) -> None:
        if defaults["differentiable"]:
            raise ValueError(
                "differentiable=True needs a torch.optim optimizer: this step is native."
            )
        super().__init__(params, defaults)

    def _settings(self, group: ParamGroup) -> _kernels.Settings:
        """The group's options, checked. They are read at every step, since schedulers set them."""
        raise NotImplementedError

    def _state_keys(self, settings: _kernels.Settings) -> list[str]:
        raise NotImplementedError

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Only on request, as in torch: Lightning refuses to clip gradients for such an optimizer.
        return bool(self.defaults["fused"])

    @property
    def pwd_step(self) -> int:
        """The number of updates applied so far. On a GPU, reading it waits for the GPU."""
        return int(self.param_groups[0]["pwd_clock"][0])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. It joins the clock of the whole run.

        Args:
            param_group: A dict of "params" and any options, as in torch.
        """
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "optimizer contains a parameter group with duplicate")
            super().add_param_group(param_group)
        group = self.param_groups.pop()
        settings = self._settings(group)
        # A tied parameter that is listed twice is updated once.
        firsts = sorted(
            {param: i for i, param in reversed(list(enumerate(group["params"])))}.values()
        )
        for key in ("params", "param_names"):
            if key in group:
                group[key] = [group[key][i] for i in firsts]
        # State is made now: torch's distributed checkpoint takes a dummy step if it finds none.
        trained = [
            p
            for p in group["params"]
            if p.requires_grad and not p.is_meta and not torch.nn.parameter.is_lazy(p)
        ]
        for param in trained:
            _kernels.check_param(param)
        for param in trained:
            _kernels.conform_state(self.state[param], param, self._state_keys(settings))
        clock = self.param_groups[0]["pwd_clock"] if self.param_groups else None
        if clock is None:
            clock = _kernels.new_clock(trained[0].device if trained else torch.device("cpu"))
        group.update(pwd_clock=clock, regdeep_format=FORMAT)
        self.param_groups.append(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "pwd_clock" in self.param_groups[0]:
            self._set_clock(self.param_groups[0]["pwd_clock"])

    def _set_clock(self, clock: Tensor) -> None:
        for group in self.param_groups:
            group["pwd_clock"] = clock

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of this class, or of the torch.optim class of the same name.

        Options that the state dict lacks, such as `pwd_beta` in torch's, keep their values.

        Args:
            state_dict: A result of `state_dict()`. It is checked before anything changes.
        """
        loaded: dict[Tensor, _kernels.State] = {}

        # As the last and the first hook, these see what the user's hooks made and leave them ours.
        def before(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._read_checkpoint(saved, loaded)
            return {"state": {}, "param_groups": groups}

        handles = (
            self.register_load_state_dict_pre_hook(before),
            # torch would cast the state to each parameter's dtype, which loses 16-bit ones' digits.
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(loaded), prepend=True
            ),
        )
        with handles[0], handles[1]:
            super().load_state_dict(state_dict)

    def _read_checkpoint(
        self, saved: dict[str, Any], states: dict[Tensor, _kernels.State]
    ) -> list[ParamGroup]:
        """Checks a state dict, fills `states` with copies of its state, and returns its groups."""
        check_groups(saved["param_groups"])
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(dict.fromkeys(group["params"])) for group in saved["param_groups"]]
        if sizes != saved_sizes:
            raise ValueError(
                f"the state dict has groups of {saved_sizes} parameters, but the optimizer has "
                f"{sizes}."
            )
        groups, updates = [], 0
        for own, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            if ("betas" in own) != ("betas" in theirs):
                raise ValueError(
                    f"the state dict is not that of an {type(self).__name__} optimizer."
                )
            group = {
                **own,
                **theirs,
                "params": list(dict.fromkeys(theirs["params"])),
                "regdeep_format": FORMAT,
            }
            keys = self._state_keys(self._settings(group))
            for param, index in zip(own["params"], group["params"], strict=True):
                state = {
                    key: value.detach().clone() if isinstance(value, Tensor) else value
                    for key, value in saved["state"].get(index, {}).items()
                    if value is not None
                }
                updates = max(updates, int(state.get("step", 0)))
                if "momentum_buffer" in state:
                    state.setdefault("step", 1)
                if state or param.requires_grad:
                    _kernels.conform_state(state, param, keys)
                    states[param] = state
            groups.append(group)
        if "pwd_clock" in saved["param_groups"][0]:
            updates = int(saved["param_groups"][0]["pwd_clock"][0])
        groups[0]["pwd_clock"] = _kernels.new_clock(
            self.param_groups[0]["pwd_clock"].device, updates
        )
        return groups

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        # torch's wrapper of `step` takes as long as a small model's update, so it runs on need.
        # No public call tells whether a profiler is on or a hook is registered.
        observed = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            needed = (
                torch.compiler.is_compiling()
                or torch.autograd._profiler_enabled()
                or self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
            )
            return (observed if needed else func)(self, *args, **kwargs)

        return step

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update the parameters, and decay them if this update ends a period.

        Args:
            closure: A function that evaluates the model again and returns the loss, as in torch.

        Returns:
            The closure's loss, or None without one.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            self._update_outside_graph()
        else:
            self._update()
        return loss

    def _groups(self) -> list[_kernels.Group]:
        return [
            _kernels.Group(group["params"], None, self.state, self._settings(group))
            for group in self.param_groups
        ]

    def _update(self) -> None:
        groups, clock = self._groups(), self.param_groups[0]["pwd_clock"]
        scaler = self.__dict__.get("grad_scale"), self.__dict__.get("found_inf")
        if _kernels.try_step(self._rule, groups, clock, *scaler):
            return
        # The model may have been moved, cast, unfrozen or given new storage since the last step.
        devices = []
        for group in groups:
            for param, grad, _ in group.members():
                if _kernels.is_active(param, grad, group.settings):
                    _kernels.check_param(param)
                    _kernels.conform_state(
                        self.state[param], param, self._state_keys(group.settings)
                    )
                    devices.append(param.device)
        if devices and clock.device not in devices:
            self._set_clock(clock := clock.to(devices[0]))
        _kernels.general_step(self._rule, groups, clock, *scaler)

    # Unlike torch.compiler.disable, this does not import torch._dynamo, which takes seconds.
    _update_outside_graph = torch._disable_dynamo(_update)
