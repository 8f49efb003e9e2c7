"""The period of equation 5.8, and the parameter groups of equations 5.9 and 5.10."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from torch import Tensor, nn

from .._utils.checks import integer, number
from .._utils.layers import check_module, unwrapped
from ._cascade import Cascade
from ._graph import trace
from ._migration import migrate, record_former
from ._options import whole_period
from ._selection import COMPUTED, TABLE, Selection
from ._statistics import STATISTICS, has_statistics


def pwd_period(steps_per_epoch: int, frequency: float) -> int:
    """The period that gives `frequency` decays in an epoch, and at most one an update.

    Args:
        steps_per_epoch: The updates in an epoch. With gradient accumulation, not the batches.
        frequency: The decays in an epoch. It may be below 1.

    Returns:
        A number of updates, for the `pwd_period` of an optimizer.

    Example:
        >>> pwd_period(391, 0.5)
        782
    """
    steps = integer("steps_per_epoch", steps_per_epoch, 1)
    # As a fraction, since 7 / 0.07 falls just short of 100 in floating point.
    return max(1, steps // Fraction(number("frequency", frequency, 1e-9)).limit_denominator(10**9))


class DecayGroups(list[dict[str, Any]]):
    """The list of parameter groups that `pwd_groups` returns. Print it to see what it decays.

    Args:
        groups: The groups.

    Attributes:
        matched: The β of each weight that `betas` matched, by its name.
        biases: The factor of each bias that decays with them, by its name.
        statistics: The factor of the input of each BatchNorm whose statistics are scaled.
        skipped: For each other parameter inside a matched layer, why it does not decay.
        problems: The reasons why a decay may change the predicted labels. It is empty if they stay.
    """

    def __init__(self, groups: Iterable[dict[str, Any]] = ()) -> None:
        super().__init__(groups)
        self.matched: dict[str, float] = {}
        self.biases: dict[str, float] = {}
        self.statistics: dict[str, float] = {}
        self.skipped: dict[str, str] = {}
        self.problems: list[str] = []

    def migrated(
        self, optimizer_state: dict[str, Any], *scheduler_states: dict[str, Any]
    ) -> list[dict[str, Any]]:
        """State dicts that an earlier release saved on its groups, moved into these.

        This package's optimizers and wrappers do it as they load. A bare torch optimizer cannot.

        Args:
            optimizer_state: The optimizer's state dict.
            scheduler_states: Those of its schedulers, if any.

        Returns:
            The state dicts, in the same order. Any that need no change are returned as they are.
        """
        state, migration = migrate(self, optimizer_state)
        return [
            state,
            *(map(migration.schedule, scheduler_states) if migration else scheduler_states),
        ]

    def __str__(self) -> str:
        lines = []
        for title in ("matched", "biases", "statistics", "skipped"):
            entries = getattr(self, title)
            for value, count in Counter(entries.values()).items():
                names = _some([name for name, own in entries.items() if own == value], ", ")
                note = value if title == "skipped" else f"times {value:g}"
                lines.append(f"{title}: {count} ({note}): {names}")
        verdict = f"may change: {_some(self.problems, '; ')}" if self.problems else "kept"
        return "\n".join([*lines, f"labels {verdict}"])


def _some(items: Sequence[str], separator: str) -> str:
    return separator.join([*items[:3], *[f"and {len(items) - 3} more"] * (len(items) > 3)])


def pwd_groups(
    model: nn.Module,
    betas: Mapping[str, float],
    period: int,
    *,
    example: Any = None,
    cascade: bool = True,
) -> DecayGroups:
    """Parameter groups that decay some layers and leave the predicted labels as they are.

    A layer's bias is scaled by the product of the βs on the path to it, even if it is frozen. A
    normalisation ends that path: its gain and bias stay, and a BatchNorm's running statistics are
    scaled with its input. All outputs then shrink by one factor, provided that every layer on the
    path is positively homogeneous, as ReLU, pooling and dropout are. One warning says where that
    fails, which matrices were passed over, and which other layers share a matched weight.

    Args:
        model: The network.
        betas: The β for each name of `model.named_modules()` or `model.named_parameters()`, or for
            each pattern such as "*.mlp". It goes to the weight matrices of those layers and of all
            inside them. Any other matrix, such as a class token, decays only under its own name.
        period: The number of updates from one decay to the next.
        example: A small input to follow through the model in evaluation mode: a tensor, a tuple of
            arguments, or a dict of keywords. By default `torch.fx` traces the model, or it is run
            on an input that is guessed from its layers.
        cascade: False scales each bias by its own layer's β alone, and does not warn about labels.

    Returns:
        Groups with every parameter once, for `SGD`, `AdamW`, or any optimizer in `PeriodicDecay`.

    Example:
        >>> model = multiscale.cnn("8C-32F-10F")
        >>> print(pwd_groups(model, {"*.fc1": 0.5, "classifier.fc2": 0.1}, 782))
        matched: 1 (times 0.5): classifier.fc1.weight
        matched: 1 (times 0.1): classifier.fc2.weight
        biases: 1 (times 0.5): classifier.fc1.bias
        biases: 1 (times 0.05): classifier.fc2.bias
        labels kept
    """
    check_module("model", model)
    period = whole_period("period", period)
    if not isinstance(betas, Mapping):
        raise TypeError(
            f"betas must map layer names to numbers, as in {{'fc': 0.1}}, got {betas!r}."
        )
    model = unwrapped(model)
    selection = Selection(model, betas)
    weights, biases = selection.weights, selection.biases()
    graph = trace(model, example) if any(beta != 1 for beta in weights.values()) else []
    found = Cascade([] if isinstance(graph, str) else graph, weights, biases, bool(cascade))
    factors = {**biases, **found.biases, **weights}

    members: dict[float, list[Tensor]] = {}
    for param in dict.fromkeys(selection.params.values()):
        members.setdefault(factors.get(param, 1.0), []).append(param)
    groups: dict[float, dict[str, Any]] = {
        beta: {"params": params, "pwd_beta": beta, "pwd_period": period, "pwd_frozen": beta != 1}
        for beta, params in members.items()
    }
    statistics = {layer: factor for layer, factor in found.statistics.items() if factor != 1}
    for layer, factor in statistics.items():
        beta = min((b for b in groups if 0 < b < 1), key=lambda b: abs(b - factor))
        groups[beta].setdefault(STATISTICS, []).append((layer, math.log(factor, beta)))

    result = DecayGroups(groups.values())
    record_former(model, betas, result)
    for name, param in selection.params.items():
        if param in weights or factors.get(param, 1) != 1:
            (result.matched if param in weights else result.biases)[name] = factors[param]
    result.statistics = {n: statistics[m] for n, m in selection.layers.items() if m in statistics}
    result.skipped, result.problems = selection.skipped, found.problems
    tracked = any(map(has_statistics, selection.layers.values()))
    if isinstance(graph, str):
        result.problems = [
            f"we cannot trace the model ({graph}), so each bias takes its own layer's β"
            f"{' and no running statistics are scaled' * tracked}. Pass example"
        ]
    _warn(result, selection, bool(cascade) or (tracked and isinstance(graph, str)))
    return result


def _warn(groups: DecayGroups, selection: Selection, about_labels: bool) -> None:
    notes = []
    if groups.problems and about_labels:
        notes.append(
            f"A decay step may change the predicted labels: {_some(groups.problems, '; ')}."
        )
    if ties := list(selection.ties()):
        notes.append(f"{_some(ties, '; ')}.")
    if skipped := [repr(n) for n, why in groups.skipped.items() if why in (COMPUTED, TABLE)]:
        notes.append(f"These matrices do not decay: {_some(skipped, ', ')}.")
    if notes:
        warnings.warn(f"{' '.join(notes)} Print the groups for more.", stacklevel=3)
