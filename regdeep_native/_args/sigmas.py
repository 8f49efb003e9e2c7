"""The filters' sigmas, in one order: one for each axis, and then one for each channel of the guide.

As a table they are float64, with a row for each sample.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._data.pixels import LEVELS
from .._utils.checks import FLOATS, same_device
from .._utils.devices import refuse_mps
from . import values
from .images import Images
from .values import Check

Sigma = float | Tensor
Sigmas = Sigma | Sequence[Sigma]

SIGMA_RANGE = 0.1  # the filters' default
SIGMA_MESSAGE = "sigma_range and sigma_space must be positive, with no NaN."


class Learned(NamedTuple):
    """A module's trained `sigma_range`. The image is checked against `start`, its first value."""

    value: Any
    start: Any  # None for the default


class Parsed(NamedTuple):
    columns: list[Sigma]  # each a number, or a tensor of one value or of one for each sample
    checks: list[Check]
    # Whether an integer image must come back as floats, since its result carries a gradient.
    unrounded: bool


def parse(
    given: Images,
    sigma_space: Any,
    sigma_range: Any,
    channels: int,
    default: float = SIGMA_RANGE,
    floats: int = values.UNIT_RANGE,
) -> Parsed:
    """The sigmas for a guide of `channels`, and the checks of values that they call for.

    `floats` is what the `default` range sigma expects of a guide in floating point.
    """
    x, mask = given.x, given.mask
    if mask is None and given.guide is None and type(sigma_space) is float:
        spaces: list[Sigma] = [sigma_space] * (x.dim() - 2)  # the usual calls, quickly
        is_float = (dtype := x.dtype) in FLOATS
        if type(sigma_range) is float and (is_float or (dtype in LEVELS and sigma_range <= 1)):
            return Parsed(spaces + [sigma_range] * channels, [], False)
        if sigma_range is None and dtype == torch.uint8:
            return Parsed(spaces + [default] * channels, [], False)
        if sigma_range is None and is_float and not given.guide_is_activation:
            return Parsed(spaces + [default] * channels, [Check(floats, x, None)], False)
    leader = x if given.guide is None else given.guide
    if given.stored_guide is not None:
        leader = given.stored_guide
    stated, is_learned = sigma_range, isinstance(sigma_range, Learned)
    if is_learned:
        sigma_range, stated = sigma_range
    ranges = as_list("sigma_range", default if sigma_range is None else sigma_range, channels, x)
    columns = as_list("sigma_space", sigma_space, x.dim() - 2, x, "axes") + ranges

    checks = []
    if stated is None and leader.dtype != torch.uint8 and not given.guide_is_activation:
        expect = values.FULL_RANGE if leader.dtype == torch.uint16 else floats
        if mask is None or mask.shape[2:] != leader.shape[2:]:
            checks.append(Check(expect, leader, None))
        else:
            checks.append(Check(expect, leader, mask[:, : leader.shape[1]]))
    elif stated is not None and leader.dtype in LEVELS:
        for sigma in as_list("sigma_range", stated, channels, x) if is_learned else ranges:
            if isinstance(sigma, Tensor):
                as_image = sigma.detach().double().reshape(-1, 1, 1, 1)
                checks.append(Check(values.UNIT_SIGMA, as_image, None))
            elif 1 < sigma < math.inf:
                raise _in_grey_levels(sigma, leader.dtype)

    unrounded = is_learned
    if x.dtype in LEVELS and torch.is_grad_enabled():
        for each in [given.guide, mask, *columns]:
            unrounded = unrounded or (isinstance(each, Tensor) and each.requires_grad)
    return Parsed(columns, checks, unrounded and x.dtype in LEVELS)


def _in_grey_levels(sigma: float, dtype: torch.dtype) -> ValueError:
    levels = LEVELS[dtype]
    return ValueError(
        f"{dtype} is read as value / {levels}, so sigma_range={sigma:g} keeps no edge. For "
        f"{sigma:g} grey levels, pass sigma_range={sigma:g} / {levels}, and for a plain blur, "
        "float('inf')."
    )


def is_sequence(value: Any) -> bool:
    if value is None or isinstance(value, (float, int, Tensor)):
        return False
    return isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) == 1


