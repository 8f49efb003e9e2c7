"""Moves a state dict of release 2bfe8eb into the groups that `pwd_groups` makes today."""

import functools
import gc
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from ._former import former_factors
from ._options import ParamGroup

# Groups that differ from that release's hold a number under this key, and so do their state dicts.
LAYOUT = "pwd_layout"
# {layer: {number: {parameter's name: place}}}. It is not in the groups, which torch saves, and it
# goes by layer because torch cannot swap a tensor that has a weak reference.
_PLACES = WeakIdKeyDictionary()

_FOR_EACH_PARAM = ("params", "param_names", "pwd_state", "anchor_state")
_SHAPED = (
    "momentum_buffer", "exp_avg", "exp_avg_sq", "exp_inf", "square_avg", "sum", "prev", "ax",
    "residual", "anchor",
)  # fmt: skip
# The lists in which torch's schedulers have an entry for each group.
_FOR_EACH_GROUP = (
    "base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "min_lrs", "base_momentums", "max_momentums",
)  # fmt: skip


class _Place(NamedTuple):
    """Where the release put a parameter."""

    call: object  # tells apart the groups of two calls of `pwd_groups`
    group: int
    order: int
    beta: float | None


def record_former(model: nn.Module, betas: Mapping[str, float], groups: list[ParamGroup]) -> None:
    """Marks the groups and remembers the release's, if those were different."""
    former = former_factors(model, betas)
    present = {param: group["pwd_beta"] for group in groups for param in group["params"]}
    if former is None or former == present:
        return
    layout = zlib.crc32(repr([(beta, present[param]) for param, beta in former.items()]).encode())
    call, numbers = object(), {beta: i for i, beta in enumerate(dict.fromkeys(former.values()))}
    places = {p: _Place(call, numbers[beta], i, beta) for i, (p, beta) in enumerate(former.items())}
    for layer in model.modules():
        if own := {name: places[p] for name, p in layer.named_parameters(recurse=False)}:
            _PLACES.setdefault(layer, {})[layout] = own
    for group in groups:
        group[LAYOUT] = layout


def _former_groups(groups: Sequence[ParamGroup]) -> list[list[tuple[Tensor, float | None]]]:
    """What the release made of the same program, which may add groups and drop parameters."""
    known = {
        (layout, getattr(layer, name, None)): place
        for layer, layouts in list(_PLACES.items())
        for layout, places in layouts.items()
        for name, place in places.items()
    }
    calls: dict[object, dict[int, list[tuple[int, Tensor, float | None]]]] = {}
    for index, group in enumerate(groups):
        for order, param in enumerate(group["params"]):
            place = known.get((group.get(LAYOUT), param), _Place(index, 0, order, None))
            members = calls.setdefault(place.call, {}).setdefault(place.group, [])
            members.append((place.order, param, place.beta))
    return [
        [(param, beta) for _, param, beta in sorted(call[number], key=lambda member: member[0])]
        for call in calls.values()
        for number in sorted(call)
    ]


def _check_shapes(param: Tensor, *states: Any) -> None:
    for state in () if nn.parameter.is_lazy(param) else states:
        for key in _SHAPED if isinstance(state, Mapping) else ():
            if isinstance(value := state.get(key), Tensor) and value.shape != param.shape:
                raise ValueError(
                    f"the state dict is another model's: its {key} has shape {tuple(value.shape)}, "
                    f"but that parameter has shape {tuple(param.shape)}."
                )


