"""What follows the weights in a decay: the factors of biases and running statistics, and noise.

A parameter group must hold plain data, since torch saves all of it. So `pwd_groups` registers a
plan here and gives its groups the plan's number, and an optimizer exchanges that for the plan.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._utils.checks import math_dtype
from .._utils.devices import refuse_mps

PLAN = "pwd_plan"
# Where earlier releases put a group's normalisation layers.
STATISTICS = "pwd_statistics"

OPERATIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "product": math.prod,
    "max": max,
    "quotient": lambda factors: factors[0] / factors[1],
}
# {a layer of the model: {number: plan}}. A plan holds no layer, so it does not keep its key alive.
_PLANS = WeakIdKeyDictionary()


class Term(NamedTuple):
    """A factor that comes from earlier ones. Factor 0 is 1, and those of the weights follow it."""

    operation: str
    inputs: tuple[int, ...]
    power: float = 1.0


@dataclass
class Slot:
    """A layer's parameter. FSDP and `load_state_dict(assign=True)` put new tensors in its place."""

    table: Any
    name: str
    last: Tensor

    def get(self) -> Tensor:
        if self.name in self.table:  # pruning, for one, moves it to another name
            self.last = self.table[self.name]
        return self.last


class Norm(NamedTuple):
    buffers: dict[str, Any]  # the layer's own dict, since `Module.to` replaces its tensors
    eps: float


@dataclass
class Origin:
    """The call of `pwd_groups`, by which an earlier release's groups can be made again."""

    model: Callable[[], nn.Module | None]  # a weak reference
    betas: dict[str, float]
    factors: dict[str, float]  # of every parameter, by name

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (_gone, self.betas, self.factors)


def _gone() -> None:
    return None


@dataclass(eq=False)
class Plan:
    """Each bias and normalisation has the number of its factor."""

    weights: list[Slot]
    betas: list[float]
    terms: list[Term]
    biases: list[tuple[Slot, int]]
    norms: list[tuple[Norm, int]]
    origin: Origin | None = None
    padding: Sequence[tuple[Slot, int]] = ()  # each embedding's table, and its padding_idx
    _members: set[int] = field(default_factory=set)
    _known: dict[tuple[bool, ...], list[tuple[float, int]]] = field(default_factory=dict)

    def register(self, number: int, layer: nn.Module, params: Iterable[Tensor]) -> None:
        self._members = set(map(id, params))
        _PLANS.setdefault(layer, {})[number] = self

    def _factors(self, trained: tuple[bool, ...]) -> list[tuple[float, int]]:
        """Each factor while only these weights decay, and the last weight that it comes from."""
        if trained not in self._known:
            if len(self._known) > 1:
                self._known.clear()
            pairs = enumerate(zip(self.betas, trained, strict=True))
            found = [(1.0, -1), *((beta, i) if on else (1.0, -1) for i, (beta, on) in pairs)]
            for operation, inputs, power in self.terms:
                factor = OPERATIONS[operation]([found[i][0] for i in inputs]) ** power
                sources = [found[i][1] for i in inputs if found[i][0] != 1]
                found.append((factor, sources[-1] if sources else -1))
            self._known[trained] = found
        return self._known[trained]

    def _trained(self) -> tuple[bool, ...]:
        return tuple([weight.get().requires_grad for weight in self.weights])

    def corrections(self) -> dict[int, tuple[float, float]]:
        """(factor, its group's β) by the id of each trained bias that is above a frozen weight."""
        if not self.biases or all(trained := self._trained()):
            return {}
        now, planned = self._factors(trained), self._factors((True,) * len(trained))
        return {
            id(bias.last): (now[i][0], planned[i][0])
            for bias, i in self.biases
            if now[i][0] != planned[i][0] and bias.get().requires_grad
        }

    def scaled_norms(self) -> Iterator[tuple[Norm, float, Tensor, float]]:
        """Each norm whose input shrinks, the factor, the weight that it decays with, and its β."""
        now = self._factors(self._trained())
        for norm, i in self.norms:
            factor, source = now[i]
            if factor != 1:
                yield norm, factor, self.weights[source].last, self.betas[source]


def rescaled(factor: float, planned: float, beta: float) -> float:
    """A factor that goes with a group's β of `planned`, once the user has set that to `beta`."""
    if beta == 1 or factor == 1:
        return 1.0
    if beta == planned or 0 in (planned, factor):
        return factor
    return float(beta ** math.log(factor, planned))


def noise_source(param: Any, place: int) -> tuple[float, int]:
    """The standard deviation of a parameter's finite values, and the random key of its noise.

    The key comes from its values and its place in the optimizer. So all ranks agree on it without
    a message, and two networks get different noise.
    """
    whole = param.detach().full_tensor() if hasattr(param, "full_tensor") else param.detach()
    values = whole.flatten().to(math_dtype(whole.dtype))
    bits = int(values.float().view(torch.int32).sum())
    if not values.isfinite().all():
        values = values[values.isfinite()]
    # Summed in float64 and rounded to 24 bits, so that the order of the sums does not show.
    refuse_mps(values.device)
    parts = values.split(2**22)
    mean = sum(part.sum(dtype=torch.float64) for part in parts) / max(1, len(values))
    squares = sum((part.double() - mean).square().sum() for part in parts)
    fraction, exponent = math.frexp(math.sqrt(float(squares) / max(1, len(values) - 1)))
    spread = math.ldexp(round(fraction * 2**24), exponent - 24)
    return spread, (bits + place * 0x9E3779B97F4A7C15) % 2**63


def padding_rows(plans: Iterable[Plan]) -> dict[int, int]:
    """The row that gets no noise, by the id of an embedding's table."""
    return {id(table.get()): row for plan in plans for table, row in plan.padding}


def origin_of(model: nn.Module, betas: dict[str, float], factors: dict[str, float]) -> Origin:
    return Origin(weakref.ref(model), betas, factors)


def norm_of(layer: nn.Module) -> Norm:
    return Norm(layer._buffers, getattr(layer, "eps", 1e-5))


def find_plans(groups: Iterable[dict[str, Any]]) -> list[Plan]:
    """The plans of those groups that come from `pwd_groups`."""
    found: list[Plan] = []
    for group in groups:
        if group.get(STATISTICS):
            found += [_from_layer(group, *entry) for entry in group[STATISTICS]]
        if PLAN not in group:
            continue
        ids = set(map(id, group["params"]))
        known = [plans[group[PLAN]] for plans in list(_PLANS.values()) if group[PLAN] in plans]
        own = [plan for plan in known if not plan._members.isdisjoint(ids)]
        if ids and not own:
            raise ValueError(
                "a group comes from pwd_groups, but its parameters are not those of that call's "
                "model, as after a copy. Call pwd_groups on the model that you train."
            )
        found += own
    return list(dict.fromkeys(found))


def _from_layer(group: dict[str, Any], layer: nn.Module, power: float) -> Plan:
    """An earlier release did not record the weight before a layer, so one as frozen stands in."""
    frozen = [param.requires_grad for param in layer.parameters()][:1]
    weight = next((p for p in group["params"] if [p.requires_grad] == frozen), group["params"][0])
    term = Term("product", (1,), power)
    return Plan([Slot({}, "", weight)], [group["pwd_beta"]], [term], [], [(norm_of(layer), 2)])