def is_for_each(sigma: Any) -> bool:
    """Whether a sigma is given for each axis or channel."""
    if isinstance(sigma, Learned):
        sigma = sigma.value
    return is_sequence(sigma) or (isinstance(sigma, Tensor) and sigma.dim() == 2)


def for_each(name: str, value: Any, count: int, what: str = "axes") -> list[Any]:
    if not is_sequence(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"{name} must be one value or one for each of {count} {what}, got {len(value)}."
        )
    return list(value)


def as_list(name: str, value: Any, count: int, x: Tensor, what: str = "channels") -> list[Sigma]:
    """`count` floats, or tensors of one value or of one for each sample."""
    if type(value) is float:
        return [value] * count
    if isinstance(value, Tensor) and value.dim() == 2:
        value = value[:, 0] if value.shape[1] == 1 else value.unbind(1)
    return [_column(name, each, what, x) for each in for_each(name, value, count, what)]


def _column(name: str, value: Any, what: str, x: Tensor) -> Sigma:
    if not isinstance(value, Tensor):
        if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
            raise TypeError(f"{name} must be a number or a tensor, got {value!r}.")
        return float(value)
    if value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold real numbers, got {value.dtype}.")
    if value.dim() > 1 or (value.numel() != 1 and value.numel() != x.shape[0]):
        raise ValueError(
            f"{name} as a tensor must hold one value or one for each of {x.shape[0]} samples, got "
            f"shape {tuple(value.shape)}. One for each of the {what} is a tuple, or a tensor of "
            f"shape (1, {what}) or (samples, {what})."
        )
    return value


def are_numbers(columns: Sequence[Sigma]) -> bool:
    return not any(isinstance(column, Tensor) for column in columns)


def table(columns: Sequence[Sigma], x: Tensor) -> Tensor:
    """(N, len(columns)) in float64: on the CPU if all are numbers, and otherwise beside x.

    A compiled graph on a GPU holds numbers there too, or it could not be captured.
    """
    refuse_mps(x.device)
    if are_numbers(columns) and not (x.is_cuda and torch.compiler.is_compiling()):
        return torch.tensor(columns, dtype=torch.float64, device="cpu").expand(x.shape[0], -1)
    return torch.stack(
        [
            column.to(x.device, torch.float64).expand(x.shape[0])
            if isinstance(column, Tensor)
            else x.new_full((x.shape[0],), column, dtype=torch.float64)
            for column in columns
        ],
        dim=1,
    )


def check_table(name: str, sigmas: Tensor, x: Tensor, columns: int) -> None:
    if not sigmas.is_cpu:
        same_device(name, sigmas, "x", x)
    if sigmas.dtype != torch.float64 or sigmas.shape != (x.shape[0], columns):
        raise ValueError(f"{name} must be float64 of shape ({x.shape[0]}, {columns}).")


def check_positive(sigmas: Tensor | Sequence[float], axes: int, space: str = "sigma_space") -> None:
    """Checks a table, or one row of numbers. For a table on a GPU this waits for it."""
    if isinstance(sigmas, Tensor):
        sigmas = sigmas.amin(0).tolist() if sigmas.numel() and not sigmas.is_meta else []
    for column, least in enumerate(sigmas):
        if not least > 0:
            name = space if column < axes else "sigma_range"
            raise ValueError(f"{name} must be positive, got {least}.")


def each_channel_alone(images: Images, sigmas: Tensor) -> tuple[Images, Tensor]:
    """Makes a sample of each channel, and gives it its own range sigma from the table."""
    x, guide, mask = images.x, images.guide, images.mask
    axes, channels = x.dim() - 2, x.shape[1]
    spaces = sigmas[:, None, :axes].expand(-1, channels, -1)
    sigmas = torch.cat([spaces, sigmas[:, axes:, None]], dim=2).flatten(0, 1)
    guide = None if guide is None else guide.expand(x.shape).flatten(0, 1)[:, None]
    mask = None if mask is None else mask.expand(x.shape).flatten(0, 1)[:, None]
    return Images(x.flatten(0, 1)[:, None], guide, mask), sigmas


def rejoin_channels(result: Tensor, x: Tensor) -> Tensor:
    """Undoes `each_channel_alone`. Inductor fails on a dynamic view before a convolution."""
    result = result.view(x.shape)
    return result * 1 if torch.compiler.is_compiling() else result
