"""The period of equation 5.8, and the parameter groups of equations 5.9 and 5.10."""

import warnings
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from torch import Tensor, nn

from .._utils.checks import integer, number
from .._utils.layers import check_module, submodule
from ._cascade import LINEAR, Cascade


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


def pwd_groups(model: nn.Module, betas: Mapping[str, float], period: int) -> list[dict[str, Any]]:
    """Parameter groups that decay some layers and leave the predicted labels as they are.

    A layer's bias is scaled by the product of the βs at and below it, even if it is frozen. All
    outputs then shrink by one factor, provided that every later layer is positively homogeneous, as
    ReLU, pooling and dropout are. A warning names the layer where that fails.

    Args:
        model: The network. `torch.fx` traces it to find the order of its layers.
        betas: The β for each name of `model.named_modules()`. It goes to the weights of that layer,
            or of every linear, convolutional and embedding layer inside it.
        period: The number of updates from one decay to the next.

    Returns:
        Groups with every parameter once, for `SGD`, `AdamW`, or any optimizer in `PeriodicDecay`.

    Example:
        >>> model = multiscale.cnn("8C-32F-10F")
        >>> groups = pwd_groups(model, {"classifier.fc1": 0.5, "classifier.fc2": 0.1}, 782)
        >>> [(len(group["params"]), group["pwd_beta"]) for group in groups]
        [(2, 1.0), (2, 0.5), (1, 0.1), (1, 0.05)]
    """
    check_module("model", model)
    period = integer("period", period, 1)
    if not isinstance(betas, Mapping):
        raise TypeError(
            f"betas must map layer names to numbers, as in {{'fc': 0.1}}, got {betas!r}."
        )
    while isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        (model,) = model.children()

    weights: dict[Tensor, float] = {}
    for name, value in betas.items():
        beta = number(f"betas[{name!r}]", value, 0.0, 1.0)
        layers = [m for m in submodule("betas", model, name).modules() if isinstance(m, LINEAR)]
        if not layers or not all(isinstance(layer.weight, nn.Parameter) for layer in layers):
            raise ValueError(
                f"betas names {name!r}, which must be or hold linear, convolutional or embedding "
                "layers whose weights are plain parameters."
            )
        for layer in layers:
            if weights.setdefault(layer.weight, beta) != beta:
                raise ValueError(f"betas gives a weight in {name!r} two different values.")

    cascade = Cascade(model, weights)
    for problem in cascade.problems:
        warnings.warn(f"A decay step may change the predicted labels: {problem}.", stacklevel=2)
    factors = {**cascade.biases, **weights}
    members: dict[float, list[Tensor]] = {}
    for param in model.parameters():
        members.setdefault(factors.get(param, 1.0), []).append(param)
    return [
        {"params": params, "pwd_beta": beta, "pwd_period": period, "pwd_frozen": beta != 1}
        for beta, params in members.items()
    ]
