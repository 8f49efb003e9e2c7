"""The arguments of the bilateral filter, checked and put in one form for the op and its twin."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.checks import FLOATS, as_tensor, choice, integer, same_device

Radius = int | Sequence[int]
Sigma = float | Tensor
SpaceSigma = Sigma | Sequence[Sigma]
Scales = int | Sequence[int]

WINDOWS = ("square", "disc")
DISTANCES = ("channel", "l1", "l2")
BORDERS = ("reflect", "replicate", "circular", "constant")
MAX_RADIUS = 255
MAX_TAPS = 2**18
MAX_SCALE = 1000
ONCE = (1,)  # the scales of a plain filter


class Call(NamedTuple):
    """The arguments of the operator `regdeep_native::bilateral`."""

    x: Tensor  # (N, C, H, W) or (N, C, D, H, W)
    guide: Tensor | None
    sigmas: Tensor | None  # (N, 1 + axes) float64: range, then each axis. Overrides `fixed`.
    scales: list[int]
    radius: list[int]
    fixed: list[float]
    window: str
    distance: str
    border: str


def parse(
    x: Any,
    scales: Scales,
    radius: Radius,
    sigma_range: Sigma,
    sigma_space: SpaceSigma,
    guide: Any,
    window: str,
    distance: str,
    border: str,
) -> tuple[Call, bool]:
    """The call, and whether `x` came with a batch dimension."""
    x = as_tensor("x", x)
    guide = None if guide is None else as_tensor("guide", guide)
    dims = x.dim()
    if not 3 <= dims <= 5:
        raise ValueError(
            f"x must be (C, H, W), (N, C, H, W) or (N, C, D, H, W), got shape {tuple(x.shape)}. "
            "For one grey image, pass x[None]."
        )
    if guide is not None and guide.dim() != dims:
        raise ValueError(f"guide must have {dims} dimensions as x has, got {guide.dim()}.")
    batched, axes = dims > 3, max(2, dims - 2)
    if not batched:
        x, guide = x[None], None if guide is None else guide[None]

    sigmas = None
    if type(sigma_range) is float and type(sigma_space) is float:
        fixed = [sigma_range] + [sigma_space] * axes
    else:
        sigmas, fixed = _sigmas(sigma_range, sigma_space, x)
    if type(radius) is int and 0 <= radius <= MAX_RADIUS:
        radii = [radius] * axes
    else:
        radii = [integer("radius", r, 0, MAX_RADIUS) for r in per_axis("radius", radius, axes)]
    choice("window", window, WINDOWS)
    choice("distance", distance, DISTANCES)
    choice("border", border, BORDERS)
    kept = [1] if scales is ONCE else scale_list(scales)
    return Call(x, guide, sigmas, kept, radii, fixed, window, distance, border), batched


def _sigmas(sigma_range: Any, sigma_space: Any, x: Tensor) -> tuple[Tensor | None, list[float]]:
    if isinstance(sigma_space, Tensor) and sigma_space.dim() == 2:
        sigma_space = sigma_space.unbind(1)
    spaces = per_axis("sigma_space", sigma_space, x.dim() - 2)
    values = [_sigma("sigma_range", sigma_range, x), *(_sigma("sigma_space", s, x) for s in spaces)]
    fixed = [1.0 if isinstance(value, Tensor) else value for value in values]
    if not any(isinstance(value, Tensor) for value in values):
        return None, fixed
    return torch.stack([_column(value, x) for value in values], dim=1), fixed


def scale_list(scales: Any) -> list[int]:
    if not _is_sequence(scales):
        return list(range(integer("scales", scales, 1, MAX_SCALE + 1)))
    if not 0 < len(scales) <= MAX_SCALE + 1:
        raise ValueError(f"scales must name 1 to {MAX_SCALE + 1} iterations, got {len(scales)}.")
    return [integer("each of scales", scale, 0, MAX_SCALE) for scale in scales]


def per_axis(name: str, value: Any, axes: int) -> list[Any]:
    if not _is_sequence(value):
        return [value] * axes
    if len(value) != axes:
        raise ValueError(
            f"{name} must be one value or one for each of {axes} axes, got {len(value)}."
        )
    return list(value)


def check_tensors(call: Call) -> None:
    """Their shapes, dtypes and devices."""
    x, guide, sigmas = call.x, call.guide, call.sigmas
    axes = x.dim() - 2
    if axes not in (2, 3):
        raise ValueError(f"x must be (N, C, H, W) or (N, C, D, H, W), got shape {tuple(x.shape)}.")
    _check_pixels("x", x)
    if guide is not None:
        _check_pixels("guide", guide)
        same_device("guide", guide, "x", x)
        if guide.dim() != x.dim() or guide.shape[0] != x.shape[0] or guide.shape[2:] != x.shape[2:]:
            raise ValueError(
                f"guide must match x in every dimension but the channels, got shape "
                f"{tuple(guide.shape)} for x of shape {tuple(x.shape)}."
            )
        if guide.shape[1] == 0:
            raise ValueError("guide must have at least one channel, got 0.")
        if call.distance == "channel" and guide.shape[1] != 1 and guide.shape[1] != x.shape[1]:
            raise ValueError(
                f"with distance='channel', guide must have 1 or {x.shape[1]} channels, got "
                f"{guide.shape[1]}. For one weight from all of them, pass distance='l1' or 'l2'."
            )
    if sigmas is not None:
        same_device("sigmas", sigmas, "x", x)
        if sigmas.dtype != torch.float64 or sigmas.shape != (x.shape[0], 1 + axes):
            raise ValueError(f"sigmas must be float64 of shape ({x.shape[0]}, {1 + axes}).")


def check_settings(
    axes: int,
    scales: Sequence[int],
    radius: Sequence[int],
    fixed: Sequence[float],
    window: str,
    distance: str,
    border: str,
) -> None:
    if len(radius) != axes or not all(0 <= r <= MAX_RADIUS for r in radius):
        raise ValueError(f"radius must be {axes} integers in [0, {MAX_RADIUS}], got {[*radius]}.")
    if math.prod(2 * r + 1 for r in radius) > MAX_TAPS:
        raise ValueError(f"radius {[*radius]} gives a window of more than {MAX_TAPS:,} pixels.")
    if len(fixed) != 1 + axes:
        raise ValueError(f"fixed must be {1 + axes} sigmas, got {[*fixed]}.")
    if not scales or not 0 <= min(scales) <= max(scales) <= MAX_SCALE:
        raise ValueError(f"scales must be iterations in [0, {MAX_SCALE}], got {[*scales]}.")
    choice("window", window, WINDOWS)
    choice("distance", distance, DISTANCES)
    choice("border", border, BORDERS)


def check_sigmas(least: Sequence[float]) -> None:
    """`least` has the smallest range sigma, and then that of each axis."""
    for index, sigma in enumerate(least):
        if not sigma > 0:
            raise ValueError(
                f"sigma_{'space' if index else 'range'} must be positive, got {sigma}."
            )


def check_shapes(call: Call) -> None:
    """Everything that can be checked without reading a tensor."""
    check_tensors(call)
    names = call.window, call.distance, call.border
    check_settings(call.x.dim() - 2, call.scales, call.radius, call.fixed, *names)


def check(call: Call) -> None:
    """All checks. With sigmas in a GPU's memory, this waits for it."""
    check_shapes(call)
    least = call.fixed
    if call.sigmas is not None and call.sigmas.numel() and not call.sigmas.is_meta:
        least = call.sigmas.amin(0).tolist()
    check_sigmas(least)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, (Tensor, int, float)):
        return False
    return isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) == 1


def _check_pixels(name: str, image: Tensor) -> None:
    if image.dtype not in FLOATS and image.dtype != torch.uint8:
        raise TypeError(
            f"{name} must be floating point or uint8, got {image.dtype}. "
            "Convert it to float, in the units of sigma_range."
        )


def _sigma(name: str, value: Any, x: Tensor) -> Sigma:
    if not isinstance(value, Tensor):
        if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
            raise TypeError(f"{name} must be a number or a tensor, got {value!r}.")
        return float(value)
    if value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold real numbers, got {value.dtype}.")
    if value.dim() > 1 or (value.numel() != 1 and value.numel() != x.shape[0]):
        raise ValueError(
            f"{name} as a tensor must hold one value or one for each of {x.shape[0]} samples, got "
            f"shape {tuple(value.shape)}. A spatial sigma for each axis is a tuple, or a tensor "
            "of shape (1, axes) or (samples, axes)."
        )
    return value


def _column(value: Sigma, x: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(x.device, torch.float64).expand(x.shape[0])
    return x.new_full((x.shape[0],), value, dtype=torch.float64)