class Migration(NamedTuple):
    """How the saved groups became today's."""

    sources: list[int]  # for each group, the saved one whose options it has
    rates: list[Any]  # the `initial_lr` of each saved one

    def schedule(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A scheduler's state with an entry for each of today's groups."""
        state = dict(state)
        if "_schedulers" in state:
            state["_schedulers"] = [self.schedule(inner) for inner in state["_schedulers"]]
        # With as many groups as before, only the rates show which order the lists are in.
        if len(self.rates) != len(self.sources) or state.get("base_lrs") in (None, self.rates):
            for key in _FOR_EACH_GROUP:
                if isinstance(state.get(key), list) and len(state[key]) == len(self.rates):
                    state[key] = [state[key][source] for source in self.sources]
        return state

    def carry_schedulers(self, optimizer: Optimizer) -> None:
        """Migrates the state that the optimizer's schedulers have loaded, or will load next."""
        if self.sources == list(range(len(self.rates))):
            return
        # An optimizer has no reference to its schedulers, and they have no hooks.
        for scheduler in [o for o in gc.get_objects() if LRScheduler in type(o).__mro__]:
            own = vars(scheduler)
            if getattr(own.get("optimizer"), "param_groups", None) is not optimizer.param_groups:
                continue
            lists = {key: own[key] for key in _FOR_EACH_GROUP if key in own}
            if len(self.rates) == len(self.sources):
                lists.pop("lr_lambdas", None)  # a load leaves the functions in their places
            if own.get("last_epoch", 0) > 0:
                own.update(self.schedule(lists))
            own["load_state_dict"] = functools.partial(_load_schedule, scheduler, self)
            own["state_dict"] = functools.partial(_save_schedule, scheduler)


def _release(scheduler: LRScheduler) -> None:
    for name in ("load_state_dict", "state_dict"):
        vars(scheduler).pop(name, None)


def _load_schedule(scheduler: LRScheduler, migration: Migration, state_dict: Any) -> None:
    _release(scheduler)
    inner = {key: state_dict[key] for key in ["_schedulers"] if key in state_dict}
    scheduler.load_state_dict({**migration.schedule(state_dict), **inner})  # those see to their own


def _save_schedule(scheduler: LRScheduler) -> dict[str, Any]:
    _release(scheduler)
    return scheduler.state_dict()


def migrate(
    groups: Sequence[ParamGroup], state_dict: dict[str, Any]
) -> tuple[dict[str, Any], Migration | None]:
    """The state dict for `groups`, if it has those that the release made. Otherwise it as it is."""
    saved = state_dict.get("param_groups", [])
    if (
        not any(LAYOUT in group for group in groups)
        or not any("pwd_beta" in group for group in saved)
        or any(LAYOUT in group for group in saved)
        # A distributed checkpoint goes by names, and not by places.
        or not all(isinstance(index, int) for group in saved for index in group["params"])
    ):
        return state_dict, None
    former = _former_groups(groups)
    filled = [number for number, group in enumerate(saved) if group["params"]]
    if [len(saved[number]["params"]) for number in filled] != [*map(len, former)]:
        return state_dict, None
    places = {
        param: (number, at, beta)
        for number, members in zip(filled, former, strict=True)
        for at, (param, beta) in enumerate(members)
    }
    moved, sources, states, merges = [], [], state_dict.get("state", {}), False
    for own in groups:
        members = [places[param] for param in own["params"]]
        alike = [number for number, _, beta in members if beta in (None, own.get("pwd_beta"))]
        sources.append((alike or [number for number, _, _ in members] or [0])[0])
        group = dict(saved[sources[-1]])
        for key in (LAYOUT,) if alike else (LAYOUT, "pwd_beta", "pwd_frozen"):
            if key in own:
                group[key] = own[key]
        for key in group.keys() & _FOR_EACH_PARAM:
            group[key] = [saved[number][key][at] for number, at, _ in members]
        for at, param in enumerate(own["params"]):
            listed = [group[key][at] for key in ("pwd_state", "anchor_state") if key in group]
            _check_shapes(param, states.get(group["params"][at]), *listed)
        merges |= any(saved[number].get("lr") != group.get("lr") for number, _, _ in members)
        moved.append(group)
    if merges:
        warnings.warn(
            "The state dict is of release 2bfe8eb, whose groups were different and had different "
            "learning rates. A parameter whose β was corrected takes the rate of its new group.",
            stacklevel=3,
        )
    rates = [group.get("initial_lr") for group in saved]
    return {**state_dict, "param_groups": moved}, Migration(sources, rates)
